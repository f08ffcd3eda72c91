// The connections to one target, with gRPC's own balancing, health checking and retries.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "client/cpp/client.h"
#include "client/cpp/patience.h"

namespace grpc {
class Channel;
class ChannelCredentials;
}  // namespace grpc

namespace glm_offload {

// Thread-safe.
class Channels {
 public:
  using Channel = std::shared_ptr<grpc::Channel>;

  Channels(std::string target, const ClientOptions& options,
           std::shared_ptr<grpc::ChannelCredentials> credentials);

  const ClientOptions& options() const { return options_; }
  const std::string& token() const { return options_.token; }
  int size() const { return static_cast<int>(balanced_.size()); }

  // Returns call(the channel numbered `index`), a StatusOr. With no healthy replica it calls any
  // that it can reach: one that is about to shut down still serves, and one that cannot serve says
  // why.
  template <typename Call>
  auto Use(int index, Call call) {
    if (const Channel channel = BalancedUnlessFailing(index)) {
      auto result = call(channel);
      if (!absl::IsUnavailable(result.status())) return result;
    }
    return call(Unbalanced());
  }

  // All its calls go to one server, for as long as that lasts.
  Channel Unbalanced();

 private:
  Channel BalancedUnlessFailing(int index);
  Channel NewChannel(bool balanced) const;

  const std::string target_;
  const ClientOptions& options_;
  const std::shared_ptr<grpc::ChannelCredentials> credentials_;
  std::mutex mutex_;               // Guards all below.
  std::vector<Channel> balanced_;  // Null until used.
  Channel unbalanced_;
};

// A call with small messages.
absl::Status Ask(const Channels::Channel& channel, const std::string& token, const char* method,
                 const google::protobuf::MessageLite& request, google::protobuf::MessageLite& reply,
                 Patience& patience);

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> CredentialsFor(
    const ClientOptions& options);

}  // namespace glm_offload
