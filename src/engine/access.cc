#include "engine/access.h"

#include <openssl/crypto.h>
#include <openssl/rand.h>

namespace glm_offload {

absl::StatusOr<std::string> NewSecret() {
  unsigned char bytes[16];
  if (RAND_bytes(bytes, sizeof(bytes)) != 1) return absl::InternalError("cannot get random bytes");
  return std::string(bytes, bytes + sizeof(bytes));
}

bool SameSecret(absl::string_view given, absl::string_view secret) {
  return given.size() == secret.size() &&
         CRYPTO_memcmp(given.data(), secret.data(), secret.size()) == 0;
}

absl::Status RequireLocal(const Caller& caller) {
  if (caller.local) return absl::OkStatus();
  return absl::PermissionDeniedError("memory is lent only to callers on a Unix socket or loopback");
}

}  // namespace glm_offload
