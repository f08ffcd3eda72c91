#include "wire/tls.h"

#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>
#include <openssl/err.h>
#include <openssl/ssl.h>

#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

// Current gRPC has renamed these calls, and the distributions' has only the old names.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace glm_offload::wire {
namespace {

namespace tls = grpc::experimental;

absl::Status Unusable(const char* what, const std::string& path) {
  const auto error = ERR_get_error();
  ERR_clear_error();
  const char* reason = ERR_GET_LIB(error) == ERR_LIB_SYS ? std::strerror(ERR_GET_REASON(error))
                                                         : ERR_reason_error_string(error);
  return absl::InvalidArgumentError(absl::StrCat("expected ", path, " to hold ", what, " in PEM: ",
                                                 reason == nullptr ? "it does not" : reason));
}

// gRPC would accept any files, and then fail each handshake.
absl::Status Check(const TlsFiles& files) {
  if (files.certificate.empty() != files.key.empty()) {
    return absl::InvalidArgumentError("expected both a TLS certificate and its key, got one");
  }
  const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> owner(SSL_CTX_new(TLS_method()),
                                                                SSL_CTX_free);
  SSL_CTX* context = owner.get();
  // The default would ask for a password on the terminal.
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return -1; });
  if (!files.certificate.empty()) {
    if (SSL_CTX_use_certificate_chain_file(context, files.certificate.c_str()) != 1) {
      return Unusable("a certificate", files.certificate);
    }
    if (SSL_CTX_use_PrivateKey_file(context, files.key.c_str(), SSL_FILETYPE_PEM) != 1 ||
        SSL_CTX_check_private_key(context) != 1) {
      return Unusable("the certificate's unencrypted key", files.key);
    }
  }
  if (!files.authorities.empty() &&
      SSL_CTX_load_verify_locations(context, files.authorities.c_str(), nullptr) != 1) {
    return Unusable("CA certificates", files.authorities);
  }
  return absl::OkStatus();
}

auto Watch(const TlsFiles& files) {
  return std::make_shared<tls::FileWatcherCertificateProvider>(
      files.key, files.certificate, files.authorities, /*refresh_interval_sec=*/1);
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> ServerTls(const TlsFiles& files) {
  RETURN_IF_ERROR(Check(files));
  if (files.certificate.empty()) {
    return absl::InvalidArgumentError("expected a TLS certificate and key with the callers' CA");
  }
  tls::TlsServerCredentialsOptions options(Watch(files));
  options.watch_identity_key_cert_pairs();
  if (!files.authorities.empty()) {
    options.watch_root_certs();
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return tls::TlsServerCredentials(options);
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ClientTls(const TlsFiles& files) {
  RETURN_IF_ERROR(Check(files));
  if (files.certificate.empty() && files.authorities.empty()) return grpc::SslCredentials({});
  tls::TlsChannelCredentialsOptions options;
  options.set_certificate_provider(Watch(files));
  if (!files.certificate.empty()) options.watch_identity_key_cert_pairs();
  if (!files.authorities.empty()) options.watch_root_certs();
  return tls::TlsCredentials(options);
}

}  // namespace glm_offload::wire
