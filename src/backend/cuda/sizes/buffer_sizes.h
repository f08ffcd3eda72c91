// What the CUDA backend allocates on a GPU besides the weights. It needs no CUDA.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "backend/fused_swiglu.h"

namespace glm_offload::cuda {

// About a millisecond of a GLM layer on an H100: efficient, yet short for a small call to wait on.
inline constexpr int64_t kDefaultBatchRows = 2048;
// One batch copying in, one computing and one copying out.
inline constexpr int kSlots = 3;
inline constexpr size_t kCublasWorkspaceBytes = 32 * kMiB;

// The sizes that batches are padded to, ascending.
std::vector<int> BucketsUpTo(int64_t max_rows);

// The padded sizes of the largest SwiGLU. FP8 weights need `fp8_inputs` in cuBLASLt.
struct ScratchShape {
  int64_t tokens = 0;
  int64_t hidden = 0;
  int64_t width = 0;
  bool fp8_inputs = false;
};
ScratchShape PaddedScratchShape(int64_t max_rows, int64_t hidden, int64_t width, bool fp8_inputs);

int64_t BufferBytes(int64_t hidden, const LayerWidths& widths, int64_t max_rows,
                    bool fp8_activations);

}  // namespace glm_offload::cuda
