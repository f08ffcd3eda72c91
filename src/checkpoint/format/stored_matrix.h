// Works out how a weight matrix is stored, from its tensors' names, dtypes and shapes alone.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/config/quantization_config.h"
#include "checkpoint/format/safetensors.h"
#include "checkpoint/format/tensor_index.h"

namespace glm_offload {

inline constexpr char kFp8DType[] = "F8_E4M3";

enum class Encoding {
  kFloat,          // BF16, F16 or F32
  kFp8,            // E4M3 * scale
  kInt8,           // (I8 - zero point) * scale
  kPackedInt,      // The same with `bits` bits a value, packed into I32 and biased to be unsigned.
  kNvfp4,          // E2M1 * scale, with the scale multiplied or divided by a global one.
  kTransposedInt,  // AWQ and GPTQ: like kPackedInt, with the tensors of transposed_band.h.
};

// How integers of `bits` bits lie in a run of 32-bit words, low bits first.
struct IntegerPacking {
  int bits = 0;
  bool pads_words = false;  // Each word holds 32 / bits values. Otherwise a value may span two.

  int64_t BitOffset(int64_t index) const {
    return pads_words ? index / (32 / bits) * 32 + index % (32 / bits) * bits : index * bits;
  }
  int64_t Words(int64_t count) const { return CeilDiv(BitOffset(count), 32); }

  bool operator==(const IntegerPacking&) const = default;
};

// The dtypes and shapes of these tensors are known to agree with each other.
struct StoredMatrix {
  int64_t rows = 0;
  int64_t cols = 0;
  Encoding encoding = Encoding::kFloat;
  int bits = 0;
  bool pads_words = false;
  ScaleBlock block;
  bool divides_by_global_scale = false;
  bool has_halves = false;                      // As for FindStack.
  QweightLayout qweight = QweightLayout::kAwq;  // For kTransposedInt.
  bool declared_symmetric = false;              // For integers.

  StoredTensor values;
  std::optional<StoredTensor> scale;  // One for each block, row-major.
  std::optional<StoredTensor> global_scale;
  std::optional<StoredTensor> zero_point;       // Like `scale`; if I32, packed down the columns.
  std::optional<StoredTensor> group_of_column;  // Replaces col / block.cols.
  std::optional<StoredTensor> declared_shape;
  std::optional<StoredTensor> zero_bias;  // AutoGPTQ saved one for modules without a bias.

  IntegerPacking packing() const { return {bits, pads_words}; }
  int64_t scale_rows() const { return CeilDiv(rows, block.rows); }
  int64_t scale_cols() const { return CeilDiv(cols, block.cols); }
  std::vector<StoredTensor> Tensors() const;
};

// Fails if the module has any parameter that could change its result and is not understood.
absl::StatusOr<StoredMatrix> FindMatrix(TensorIndex& index, const std::string& module, int64_t rows,
                                        int64_t cols, const QuantizationConfig& quantization);

// Matrices of one size whose tensors are stacked along a first axis, as fused experts are.
struct StoredStack {
  std::vector<StoredMatrix> matrices;  // Their tensors are slices of these:
  std::vector<StoredTensor> tensors;
};

// With `halves`, each matrix is a gate on top of an up, which may have a scale each.
absl::StatusOr<StoredStack> FindStack(TensorIndex& index, const std::string& name, int64_t count,
                                      int64_t rows, int64_t cols, bool halves,
                                      const QuantizationConfig& quantization);

struct StoredRouter {
  StoredTensor matrix;
  StoredTensor bias;
};

// Refuses a quantized router, since decoding would round it.
absl::StatusOr<StoredRouter> FindRouter(TensorIndex& index, const std::string& module,
                                        int64_t experts, int64_t hidden);

// The weight of an RMSNorm.
absl::StatusOr<StoredTensor> FindNorm(TensorIndex& index, const std::string& module, int64_t size);

}  // namespace glm_offload
