// The APIs, health, reflection and direct connections on one address, and shared memory.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "engine/server_state.h"
#include "wire/tls_context.h"

namespace glm_offload {

class GrpcServer {
 public:
  struct Options {
    std::string address;
    std::shared_ptr<Keyring> keyring;
    int64_t max_request_bytes = 0;
    int64_t max_transport_bytes = 0;
    int64_t max_shared_bytes = 0;
    bool direct_connections = true;
    absl::Duration max_connection_age = absl::InfiniteDuration();
    std::optional<wire::TlsFiles> tls;
    // While the queue refuses requests, a reply that has waited this long for its reader is
    // dropped. A direct connection that stalls for this long is closed in any case.
    absl::Duration unread_reply_timeout = absl::Seconds(10);
  };

  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(const Options& options,
                                                           ServerState& state, Reporter& reporter);

  // Cancels the calls that are still open.
  virtual ~GrpcServer() = default;

  // With the port that the system chose, if it was asked to.
  virtual const std::string& address() const = 0;

  // What the health service says. NOT_SERVING at first.
  virtual void SetServing(bool serving) = 0;
};

}  // namespace glm_offload
