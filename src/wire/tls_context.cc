#include "wire/tls_context.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace glm_offload::wire {
namespace {

// OpenSSL's own suites, with the fastest first.
constexpr char kCipherSuites[] =
    "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256";

absl::Status Unusable(const char* what, const std::string& path) {
  const auto error = ERR_get_error();
  ERR_clear_error();
  const char* reason = ERR_GET_LIB(error) == ERR_LIB_SYS ? std::strerror(ERR_GET_REASON(error))
                                                         : ERR_reason_error_string(error);
  return absl::InvalidArgumentError(absl::StrCat("expected ", path, " to hold ", what, " in PEM: ",
                                                 reason == nullptr ? "it does not" : reason));
}

absl::Status LoadIdentity(const TlsFiles& files, SSL_CTX* context) {
  // The default would ask for a password on the terminal.
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return -1; });
  if (SSL_CTX_use_certificate_chain_file(context, files.certificate.c_str()) != 1) {
    return Unusable("a certificate", files.certificate);
  }
  if (SSL_CTX_use_PrivateKey_file(context, files.key.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context) != 1) {
    return Unusable("the certificate's unencrypted key", files.key);
  }
  return absl::OkStatus();
}

absl::Status Configure(Role role, const TlsFiles& files, SSL_CTX* context) {
  ERR_clear_error();
  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
  SSL_CTX_set_ciphersuites(context, kCipherSuites);
  SSL_CTX_set_num_tickets(context, 0);  // Each connection is checked against the current files.
  if (!files.certificate.empty()) RETURN_IF_ERROR(LoadIdentity(files, context));
  if (role == Role::kServer && files.authorities.empty()) return absl::OkStatus();
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  if (!files.authorities.empty()) {
    if (SSL_CTX_load_verify_file(context, files.authorities.c_str()) == 1) return absl::OkStatus();
    return Unusable("CA certificates", files.authorities);
  }
  // Trust no more than gRPC's connections to the same server do.
  const char* grpc_roots = std::getenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH");
  grpc_roots != nullptr ? SSL_CTX_load_verify_file(context, grpc_roots)
                        : SSL_CTX_set_default_verify_paths(context);
  ERR_clear_error();
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<TlsContext>> TlsContext::Create(Role role, TlsFiles files) {
  if (files.certificate.empty() != files.key.empty()) {
    return absl::InvalidArgumentError("expected both a TLS certificate and its key, got one");
  }
  if (role == Role::kServer && files.certificate.empty()) {
    return absl::InvalidArgumentError("expected a TLS certificate and key with the callers' CA");
  }
  std::shared_ptr<TlsContext> tls(new TlsContext(role, std::move(files)));
  const MutexLock lock(tls->mutex_);
  RETURN_IF_ERROR(tls->LoadIfChanged());
  return tls;
}

absl::Status TlsContext::LoadIfChanged() {
  std::vector<std::filesystem::file_time_type> times;
  for (const std::string& path : {files_.certificate, files_.key, files_.authorities}) {
    std::error_code ignored;
    times.push_back(std::filesystem::last_write_time(path, ignored));
  }
  if (times == loaded_times_) return absl::OkStatus();
  std::shared_ptr<SSL_CTX> context(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  if (context == nullptr) return absl::InternalError("cannot start OpenSSL");
  RETURN_IF_ERROR(Configure(role_, files_, context.get()));
  context_ = std::move(context);
  loaded_times_ = std::move(times);
  return absl::OkStatus();
}

absl::StatusOr<TlsSession> TlsContext::NewSession(const std::string& server_name) {
  const MutexLock lock(mutex_);
  LoadIfChanged().IgnoreError();
  TlsSession session(SSL_new(context_.get()), SSL_free);
  // With an empty name OpenSSL would accept any.
  if (session == nullptr ||
      (role_ == Role::kClient &&
       (server_name.empty() || SSL_set1_host(session.get(), server_name.c_str()) != 1))) {
    return absl::InternalError("cannot start a TLS session");
  }
  role_ == Role::kServer ? SSL_set_accept_state(session.get())
                         : SSL_set_connect_state(session.get());
  return session;
}

}  // namespace glm_offload::wire
