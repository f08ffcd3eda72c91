// The layers on a GPU: their weights, and the norms and conversions around each SwiGLU.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/cuda/expert_runner.h"
#include "backend/cuda/swiglu_runner.h"

namespace glm_offload::cuda {

// All work goes to the one stream that it was created with.
class DeviceMlp {
 public:
  // It first checks that everything fits, with the staging memory of the caller's slots.
  static absl::StatusOr<std::unique_ptr<DeviceMlp>> Create(const Model& model,
                                                           const BackendOptions& options,
                                                           int ordinal, const cudaDeviceProp& card,
                                                           cudaStream_t stream);

  const std::vector<int>& buckets() const { return runner_->buckets(); }
  int BucketOf(int64_t rows) const { return runner_->BucketOf(rows); }
  bool has_experts(int layer) const { return !layers_[layer].experts.units.empty(); }
  bool batch_invariant() const { return runner_->batch_invariant(); }
  const std::string& weight_format() const { return weight_format_; }
  int64_t weight_bytes() const { return weight_bytes_; }

  // Rows whose MLP is wanted, without the block around it.
  using PlainRows = SwiGluRunner::PlainRows;
  bool CanUseInPlace(int layer, int bucket, const PlainRows& rows) const {
    return !has_experts(layer) && runner_->CanUseInPlace(layers_[layer].mlp, bucket, rows);
  }
  bool ReadsTasksOfPlainRows(int layer) const {
    return !SwiGluRunner::WritesPlainOutput(layers_[layer].mlp);
  }

  // Computes one task for each row of the bucket, and flags overflows in `results`. `plain` may
  // describe the same rows, to spare the kernels before and after the products.
  absl::Status Enqueue(int layer, int bucket, const RowTask* tasks, RowTask* results,
                       const std::optional<PlainRows>& plain = {}) const;
  // The same for an expert layer.
  absl::Status EnqueueExperts(int layer, int bucket, const RowTask* tasks, RowTask* results,
                              const DeviceRoutes& routes) const;

 private:
  struct Layer {
    DeviceSwiGlu mlp;
    DeviceExperts experts;
    DeviceArray<float> input_norm;
    DeviceArray<float> output_norm;
  };

  BatchRows RowsOf(int layer, int bucket, const RowTask* tasks, RowTask* results) const;

  cudaStream_t stream_ = nullptr;
  int hidden_ = 0;
  float epsilon_ = 0;
  std::string weight_format_;
  int64_t weight_bytes_ = 0;
  std::vector<Layer> layers_;
  std::unique_ptr<SwiGluRunner> runner_;
  std::unique_ptr<ExpertRunner> expert_runner_;  // Null without expert layers.
};

}  // namespace glm_offload::cuda
