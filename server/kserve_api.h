#pragma once

#include "server/method.h"
#include "server/server_state.h"

namespace glm_offload {

// KServe v2's inference.GRPCInferenceService, with a model named "layer-N" for each served layer.
Api KServeApi(ServerState& state);

}  // namespace glm_offload
