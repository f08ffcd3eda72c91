#pragma once

#include "client/cpp/target.h"

namespace glm_offload {

// Sends `whole` in chunks of rows that suit its layer, on this thread and on the runner's, with up
// to `max_at_once` on their way.
absl::StatusOr<CallStats> SendInChunks(Target& target, Chunk& whole, const v1::ModelInfo& info,
                                       CallDeadline& deadline, int max_at_once, TaskRunner& runner);

}  // namespace glm_offload
