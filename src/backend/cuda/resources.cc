#include "backend/cuda/resources.h"

#include "absl/strings/str_cat.h"

namespace glm_offload::cuda {

absl::Status ToStatus(cudaError_t error, const char* call) {
  if (error == cudaSuccess) return absl::OkStatus();
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          absl::StrCat("CUDA error ", error, " (", cudaGetErrorString(error), ") in ", call)};
}

absl::Status ToStatus(cublasStatus_t error, const char* call) {
  if (error == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(cublasLtGetStatusName(error), " in ", call));
}

absl::StatusOr<void*> AllocateZeroed(int64_t bytes) {
  void* address = nullptr;
  RETURN_IF_CUDA_ERROR(cudaMalloc(&address, bytes));
  DeviceArray<void> memory(address);
  RETURN_IF_CUDA_ERROR(cudaMemset(address, 0, bytes));
  RETURN_IF_CUDA_ERROR(cudaStreamSynchronize(nullptr));
  return memory.release();
}

absl::Status CopyToDevice(void* device, const void* host, int64_t bytes) {
  RETURN_IF_CUDA_ERROR(cudaMemcpy(device, host, bytes, cudaMemcpyHostToDevice));
  RETURN_IF_CUDA_ERROR(cudaStreamSynchronize(nullptr));
  return absl::OkStatus();
}

absl::StatusOr<Graph> CaptureGraph(cudaStream_t stream, absl::FunctionRef<absl::Status()> enqueue) {
  RETURN_IF_CUDA_ERROR(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  const absl::Status enqueued = enqueue();
  cudaGraph_t captured = nullptr;
  const cudaError_t ended = cudaStreamEndCapture(stream, &captured);
  const Owned<cudaGraph_t, cudaGraphDestroy> owner(captured);
  RETURN_IF_ERROR(enqueued);
  RETURN_IF_ERROR(ToStatus(ended, "cudaStreamEndCapture"));
  Graph graph;
  RETURN_IF_CUDA_ERROR(CreateInto(graph, cudaGraphInstantiateWithFlags, captured, 0));
  RETURN_IF_CUDA_ERROR(cudaGraphUpload(graph.get(), stream));
  return graph;
}

}  // namespace glm_offload::cuda
