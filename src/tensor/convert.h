// Conversions of whole arrays. Untyped pointers need no alignment.
#pragma once

#include "absl/types/span.h"
#include "tensor/dtype.h"

namespace glm_offload {

// Reads out.size() elements of `dtype`.
void ConvertToFloat(DType dtype, const void* in, absl::Span<float> out);
void ConvertToBf16(DType dtype, const void* in, absl::Span<Bf16> out);

// Writes in.size() elements of `dtype`.
void ConvertFromFloat(absl::Span<const float> in, DType dtype, void* out);

}  // namespace glm_offload
