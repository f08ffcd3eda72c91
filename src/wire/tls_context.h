// OpenSSL's settings for one end of a connection, from PEM files that may be rotated.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"

struct ssl_ctx_st;
struct ssl_st;

namespace glm_offload::wire {

enum class Role { kClient, kServer };

struct TlsFiles {
  std::string certificate;  // With its chain.
  std::string key;
  // They sign the other side's certificate. Without them a client trusts the system's, and a server
  // asks for no certificate.
  std::string authorities;
};

using TlsSession = std::unique_ptr<ssl_st, void (*)(ssl_st*)>;

// Thread-safe.
class TlsContext {
 public:
  // The error names the file that cannot be used.
  static absl::StatusOr<std::shared_ptr<TlsContext>> Create(Role role, TlsFiles files);

  // From the files as they are now, or as they last were if they cannot be used. A client gives the
  // host name or IP address that the server's certificate must have.
  absl::StatusOr<TlsSession> NewSession(const std::string& server_name = "");

 private:
  TlsContext(Role role, TlsFiles files) : role_(role), files_(std::move(files)) {}

  absl::Status LoadIfChanged() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Role role_;
  const TlsFiles files_;
  Mutex mutex_;
  std::shared_ptr<ssl_ctx_st> context_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::filesystem::file_time_type> loaded_times_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace glm_offload::wire
