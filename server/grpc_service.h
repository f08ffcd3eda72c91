#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>
#include <string>

#include "server/method.h"
#include "server/server_state.h"

namespace glm_offload {

// An empty `token` admits everyone.
std::unique_ptr<grpc::Service> NewGrpcService(Api api, std::string token, ServerState& state,
                                              Reporter& reporter);

}  // namespace glm_offload
