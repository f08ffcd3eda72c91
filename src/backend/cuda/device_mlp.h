// The layers on a GPU, with a tuned sequence of kernels for every batch size.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "backend/backend.h"
#include "backend/cuda/device_weights.h"
#include "backend/cuda/gemm.h"

namespace glm_offload::cuda {

// Up to here a batch takes about as long as reading the weights, and launch overheads matter.
inline constexpr int kSmallBatchRows = 256;

// Its scratch buffers are shared, so all work goes to the one stream that it was created with.
class DeviceMlp {
 public:
  static absl::StatusOr<std::unique_ptr<DeviceMlp>> Create(const Model& model,
                                                           const BackendOptions& options,
                                                           int ordinal, const cudaDeviceProp& card,
                                                           cudaStream_t stream);

  // Batches are padded to the next of these sizes, ascending.
  const std::vector<int>& buckets() const { return buckets_; }
  bool fp8() const { return layers_[0].down.view.fp8(); }
  bool batch_invariant() const { return batch_invariant_; }

  // Rows of bf16 in device memory whose MLP is wanted, which the products can use where they lie.
  struct PlainRows {
    const std::byte* input = nullptr;
    std::byte* output = nullptr;
    int count = 0;
  };
  bool CanUseInPlace(const PlainRows& rows) const;

  // Computes one task for each row of the bucket, and flags overflows in `results`. `plain` may
  // describe the same rows, to spare the kernels before and after the products.
  absl::Status Enqueue(int layer, int bucket, const RowTask* tasks, RowTask* results,
                       const std::optional<PlainRows>& plain = {}) const;
  bool ReadsTasksOfPlainRows() const { return fp8(); }

 private:
  Product MakeProduct(int layer, int tokens, Epilogue epilogue) const;
  absl::Status Tune(const Model& model, const BackendOptions& options, const cudaDeviceProp& card,
                    ThreadPool& pool);

  cudaStream_t stream_ = nullptr;
  int hidden_ = 0;
  float epsilon_ = 0;
  float swiglu_limit_ = 0;
  std::vector<DeviceLayer> layers_;
  DeviceArray<Bf16> input_;
  DeviceArray<Bf16> activations_;
  DeviceArray<float> output_;
  std::unique_ptr<CublasLt> cublas_;
  std::vector<int> buckets_;
  // By bucket.
  std::vector<Gemm> gate_up_;
  std::vector<Gemm> down_;
  std::vector<Gemm> down_to_bf16_;  // Empty with FP8 weights, whose sums come in parts.
  bool fp8_activations_ = false;
  bool batch_invariant_ = true;
};

}  // namespace glm_offload::cuda
