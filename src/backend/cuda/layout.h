// How matrices lie in device memory. Shared by the upload, the kernels and their test stand-in.
#pragma once

#include <cstdint>

#include "backend/row_math.h"

namespace glm_offload::cuda {

// Hidden and intermediate sizes are padded with zeros to a multiple of this, and each FP8 scale
// covers this many columns.
inline constexpr int kColumnBlock = 128;

// The merged matrix alternates this many gate rows with as many up rows. A tensor-core thread then
// holds both values of a feature, and the separate activation kernel reads both with 16-byte loads.
inline constexpr int kInterleave = 8;

// The column that an FP8 row holds at `position`. Within each 16, four neighbouring bytes are the
// four columns that one tensor-core thread multiplies.
GLM_HOST_DEVICE constexpr int Fp8ColumnAt(int position) {
  return (position & ~15) + (position >> 2 & 3) * 2 + (position & 1) + (position & 2) * 4;
}

// Row-major [rows, cols].
struct MatrixView {
  const void* values = nullptr;  // bf16, or E4M3 codes if there are scales.
  int rows = 0;
  int cols = 0;

  // [rows / rows_per_scale, scales_per_row], with one scale a row or one for each column block.
  const float* scales = nullptr;
  int rows_per_scale = 1;
  int scales_per_row = 1;
  // The same scales as cuBLASLt wants them, if it is used: [cols / kColumnBlock, rows].
  const float* library_scales = nullptr;

  GLM_HOST_DEVICE bool fp8() const { return scales != nullptr; }
  GLM_HOST_DEVICE const float* ScalesOf(int row) const {
    return scales + row / rows_per_scale * scales_per_row;
  }
  GLM_HOST_DEVICE int scale_step() const { return scales_per_row == 1 ? 0 : 1; }
};

// A sum may be cut into runs of columns, to give more thread blocks work.
GLM_HOST_DEVICE constexpr int FirstColumnOfPart(int part, int parts, int cols) {
  return cols / kColumnBlock * part / parts * kColumnBlock;
}

// What becomes of a product's fp32 sums.
enum class Epilogue : uint8_t {
  kSwiGlu,  // bf16 [tokens, rows / 2]
  kF32,     // fp32 [parts, tokens, rows], which FinishRows adds up
  kBf16,    // bf16 [tokens, rows]
};

GLM_HOST_DEVICE constexpr int OutputWidth(Epilogue epilogue, int rows) {
  return epilogue == Epilogue::kSwiGlu ? rows / 2 : rows;
}

// output = epilogue(input [tokens, cols] x weights transposed)
struct Product {
  MatrixView weights;
  const Bf16* input = nullptr;
  void* output = nullptr;
  int tokens = 0;  // A multiple of 8 with Epilogue::kF32 or FP8 activations.
  Epilogue epilogue = Epilogue::kF32;
  float swiglu_limit = 0;
};

// Gate and up pass through bf16 in fused kernels too, which keeps their bits equal to cuBLASLt's.
GLM_HOST_DEVICE inline Bf16 Activate(Bf16 gate, Bf16 up, float limit) {
  return ToBf16(SwiGlu(ToFloat(gate), ToFloat(up), limit));
}

// The scale that maps a group of activations onto E4M3's range.
GLM_HOST_DEVICE inline float Fp8ActivationScale(float largest_magnitude) {
  return fmaxf(largest_magnitude, 1e-30F) / 448.0F;
}

}  // namespace glm_offload::cuda
