// A model's weights, resident on the current GPU in the layout of layout.h.
#pragma once

#include <vector>

#include "backend/cuda/layout.h"
#include "backend/cuda/resources.h"
#include "model/model.h"

namespace glm_offload::cuda {

struct DeviceMatrix {
  DeviceArray<std::byte> values;
  DeviceArray<float> scales;
  DeviceArray<float> library_scales;
  MatrixView view;
};

struct DeviceLayer {
  DeviceMatrix gate_up;
  DeviceMatrix down;
  DeviceArray<float> input_norm;
  DeviceArray<float> output_norm;
};

enum class WeightFormat {
  kBf16,
  kFp8,
  kFp8ForLibrary,  // With a second table of scales, for cuBLASLt.
};

// Not counting scales and norms.
int64_t DeviceWeightBytes(const Model& model, bool fp8);

absl::StatusOr<std::vector<DeviceLayer>> UploadLayers(const Model& model, WeightFormat format,
                                                      int ordinal, ThreadPool& pool);

}  // namespace glm_offload::cuda
