// Runs any of a model's SwiGLUs on rows, with a tuned pair of products for every batch size.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

#include "backend/cuda/device_weights.h"
#include "backend/cuda/gemm.h"

namespace glm_offload::cuda {

class Tuner;

// Up to here a batch takes about as long as reading the weights, and launch overheads matter.
inline constexpr int kSmallBatchRows = 256;

inline bool IsHopper(const cudaDeviceProp& card) { return card.major == 9 && card.minor == 0; }

// All units share its scratch buffers, so all work goes to the one stream that it was created with.
class SwiGluRunner {
 public:
  struct Options {
    int64_t hidden = 0;
    int64_t max_width = 0;
    int64_t max_rows = 0;
    float swiglu_limit = 0;
    bool fp8_activations = false;
    bool batch_invariant = true;
  };
  static absl::StatusOr<std::unique_ptr<SwiGluRunner>> Create(const Options& options,
                                                              const cudaDeviceProp& card,
                                                              cudaStream_t stream);

  // Must precede any other use of `unit`, which holds `source`. Units of the same padded width and
  // formats share a plan, so only the first of them takes any time.
  absl::Status Tune(const SwiGluWeights& source, const DeviceSwiGlu& unit, ThreadPool& pool);

  // Batches are padded to the next of these sizes, ascending.
  const std::vector<int>& buckets() const { return buckets_; }
  int BucketOf(int64_t rows) const;
  bool batch_invariant() const { return batch_invariant_; }

  // Where to put a bucket's rows. Rows of the input and of the sums are stride() elements apart.
  Bf16* input() const { return input_.get(); }
  int stride() const { return RoundUp(options_.hidden, kColumnBlock); }

  // Rows of bf16 in device memory, which the products use where they lie, in place of input().
  struct PlainRows {
    const std::byte* input = nullptr;
    std::byte* output = nullptr;
    int count = 0;
  };
  bool CanUseInPlace(const DeviceSwiGlu& unit, int bucket, const PlainRows& rows) const;
  // An FP8 down product cuts its sums in parts, so it cannot write a finished row.
  static bool WritesPlainOutput(const DeviceSwiGlu& unit) { return !unit.down.view.fp8(); }

  // Computes a bucket's rows. Returns their fp32 sums, or nothing if it wrote `plain`'s output.
  absl::StatusOr<std::optional<PartialSums>> Enqueue(const DeviceSwiGlu& unit, int bucket,
                                                     const std::optional<PlainRows>& plain) const;

 private:
  // The padded width, and whether gate_up and down are FP8.
  using PlanKey = std::tuple<int, bool, bool>;
  // The products for one bucket.
  struct Plan {
    Gemm gate_up;
    Gemm down;
    Gemm down_to_bf16;  // Only if WritesPlainOutput.
    // The numbers of plain rows that these products take without padding.
    std::set<int> plain_counts;
  };

  static PlanKey KeyOf(const DeviceSwiGlu& unit);
  Product MakeProduct(const DeviceSwiGlu& unit, int tokens, Epilogue epilogue) const;
  std::set<int> FindPlainCounts(const DeviceSwiGlu& unit, const Plan& plan, size_t bucket) const;
  absl::StatusOr<Gemm> ChooseGemm(Tuner& tuner, const Product& product) const;

  Options options_;
  cudaDeviceProp card_;
  cudaStream_t stream_ = nullptr;
  DeviceArray<Bf16> input_;
  DeviceArray<Bf16> activations_;
  DeviceArray<float> output_;
  std::unique_ptr<CublasLt> cublas_;
  std::vector<int> buckets_;
  std::map<PlanKey, std::vector<Plan>> plans_;  // By bucket.
  bool batch_invariant_ = true;
};

}  // namespace glm_offload::cuda
