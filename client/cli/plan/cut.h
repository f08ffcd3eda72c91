// Cuts a row of items into runs that each fit a limit.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"

namespace glm_offload::cli {

// The ends of the fewest runs, and among those cuts of the one whose sizes vary least.
// size(first, end) never shrinks as a run grows, and is within `limit` for every single item.
std::vector<int> CutEvenly(int items, int64_t limit, absl::FunctionRef<int64_t(int, int)> size);

}  // namespace glm_offload::cli
