// Weights, resident on the current GPU in the layout of layout.h.
#pragma once

#include "backend/cuda/resources.h"
#include "backend/cuda/sizes/weight_sizes.h"

namespace glm_offload::cuda {

struct DeviceMatrix {
  DeviceArray<std::byte> values;  // Null if they lie in the block of a DeviceExperts.
  DeviceArray<float> scales;
  DeviceArray<float> library_scales;
  MatrixView view;
};

using DeviceSwiGlu = FusedSwiGlu<DeviceMatrix>;

// A layer's routed experts lie in one allocation, since cudaMalloc rounds each up to 2 MiB.
struct DeviceExperts {
  DeviceArray<std::byte> block;
  std::vector<DeviceSwiGlu> units;
};

// `library_scales` gives FP8 matrices a second table of scales, for cuBLASLt.
absl::StatusOr<DeviceSwiGlu> UploadSwiGlu(const FusedSwiGlu<MatrixParts>& source,
                                          bool library_scales, int ordinal, ThreadPool& pool);
absl::StatusOr<DeviceExperts> UploadExperts(absl::Span<const FusedSwiGlu<MatrixParts>> sources,
                                            bool library_scales, int ordinal, ThreadPool& pool);

}  // namespace glm_offload::cuda
