// What the CPU backend allocates.
#pragma once

#include <set>

#include "backend/cpu/swiglu_runner.h"

namespace glm_offload::cpu {

std::set<WeightFormat> SupportedFormats();

// With the router. It reads only shapes and formats.
int64_t WeightBytes(const ModelSpec& spec, const LayerWeights& layer, const Packer& packer);

struct Buffers {
  int64_t max_batch_rows = 0;
  int64_t max_expert_batch_rows = 0;  // 0 without expert layers.
  SwiGluRunner::Capacity capacity;
  int64_t bytes = 0;
};

// `max_batch_rows` is as in BackendOptions.
Buffers SizeBuffers(const ModelSpec& spec, const LayerWidths& widths, int64_t max_batch_rows,
                    int threads);

}  // namespace glm_offload::cpu
