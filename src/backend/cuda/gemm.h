// The ways to compute one product, between which the tuner chooses.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "backend/cuda/layout.h"
#include "backend/cuda/resources.h"
#include "backend/cuda/sizes/buffer_sizes.h"

namespace glm_offload::cuda {

// Runs products like the one that it was made for, without allocating. For one thread and stream at
// a time.
struct Gemm {
  std::string name;
  std::function<absl::Status(const Product&, cudaStream_t)> run;
  int parts = 1;  // Of each sum, with Epilogue::kF32.
  // Whether it can also run with this smaller number of tokens.
  std::function<bool(int)> accepts = [](int) { return true; };
};

// Our own kernel, with the `count` tiles that look best for `product`.
std::vector<Gemm> HopperCandidates(const Product& product, int parts, int multiprocessors,
                                   int count);

// cuBLASLt and the scratch memory that its products share. It must outlive its candidates.
class CublasLt {
 public:
  static absl::StatusOr<std::unique_ptr<CublasLt>> Create(const ScratchShape& limits);

  // The library's suggestions, best first. For FP8 weights they round the input to FP8 too.
  // Splitting a sum among thread blocks makes its bits depend on the split.
  absl::StatusOr<std::vector<Gemm>> Candidates(const Product& product, bool allow_split_sums,
                                               int count) const;

 private:
  struct Descriptors;

  static absl::StatusOr<std::shared_ptr<Descriptors>> Describe(const Product& product);
  static absl::Status SetTokens(const Descriptors& descriptors, uint64_t tokens);
  bool Accepts(const Descriptors& descriptors, const cublasLtMatmulAlgo_t& algorithm,
               int tokens) const;
  absl::Status PointAtScales(const Descriptors& descriptors, const MatrixView& weights) const;
  absl::Status Run(const Descriptors& descriptors, const cublasLtMatmulAlgo_t& algorithm,
                   const Product& product, cudaStream_t stream) const;

  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  DeviceArray<std::byte> workspace_;
  DeviceArray<Bf16> gate_up_;  // cuBLASLt has no SwiGLU epilogue.
  DeviceArray<uint8_t> input_codes_;
  DeviceArray<float> input_scales_;
};

}  // namespace glm_offload::cuda
