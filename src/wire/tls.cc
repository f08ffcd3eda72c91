#include "wire/tls.h"

#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>

// Current gRPC has renamed these calls, and the distributions' has only the old names.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace glm_offload::wire {
namespace {

namespace tls = grpc::experimental;

auto Watch(const TlsFiles& files) {
  return std::make_shared<tls::FileWatcherCertificateProvider>(
      files.key, files.certificate, files.authorities, /*refresh_interval_sec=*/1);
}

}  // namespace

std::shared_ptr<grpc::ServerCredentials> ServerTls(const TlsFiles& files) {
  tls::TlsServerCredentialsOptions options(Watch(files));
  options.watch_identity_key_cert_pairs();
  if (!files.authorities.empty()) {
    options.watch_root_certs();
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return tls::TlsServerCredentials(options);
}

std::shared_ptr<grpc::ChannelCredentials> ClientTls(const TlsFiles& files) {
  if (files.certificate.empty() && files.authorities.empty()) return grpc::SslCredentials({});
  tls::TlsChannelCredentialsOptions options;
  options.set_certificate_provider(Watch(files));
  if (!files.certificate.empty()) options.watch_identity_key_cert_pairs();
  if (!files.authorities.empty()) options.watch_root_certs();
  return tls::TlsCredentials(options);
}

}  // namespace glm_offload::wire
