// What weights take on a GPU, in the layout of layout.h. It needs no CUDA.
#pragma once

#include <set>

#include "backend/cuda/layout.h"
#include "backend/fused_swiglu.h"

namespace glm_offload::cuda {

// The formats that the kernels can multiply.
std::set<WeightFormat> SupportedFormats(bool hopper);

// Without its memory.
MatrixView PaddedShapeOf(const MatrixParts& source);

// These do not count scales.
int64_t RowBytesOf(const MatrixParts& source);
int64_t BytesOf(const MatrixParts& source);
int64_t DeviceBytes(absl::Span<const FusedSwiGlu<MatrixParts>> sources);

// `library_scales` gives FP8 matrices a second table of scales, for cuBLASLt.
int64_t DeviceScaleBytes(absl::Span<const FusedSwiGlu<MatrixParts>> sources, bool library_scales);

}  // namespace glm_offload::cuda
