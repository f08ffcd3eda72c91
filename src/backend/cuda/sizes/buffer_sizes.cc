#include "backend/cuda/sizes/buffer_sizes.h"

#include <algorithm>

#include "backend/cuda/layout.h"

namespace glm_offload::cuda {
namespace {

// Each of these is what the named class allocates.

int64_t CublasLtBytes(const ScratchShape& shape) {
  const int64_t codes = shape.fp8_inputs ? shape.tokens * std::max(shape.hidden, shape.width) : 0;
  return kCublasWorkspaceBytes + shape.tokens * 2 * shape.width * sizeof(Bf16) + codes +
         codes / kColumnBlock * sizeof(float);
}

int64_t SwiGluRunnerBytes(const ScratchShape& shape) {
  return shape.tokens *
         ((shape.hidden + shape.width) * sizeof(Bf16) + kMaxParts * shape.hidden * sizeof(float));
}

int64_t ExpertRunnerBytes(const ScratchShape& shape) {
  return shape.tokens * shape.hidden * (sizeof(Bf16) + sizeof(float));
}

int64_t SlotBytes(int64_t tokens, int64_t hidden) {
  return tokens * (sizeof(RowTask) + hidden * sizeof(float));
}

}  // namespace

// Time is flat up to 128 tokens. Beyond, a bucket is at most an eighth larger than the one before,
// and closest where cuBLASLt's best tile changes most often.
std::vector<int> BucketsUpTo(int64_t max_rows) {
  const auto step_after = [](int rows) {
    if (rows < 128) return std::min(rows, 32);
    if (rows < 512) return 16;
    if (rows < 1024) return 32;
    return rows < 2048 ? 128 : 256;
  };
  std::vector<int> buckets = {8};
  while (buckets.back() < max_rows) buckets.push_back(buckets.back() + step_after(buckets.back()));
  return buckets;
}

ScratchShape PaddedScratchShape(int64_t max_rows, int64_t hidden, int64_t width, bool fp8_inputs) {
  return {BucketsUpTo(max_rows).back(), RoundUp(hidden, kColumnBlock), RoundUp(width, kColumnBlock),
          fp8_inputs};
}

int64_t BufferBytes(int64_t hidden, const LayerWidths& widths, int64_t max_rows,
                    bool fp8_activations) {
  const ScratchShape shape = PaddedScratchShape(max_rows, hidden, widths.widest(), fp8_activations);
  return CublasLtBytes(shape) + SwiGluRunnerBytes(shape) +
         kSlots * SlotBytes(shape.tokens, hidden) +
         (widths.has_experts() ? ExpertRunnerBytes(shape) : 0);
}

}  // namespace glm_offload::cuda
