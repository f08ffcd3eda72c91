// DenseLayerService, health and reflection on one address.
#pragma once

#include <memory>
#include <string>

#include "server/server_state.h"

namespace glm_offload {

class GrpcServer {
 public:
  struct Options {
    std::string address;
    std::string token;  // Empty admits everyone.
    int64_t max_request_bytes = 0;
  };

  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(const Options& options,
                                                           ServerState& state, Metrics& metrics);

  // Cancels the calls that are still open.
  virtual ~GrpcServer() = default;

  // With the port that the system chose, if it was asked to.
  virtual const std::string& address() const = 0;

  // What the health service says. NOT_SERVING at first.
  virtual void SetServing(bool serving) = 0;
};

}  // namespace glm_offload
