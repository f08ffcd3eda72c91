// One server address: how to reach it, and the gRPC connections to it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/call_deadline.h"
#include "base/mutex.h"
#include "base/socket_address.h"
#include "client/cpp/token_source.h"
#include "wire/tls_context.h"

namespace grpc {
class Channel;
class ChannelCredentials;
}  // namespace grpc

namespace glm_offload {

namespace wire {
class GrpcCall;
}

// What a client shows to servers, and what it expects of them.
struct Credentials {
  std::shared_ptr<TokenSource> tokens;
  std::shared_ptr<grpc::ChannelCredentials> channel;
  std::shared_ptr<wire::TlsContext> tls;  // Null without TLS.
};

// Sets all but the tokens. It is the first use of gRPC, so it also fails if the process cannot
// start that.
absl::Status LoadCredentials(const ClientOptions& options, Credentials& credentials);

// Thread-safe.
class Endpoint {
 public:
  // `address` is a gRPC target. `authority` is the HOST:PORT that it was resolved from, if any.
  Endpoint(std::string address, std::string authority, const ClientOptions& options,
           Credentials credentials);

  const std::string& address() const { return address_; }
  bool may_share_memory() const;
  TokenSource& tokens() const { return *credentials_.tokens; }
  wire::TlsContext* tls() const { return credentials_.tls.get(); }
  // The name that the server's certificate must have.
  std::string TlsName() const;

  // Nothing if only gRPC can reach the server, or if a direct connection was refused lately.
  std::optional<SocketAddress> DirectAddress();
  void NoteDirectRefused();

  // On the connection that has the fewest calls.
  std::unique_ptr<wire::GrpcCall> NewCall(const char* method);
  // A whole call with one request and no tensor.
  absl::Status Ask(const char* method, const google::protobuf::MessageLite& request,
                   google::protobuf::MessageLite& reply, CallDeadline& deadline);

 private:
  std::shared_ptr<grpc::Channel> NewChannel() const;

  const std::string address_;
  const std::string authority_;
  const ClientOptions options_;
  const Credentials credentials_;
  Mutex mutex_;
  std::vector<std::shared_ptr<grpc::Channel>> channels_ ABSL_GUARDED_BY(mutex_);
  absl::Time direct_refused_at_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

}  // namespace glm_offload
