// gRPC credentials from PEM files, which are read again every second so that they can be rotated.
#pragma once

#include <memory>

#include "wire/tls_context.h"

namespace grpc {
class ChannelCredentials;
class ServerCredentials;
}  // namespace grpc

namespace glm_offload::wire {

// gRPC accepts any files, and then fails each handshake, so create a TlsContext from them first.
std::shared_ptr<grpc::ServerCredentials> ServerTls(const TlsFiles& files);
std::shared_ptr<grpc::ChannelCredentials> ClientTls(const TlsFiles& files);

}  // namespace glm_offload::wire
