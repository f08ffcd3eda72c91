#pragma once

#include "base/task_runner.h"
#include "client/cpp/target.h"

namespace glm_offload {

// Sends `whole` in chunks of rows, on this thread and up to `helpers` more at once.
absl::StatusOr<CallStats> SendInChunks(Target& target, const Chunk& whole, int64_t helpers,
                                       TaskRunner& runner);

}  // namespace glm_offload
