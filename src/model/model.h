// The feed-forward layers of a model, whatever they are stored in.
//
// Matrices are read on demand, a few rows at a time, so that a backend's own copy is the only whole
// one in memory.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "glm_offload/types.h"
#include "model/grouped_matrix.h"
#include "tensor/dtype.h"

namespace glm_offload {

class ThreadPool;

// A matrix stored as E4M3 codes: W[r,c] = E4m3ToFloat(code[r,c]) * Scale(r,c).
class Fp8Matrix {
 public:
  virtual ~Fp8Matrix() = default;

  // Fills `out` with whole rows, starting at `first_row`. Thread-safe.
  virtual absl::Status ReadCodes(int64_t first_row, absl::Span<uint8_t> out) const = 0;
  virtual float Scale(int64_t row, int64_t col) const = 0;
  // How many neighbouring columns share a scale: all of them, for per-channel or per-tensor scales.
  virtual int64_t cols_per_scale() const = 0;
};

// How a checkpoint stores a matrix.
struct StoredFormat {
  // "bf16", "f16", "f32", "fp8", "nvfp4", or "int2" to "int8".
  std::string element_type = "bf16";
  // The block of weights that shares one scale. Zero if there are no scales.
  int64_t block_rows = 0;
  int64_t block_cols = 0;
};

// A row-major [outputs, inputs] matrix.
class WeightMatrix {
 public:
  WeightMatrix(int64_t rows, int64_t cols) : rows_(rows), cols_(cols) {}
  virtual ~WeightMatrix() = default;

  int64_t rows() const { return rows_; }
  int64_t cols() const { return cols_; }

  // Fills `out` with whole rows, starting at `first_row`, rounded to bf16. Thread-safe.
  virtual absl::Status ReadRows(int64_t first_row, absl::Span<Bf16> out) const = 0;

  virtual StoredFormat stored_format() const { return {}; }

  // The undecoded form, if the matrix is stored in FP8.
  virtual const Fp8Matrix* fp8() const { return nullptr; }
  // The undecoded form, if it is stored as integers or in NVFP4.
  virtual const GroupedMatrix* grouped() const { return nullptr; }

 private:
  int64_t rows_;
  int64_t cols_;
};

// One feed-forward unit: a dense layer's MLP, or an expert. Units may differ in width, and each
// matrix has its own format.
struct SwiGluWeights {
  std::string name;                    // For messages, such as "layer 3".
  std::unique_ptr<WeightMatrix> gate;  // [width, hidden]
  std::unique_ptr<WeightMatrix> up;    // [width, hidden]
  std::unique_ptr<WeightMatrix> down;  // [hidden, width]

  int64_t width() const { return gate->rows(); }
  // The fingerprint depends on this order.
  std::array<const WeightMatrix*, 3> matrices() const { return {gate.get(), up.get(), down.get()}; }
};

// In fp32, since rounding the bias to bf16 would change the experts of most tokens.
struct RouterWeights {
  std::vector<float> matrix;  // [experts, hidden]
  std::vector<float> bias;    // [experts]
};

struct LayerWeights {
  int index = 0;      // The model's own layer number.
  SwiGluWeights mlp;  // What every row goes through: a dense layer's MLP, or the shared expert.
  std::vector<float> input_norm;   // [hidden] if the model has the block scope, else empty.
  std::vector<float> output_norm;  // [hidden] if the block norms the MLP's output, else empty.
  RouterWeights router;            // Empty in a dense layer, as are the routed experts.
  std::vector<SwiGluWeights> experts;
};

//   s = sigmoid(router x)
//   Each group of neighbouring experts scores the sum of its two largest s + bias. Within the
//   `groups_per_token` best groups, the `experts_per_token` largest s + bias are chosen.
//   w_e = scaling_factor * s_e, over (the sum of the chosen s + 1e-20) if `normalize`
struct RoutingSpec {
  int experts = 0;
  int experts_per_token = 0;
  int groups = 1;
  int groups_per_token = 1;
  bool normalize = true;
  float scaling_factor = 1;
};

//   swiglu(x) = down (silu(min(gate x, limit)) * clip(up x, -limit, limit))
//   mlp(x)    = swiglu(x), plus in an expert layer w_e * swiglu_e(x) for each chosen expert
//   block(x)  = x + output_norm(mlp(input_norm(x)))
struct ModelSpec {
  std::string name;  // As the operator gave it.
  std::string model_type;
  bool synthetic = false;
  int64_t hidden = 0;
  int64_t intermediate = 0;  // Of a dense layer, as the config gives it.
  int num_layers = 0;
  std::vector<int> dense_layers;  // Ascending; all of them, loaded or not.
  float norm_epsilon = 0;
  float swiglu_limit = std::numeric_limits<float>::infinity();
  bool has_block_scope = true;
  bool has_output_norm = false;
  std::vector<int> expert_layers;  // Ascending; all of them. The rest is only for these.
  int64_t expert_width = 0;
  int64_t shared_expert_width = 0;
  RoutingSpec routing;
};

struct Model {
  ModelSpec spec;
  std::vector<LayerWeights> layers;     // The ones to serve, ascending by index.
  std::vector<float> embedding_sample;  // See ModelInfo in the protocol.
};

// Backends keep one scale for this many columns of an FP8 row.
inline constexpr int64_t kFp8ScaleCols = 128;
// Groups of integer or NVFP4 codes stay packed if their length is a multiple of this.
inline constexpr int64_t kMinGroupCols = 16;

// How a backend keeps a matrix in memory. Any matrix can be kept as bf16, rounded once.
enum class WeightFormat { kBf16, kFp8, kInt8, kInt4, kNvfp4 };

const char* NameOf(WeightFormat format);

// Whether it is one of GroupedMatrix's.
constexpr bool IsGrouped(WeightFormat format) {
  return format != WeightFormat::kBf16 && format != WeightFormat::kFp8;
}

// The smallest format that holds `matrix` exactly.
WeightFormat CompactFormatOf(const WeightMatrix& matrix);

inline constexpr int64_t kRowsPerBlock = 32;

}  // namespace glm_offload
