// gRPC credentials from PEM files, which are read again every second so that they can be rotated.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace grpc {
class ChannelCredentials;
class ServerCredentials;
}  // namespace grpc

namespace glm_offload::wire {

struct TlsFiles {
  std::string certificate;  // With its chain.
  std::string key;
  std::string authorities;  // That sign the other side's certificate.
};

// With authorities, callers must present a certificate.
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> ServerTls(const TlsFiles& files);

// Without authorities, those of the system are trusted.
absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ClientTls(const TlsFiles& files);

}  // namespace glm_offload::wire
