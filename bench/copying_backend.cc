// Stands in for the CUDA module, so that the real server can be timed without its arithmetic. It
// copies 16-bit rows. The CPU backend computes fp32 rows, which the start-up self-check sends.
#include <cstring>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/module.h"
#include "base/status_macros.h"

namespace glm_offload {
namespace {

class CopyingExecutor final : public Executor {
 public:
  CopyingExecutor(std::unique_ptr<Executor> cpu, int64_t hidden)
      : cpu_(std::move(cpu)), info_(cpu_->info()), row_(hidden * sizeof(Bf16)) {
    info_.device = info_.description = "copying";
    info_.hints = {.preferred_batch_rows = 128};  // As on a GPU.
    info_.capabilities = kAcceleratorCapabilities;
  }

  const ExecutorInfo& info() const override { return info_; }

  absl::Status Start(const Batch& /*batch*/) override { return absl::OkStatus(); }

  absl::Status Finish(Batch& batch) override {
    if (batch.spans.front().dtype == DType::kF32) {
      RETURN_IF_ERROR(cpu_->Start(batch));
      return cpu_->Finish(batch);
    }
    for (const RowSpan& span : batch.spans) {
      if (span.output != span.input) {
        std::memcpy(span.output, span.input, span.rows * row_.size());
        continue;
      }
      // Through a buffer, so that rows answered in place are read and written as the peers' are.
      for (size_t offset = 0; offset < span.rows * row_.size(); offset += row_.size()) {
        std::memcpy(row_.data(), span.input + offset, row_.size());
        std::memcpy(span.output + offset, row_.data(), row_.size());
      }
    }
    return absl::OkStatus();
  }

 private:
  std::unique_ptr<Executor> cpu_;
  ExecutorInfo info_;
  std::vector<std::byte> row_;
};

absl::StatusOr<Backend> Create(const Model& model, BackendOptions options) {
  options.max_batch_rows = 2048;  // As on a GPU.
  ASSIGN_OR_RETURN(Backend backend, CreateCpuBackend(model, options));
  backend.executor =
      std::make_unique<CopyingExecutor>(std::move(backend.executor), model.spec.hidden);
  return backend;
}

}  // namespace
}  // namespace glm_offload

void GlmOffloadCreateCudaBackend(int /*ordinal*/, const glm_offload::Model& model,
                                 const glm_offload::BackendOptions& options,
                                 absl::StatusOr<glm_offload::Backend>& backend) {
  backend = glm_offload::Create(model, options);
}
