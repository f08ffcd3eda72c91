// Checked CUDA calls and owners for what they create.
#pragma once

#include <cublasLt.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <type_traits>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/status_macros.h"

#define RETURN_IF_CUDA_ERROR(...) \
  RETURN_IF_ERROR(::glm_offload::cuda::ToStatus((__VA_ARGS__), #__VA_ARGS__))

namespace glm_offload::cuda {

absl::Status ToStatus(cudaError_t error, const char* call);
absl::Status ToStatus(cublasStatus_t error, const char* call);

template <auto kDestroy>
struct Destroyer {
  template <typename Handle>
  void operator()(Handle handle) const {
    kDestroy(handle);  // Nothing useful can follow a failure here.
  }
};

template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;

// Calls create(&handle, args...) and stores the handle in `owner`.
template <typename Owner, typename Function, typename... Args>
auto CreateInto(Owner& owner, Function create, Args... args) {
  typename Owner::pointer handle = nullptr;
  const auto error = create(&handle, args...);
  owner.reset(handle);
  return error;
}

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;
template <typename T>
using DeviceArray = Owned<T*, cudaFree>;
template <typename T>
using PinnedArray = Owned<T*, cudaFreeHost>;

absl::StatusOr<void*> AllocateZeroed(int64_t bytes);

// Zeroed by the time it returns.
template <typename T>
absl::StatusOr<DeviceArray<T>> AllocateOnDevice(int64_t count) {
  ASSIGN_OR_RETURN(void* memory, AllocateZeroed(count * sizeof(T)));
  return DeviceArray<T>(static_cast<T*>(memory));
}

// Page-locked, and addressable by kernels.
template <typename T>
absl::StatusOr<PinnedArray<T>> AllocatePinned(int64_t count) {
  void* memory = nullptr;
  RETURN_IF_CUDA_ERROR(cudaHostAlloc(&memory, count * sizeof(T), cudaHostAllocMapped));
  return PinnedArray<T>(static_cast<T*>(memory));
}

// Complete by the time it returns, which cudaMemcpy from pageable memory does not promise.
absl::Status CopyToDevice(void* device, const void* host, int64_t bytes);

// Null for an empty array.
template <typename T>
absl::StatusOr<DeviceArray<T>> UploadArray(const std::vector<T>& values) {
  if (values.empty()) return DeviceArray<T>();
  ASSIGN_OR_RETURN(DeviceArray<T> array, AllocateOnDevice<T>(values.size()));
  RETURN_IF_ERROR(CopyToDevice(array.get(), values.data(), values.size() * sizeof(T)));
  return array;
}

// Records what `enqueue` puts on `stream`, ready to launch.
absl::StatusOr<Graph> CaptureGraph(cudaStream_t stream, absl::FunctionRef<absl::Status()> enqueue);

}  // namespace glm_offload::cuda
