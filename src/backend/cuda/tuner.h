// Picks, at start-up, the fastest way to compute a product at each batch size.
//
// A candidate must first reproduce the fp64 reference on a probe. The first one that does sets the
// bits that all later ones should give, at every size and in every position of a batch.
#pragma once

#include <array>
#include <vector>

#include "backend/cuda/gemm.h"
#include "model/reference.h"

namespace glm_offload::cuda {

class Tuner {
 public:
  // Fills the input of `product`, at its largest size, with repeats of `inputs`. They are exact in
  // bf16, and `expected` is their result.
  static absl::StatusOr<Tuner> Create(const Product& product, const ExactRows& inputs,
                                      ExactRows expected, cudaStream_t stream);

  struct Rules {
    double error_limit = kRowErrorLimit;
    bool prefer_same_bits = true;  // Over any gain in speed.
  };
  absl::StatusOr<Gemm> Choose(const Product& product, std::vector<Gemm> candidates,
                              const Rules& rules);

  // Whether every choice so far gave the same bits.
  bool batch_invariant() const { return batch_invariant_; }

 private:
  enum class Verdict { kWrong, kClose, kSameBits };

  absl::StatusOr<Verdict> Check(const Gemm& gemm, const Product& product, double error_limit);
  absl::StatusOr<float> Milliseconds(const Gemm& gemm, const Product& product);

  ExactRows expected_;
  std::vector<std::vector<float>> first_result_;
  cudaStream_t stream_ = nullptr;
  std::array<Event, 4> laps_;
  bool batch_invariant_ = true;
};

}  // namespace glm_offload::cuda
