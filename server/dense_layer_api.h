#pragma once

#include "server/method.h"
#include "server/server_state.h"
#include "server/shared_memory_server.h"

namespace glm_offload {

// glm_offload.v1.DenseLayerService. `shared_memory` may be null.
Api DenseLayerApi(ServerState& state, const SharedMemoryServer* shared_memory);

}  // namespace glm_offload
