// The gRPC connections to one server address.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/call_deadline.h"
#include "base/mutex.h"
#include "client/cpp/token_source.h"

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
};

}  // namespace glm_offload
