// Runs an expert layer's SwiGLUs one after another, each on its own rows, and adds up the results.
#pragma once

#include <memory>

#include "backend/cuda/kernels.h"
#include "backend/cuda/swiglu_runner.h"
#include "backend/routing/router.h"

namespace glm_offload::cuda {

struct DeviceRoutes {
  const Routes* routes = nullptr;
  // A copy of its assignments that kernels can read until the batch ends.
  const Assignment* assignments = nullptr;
};

class ExpertRunner {
 public:
  // `swiglu` must outlive the runner, and work on the same stream.
  static absl::StatusOr<std::unique_ptr<ExpertRunner>> Create(const SwiGluRunner& swiglu,
                                                              cudaStream_t stream);

  absl::Status Enqueue(const DeviceSwiGlu& shared, const std::vector<DeviceSwiGlu>& experts,
                       const BatchRows& rows, const DeviceRoutes& routes) const;

 private:
  const SwiGluRunner* swiglu_ = nullptr;
  cudaStream_t stream_ = nullptr;
  DeviceArray<Bf16> input_;
  DeviceArray<float> sums_;
};

}  // namespace glm_offload::cuda
