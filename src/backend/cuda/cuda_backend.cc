// Moves batches through a GPU.
//
// A small batch from the host is one graph launch, whose kernels read and write pinned memory
// directly. A large one is copied in and out on streams of its own, so that its copies overlap its
// neighbours' compute. An expert layer's launches depend on its rows, so it has no graphs.
#include <algorithm>
#include <array>

#include "absl/strings/str_format.h"
#include "backend/cuda/batch_router.h"
#include "backend/cuda/cuda_allocator.h"
#include "backend/cuda/device_mlp.h"
#include "backend/cuda/module.h"
#include "backend/row_tasks.h"

namespace glm_offload::cuda {
namespace {

// Up to here a batch takes little longer than reading the weights.
constexpr int64_t kRowsToHideWeights = 128;
// From here on the copy engines pay for their extra launches.
constexpr int64_t kMinRowsToStage = 65;
// Each copy costs the host a few microseconds, as long as this many rows take to cross PCIe.
constexpr int64_t kMinSpanRowsToStage = 16;

// What one batch in flight owns.
struct Slot {
  PinnedArray<RowTask> tasks;
  DeviceArray<RowTask> device_tasks;
  DeviceArray<std::byte> staging;
  Event copied_in;
  Event computed;
  Event done;
  std::vector<std::vector<Graph>> graphs;  // By layer and small bucket.
  PinnedArray<Assignment> assignments;     // Null without expert layers.
  std::vector<int32_t> rows_by_expert;
};

class CudaExecutor final : public Executor {
 public:
  absl::Status Initialize(int ordinal, const Model& model, BackendOptions options);

  const ExecutorInfo& info() const override { return info_; }
  absl::Status Start(const Batch& batch) override;
  absl::Status Finish(Batch& batch) override;

 private:
  absl::Status InitializeSlot(Slot& slot, int layers);
  absl::Status Compute(const Batch& batch, Slot& slot, int bucket, bool any_staged);
  absl::Status ComputeExperts(const Batch& batch, Slot& slot, int bucket, const RowTask* tasks);
  int64_t BytesOf(const RowSpan& span) const { return span.rows * hidden_ * SizeOf(span.dtype); }

  int ordinal_ = 0;
  int64_t hidden_ = 0;
  ExecutorInfo info_;
  Stream copy_in_;
  Stream compute_;
  Stream copy_out_;
  std::unique_ptr<DeviceMlp> mlp_;
  std::unique_ptr<BatchRouter> router_;  // Null without expert layers.
  std::array<Slot, kSlots> slots_;
  int64_t started_ = 0;
  int64_t finished_ = 0;
};

absl::StatusOr<cudaDeviceProp> FindCard(int ordinal) {
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    return absl::NotFoundError(absl::StrFormat("no GPU answers: %s", cudaGetErrorString(error)));
  }
  if (ordinal >= count) {
    return absl::NotFoundError(
        absl::StrFormat("there is no cuda:%d among %d GPUs", ordinal, count));
  }
  cudaDeviceProp card;
  RETURN_IF_CUDA_ERROR(cudaGetDeviceProperties(&card, ordinal));
  if (card.major < 8) {
    return absl::NotFoundError(absl::StrFormat(
        "%s has compute capability %d.%d, and bf16 needs 8.0", card.name, card.major, card.minor));
  }
  return card;
}

// NVIDIA's release notes list two bugs in bf16 products that CUDA 13.2, with cuBLAS 13.3, fixed.
// Neither need show in a check at start-up.
absl::Status RefuseFaultyCublas(const cudaDeviceProp& card) {
  constexpr size_t kFirstFixedVersion = 13'03'00;
  const size_t version = cublasLtGetVersion();
  if (version >= kFirstFixedVersion) return absl::OkStatus();
  const char* fault = nullptr;
  if (card.major == 10 || card.major == 11) {
    fault = "can give wrong results while another kernel runs (NVIDIA bug 5807900)";
  } else if (card.major == 12 && card.minor == 1) {
    fault = "can access memory out of bounds (NVIDIA bug 5846563)";
  } else {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(absl::StrFormat(
      "on %s, cuBLAS %d.%d.%d %s. Use the container image, or build with CUDA 13.2 or later",
      card.name, version / 10000, version / 100 % 100, version % 100, fault));
}

bool IsStaged(const RowSpan& span, int64_t batch_rows) {
  return !span.on_device && batch_rows >= kMinRowsToStage && span.rows >= kMinSpanRowsToStage;
}

// Makes later work on `next` wait for what is on `first` now.
absl::Status Follow(const Stream& first, const Event& event, const Stream& next) {
  RETURN_IF_CUDA_ERROR(cudaEventRecord(event.get(), first.get()));
  RETURN_IF_CUDA_ERROR(cudaStreamWaitEvent(next.get(), event.get(), 0));
  return absl::OkStatus();
}

absl::Status CudaExecutor::Initialize(int ordinal, const Model& model, BackendOptions options) {
  ASSIGN_OR_RETURN(const cudaDeviceProp card, FindCard(ordinal));
  RETURN_IF_ERROR(RefuseFaultyCublas(card));
  RETURN_IF_CUDA_ERROR(cudaSetDevice(ordinal));
  ordinal_ = ordinal;
  hidden_ = model.spec.hidden;
  for (Stream* stream : {&copy_in_, &compute_, &copy_out_}) {
    RETURN_IF_CUDA_ERROR(CreateInto(*stream, cudaStreamCreateWithFlags, cudaStreamNonBlocking));
  }
  if (options.max_batch_rows == 0) options.max_batch_rows = kDefaultBatchRows;
  ASSIGN_OR_RETURN(mlp_, DeviceMlp::Create(model, options, ordinal, card, compute_.get()));
  for (Slot& slot : slots_) RETURN_IF_ERROR(InitializeSlot(slot, std::ssize(model.layers)));
  if (HasExpertLayers(model)) {
    ASSIGN_OR_RETURN(router_, BatchRouter::Create(model, options.max_batch_rows, options.threads));
    const int64_t assignments = options.max_batch_rows * (model.spec.routing.experts_per_token + 1);
    for (Slot& slot : slots_) {
      ASSIGN_OR_RETURN(slot.assignments, AllocatePinned<Assignment>(assignments));
    }
  }
  info_ = {.device = absl::StrFormat("cuda:%d", ordinal),
           .description = card.name,
           .weight_format = mlp_->weight_format(),
           .weight_bytes = mlp_->weight_bytes(),
           .max_batch_rows = options.max_batch_rows,
           .max_expert_batch_rows = router_ == nullptr ? 0 : options.max_batch_rows,
           .max_batches_in_flight = kSlots,
           .batch_invariant = mlp_->batch_invariant(),
           .hints = {.preferred_batch_rows = kRowsToHideWeights,
                     .min_rows_to_pipeline = kMinRowsToStage},
           .capabilities = kAcceleratorCapabilities};
  return absl::OkStatus();
}

absl::Status CudaExecutor::InitializeSlot(Slot& slot, int layers) {
  const std::vector<int>& buckets = mlp_->buckets();
  ASSIGN_OR_RETURN(slot.tasks, AllocatePinned<RowTask>(buckets.back()));
  ASSIGN_OR_RETURN(slot.device_tasks, AllocateOnDevice<RowTask>(buckets.back()));
  ASSIGN_OR_RETURN(slot.staging,
                   AllocateOnDevice<std::byte>(buckets.back() * hidden_ * sizeof(float)));
  for (Event* event : {&slot.copied_in, &slot.computed, &slot.done}) {
    RETURN_IF_CUDA_ERROR(CreateInto(*event, cudaEventCreateWithFlags, cudaEventDisableTiming));
  }
  slot.graphs.resize(layers);
  for (int layer = 0; layer < layers; ++layer) {
    if (mlp_->has_experts(layer)) continue;
    for (int bucket = 0; bucket < std::ssize(buckets) && buckets[bucket] <= kSmallBatchRows;
         ++bucket) {
      const auto enqueue = [&] {
        return mlp_->Enqueue(layer, bucket, slot.tasks.get(), slot.tasks.get());
      };
      ASSIGN_OR_RETURN(slot.graphs[layer].emplace_back(), CaptureGraph(compute_.get(), enqueue));
    }
  }
  return absl::OkStatus();
}

absl::Status CudaExecutor::Start(const Batch& batch) {
  RETURN_IF_CUDA_ERROR(cudaSetDevice(ordinal_));
  Slot& slot = slots_[started_++ % kSlots];
  const int64_t rows = batch.rows();
  const std::vector<int>& buckets = mlp_->buckets();
  const int bucket = mlp_->BucketOf(rows);

  RowTask* task = slot.tasks.get();
  std::byte* staged = slot.staging.get();
  for (RowSpan span : batch.spans) {
    if (IsStaged(span, rows)) {
      RETURN_IF_CUDA_ERROR(cudaMemcpyAsync(staged, span.input, BytesOf(span),
                                           cudaMemcpyHostToDevice, copy_in_.get()));
      span.input = span.output = staged;
      staged += RoundUp(BytesOf(span), sizeof(float));
    }
    task = WriteRowTasks(span, hidden_, task);
  }
  std::fill(task, slot.tasks.get() + buckets[bucket], RowTask{});

  const bool any_staged = staged != slot.staging.get();
  RETURN_IF_ERROR(Compute(batch, slot, bucket, any_staged));
  if (!any_staged)
    return ToStatus(cudaEventRecord(slot.done.get(), compute_.get()), "cudaEventRecord");

  RETURN_IF_ERROR(Follow(compute_, slot.computed, copy_out_));
  task = slot.tasks.get();
  for (const RowSpan& span : batch.spans) {
    if (IsStaged(span, rows)) {
      RETURN_IF_CUDA_ERROR(cudaMemcpyAsync(span.output, task->output, BytesOf(span),
                                           cudaMemcpyDeviceToHost, copy_out_.get()));
    }
    task += span.rows;
  }
  RETURN_IF_CUDA_ERROR(cudaEventRecord(slot.done.get(), copy_out_.get()));
  return absl::OkStatus();
}

absl::Status CudaExecutor::Compute(const Batch& batch, Slot& slot, int bucket, bool any_staged) {
  RowTask* tasks = slot.tasks.get();
  const int rows = batch.rows();
  // Staged spans lie end to end, whereas a span of the caller's device memory must be alone.
  const bool one_plain_array =
      std::all_of(batch.spans.begin(), batch.spans.end(), [&](const RowSpan& span) {
        return span.dtype == DType::kBf16 && span.scope == Scope::kMlp &&
               (span.on_device ? batch.spans.size() == 1 : IsStaged(span, rows));
      });
  std::optional plain = DeviceMlp::PlainRows{tasks->input, tasks->output, rows};
  if (!one_plain_array || !mlp_->CanUseInPlace(batch.layer, bucket, *plain)) plain.reset();

  const int padded_rows = mlp_->buckets()[bucket];
  const bool small = padded_rows <= kSmallBatchRows;
  const bool copy_tasks = !small && (!plain || mlp_->ReadsTasksOfPlainRows(batch.layer));
  if (copy_tasks) {
    RETURN_IF_CUDA_ERROR(cudaMemcpyAsync(slot.device_tasks.get(), tasks,
                                         padded_rows * sizeof(RowTask), cudaMemcpyHostToDevice,
                                         copy_in_.get()));
  }
  if (any_staged || copy_tasks) RETURN_IF_ERROR(Follow(copy_in_, slot.copied_in, compute_));

  const RowTask* readable_tasks = copy_tasks ? slot.device_tasks.get() : tasks;
  if (mlp_->has_experts(batch.layer)) return ComputeExperts(batch, slot, bucket, readable_tasks);
  if (plain || !small) return mlp_->Enqueue(batch.layer, bucket, readable_tasks, tasks, plain);
  RETURN_IF_CUDA_ERROR(cudaGraphLaunch(slot.graphs[batch.layer][bucket].get(), compute_.get()));
  return absl::OkStatus();
}

// The host routes while the rows are copied in and the batch before is computed.
absl::Status CudaExecutor::ComputeExperts(const Batch& batch, Slot& slot, int bucket,
                                          const RowTask* tasks) {
  ASSIGN_OR_RETURN(const Routes* routes, router_->Route(batch));
  std::copy(routes->assignments.begin(), routes->assignments.end(), slot.assignments.get());
  slot.rows_by_expert = routes->RowsByExpert();
  return mlp_->EnqueueExperts(batch.layer, bucket, tasks, slot.tasks.get(),
                              {routes, slot.assignments.get()});
}

absl::Status CudaExecutor::Finish(Batch& batch) {
  RETURN_IF_CUDA_ERROR(cudaSetDevice(ordinal_));
  const Slot& slot = slots_[finished_++ % kSlots];
  RETURN_IF_CUDA_ERROR(cudaEventSynchronize(slot.done.get()));
  ReportOverflows(slot.tasks.get(), batch);
  if (mlp_->has_experts(batch.layer)) batch.rows_by_expert = slot.rows_by_expert;
  return absl::OkStatus();
}

}  // namespace
}  // namespace glm_offload::cuda

void GlmOffloadCreateCudaBackend(int ordinal, const glm_offload::Model& model,
                                 const glm_offload::BackendOptions& options,
                                 absl::StatusOr<glm_offload::Backend>& backend) {
  auto executor = std::make_unique<glm_offload::cuda::CudaExecutor>();
  if (absl::Status status = executor->Initialize(ordinal, model, options); !status.ok()) {
    backend = std::move(status);
    return;
  }
  backend = glm_offload::Backend{std::make_unique<glm_offload::cuda::CudaAllocator>(ordinal),
                                 std::move(executor)};
}

void GlmOffloadIsHopper(int ordinal, absl::StatusOr<bool>& hopper) {
  const absl::StatusOr<cudaDeviceProp> card = glm_offload::cuda::FindCard(ordinal);
  hopper = card.ok() ? absl::StatusOr<bool>(glm_offload::cuda::IsHopper(*card)) : card.status();
}
