#include "backend/cpu/cpu_backend.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_format.h"
#include "backend/cpu/expert_runner.h"
#include "backend/cpu/host_allocator.h"
#include "backend/cpu/sizes.h"
#include "backend/cpu/swiglu_runner.h"
#include "backend/memory/memory_fit.h"
#include "backend/row_tasks.h"
#include "base/memory_limit.h"
#include "base/status_macros.h"
#include "base/thread_pool.h"

namespace glm_offload {
namespace cpu {
namespace {

// From here on, reading the weights once more costs little beside the arithmetic.
constexpr int64_t kRowsToHideWeights = 48;

absl::Status CheckHostMemory(const MemoryNeeds& needs) {
  constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();
  const int64_t system = AvailableSystemBytes().value_or(kUnlimited);
  const int64_t cgroup = AvailableCgroupBytes().value_or(kUnlimited);
  return CheckMemoryFit(needs, cgroup < system ? "this container" : "this machine",
                        std::min(system, cgroup));
}

struct PackedLayer {
  PackedUnits packed;
  RouterWeights router;
  std::vector<float> input_norm;
  std::vector<float> output_norm;
};

class CpuExecutor final : public Executor {
 public:
  explicit CpuExecutor(int threads) : pool_(threads) {}

  absl::Status Initialize(const Model& model, const BackendOptions& options, const Kernel& kernel);

  const ExecutorInfo& info() const override { return info_; }

  // The thread that waits for a batch is one of those that compute it.
  absl::Status Start(const Batch& /*batch*/) override { return absl::OkStatus(); }
  absl::Status Finish(Batch& batch) override;

 private:
  void RunDense(const PackedSwiGlu& unit, absl::Span<RowTask> rows, const RowConstants& constants);

  ModelSpec spec_;
  ThreadPool pool_;
  ExecutorInfo info_;
  std::unique_ptr<SwiGluRunner> swiglu_;
  std::unique_ptr<ExpertRunner> experts_;  // Null without expert layers.
  std::vector<PackedLayer> layers_;
  std::vector<RowTask> tasks_;
};

absl::Status CpuExecutor::Initialize(const Model& model, const BackendOptions& options,
                                     const Kernel& kernel) {
  const std::set<WeightFormat> supported = SupportedFormats();
  const std::set<WeightFormat> formats = FusedFormatsOf(model, supported);
  const Packer packer(kernel, options.int8_activations);
  const Buffers buffers =
      SizeBuffers(model.spec, WidthsOf(model.layers), options.max_batch_rows, pool_.size());
  spec_ = model.spec;
  info_ = {.device = "cpu",
           .description = absl::StrFormat("%d threads, %s", pool_.size(), kernel.name),
           .weight_format = DescribeFormats(formats),
           .int8_activations = options.int8_activations && std::ranges::any_of(formats, IsGrouped),
           .max_batch_rows = buffers.max_batch_rows,
           .max_expert_batch_rows = buffers.max_expert_batch_rows,
           .hints = {.preferred_batch_rows = std::min(buffers.max_batch_rows, kRowsToHideWeights)}};

  MemoryNeeds needs{.buffer_bytes = buffers.bytes};
  for (const LayerWeights& layer : model.layers) {
    const int64_t bytes = WeightBytes(spec_, layer, packer);
    needs.layers.push_back({layer.index, bytes});
    info_.weight_bytes += bytes;
  }
  RETURN_IF_ERROR(CheckHostMemory(needs));

  tasks_.resize(std::max(info_.max_batch_rows, info_.max_expert_batch_rows));
  swiglu_ = std::make_unique<SwiGluRunner>(
      SwiGluRunner::Options{spec_.hidden, spec_.swiglu_limit, buffers.capacity}, kernel, pool_);
  RETURN_IF_ERROR(swiglu_->AllocateScratch());
  if (info_.max_expert_batch_rows > 0) {
    experts_ = std::make_unique<ExpertRunner>(spec_, info_.max_expert_batch_rows, pool_);
    RETURN_IF_ERROR(experts_->AllocateScratch());
  }
  for (const LayerWeights& layer : model.layers) {
    ASSIGN_OR_RETURN(PackedUnits packed, packer.Pack(FuseUnitsOf(layer, supported), pool_));
    layers_.push_back({std::move(packed), layer.router, layer.input_norm, layer.output_norm});
  }
  return absl::OkStatus();
}

absl::Status CpuExecutor::Finish(Batch& batch) {
  const PackedLayer& layer = layers_[batch.layer];
  const RowConstants constants{static_cast<int>(spec_.hidden), spec_.norm_epsilon,
                               layer.input_norm.data(),
                               spec_.has_output_norm ? layer.output_norm.data() : nullptr};
  RowTask* end = tasks_.data();
  for (const RowSpan& span : batch.spans) end = WriteRowTasks(span, spec_.hidden, end);
  const absl::Span<RowTask> rows = absl::MakeSpan(tasks_.data(), end);
  const std::vector<PackedSwiGlu>& units = layer.packed.units;
  if (units.size() == 1) {
    RunDense(units[0], rows, constants);
  } else {
    batch.rows_by_expert = experts_->Run(layer.router, units, rows, constants, *swiglu_);
  }
  ReportOverflows(tasks_.data(), batch);
  return absl::OkStatus();
}

void CpuExecutor::RunDense(const PackedSwiGlu& unit, absl::Span<RowTask> rows,
                           const RowConstants& constants) {
  swiglu_->Run({{&unit, std::ssize(rows)}}, [&](int64_t row, float* input) {
    PrepareRow(SingleThread(), rows[row], constants, input);
  });
  pool_.ForEach(std::ssize(rows), [&](int64_t row, int) {
    rows[row].overflowed_f16 =
        FinishRow(SingleThread(), rows[row], constants, {swiglu_->output(row)});
  });
}

}  // namespace
}  // namespace cpu

absl::StatusOr<Backend> CreateCpuBackend(const Model& model, const BackendOptions& options,
                                         const cpu::Kernel& kernel) {
  if (options.fp8_activations) {
    return absl::InvalidArgumentError(
        "FP8 activations need a Hopper GPU, and the device is the CPU");
  }
  auto executor = std::make_unique<cpu::CpuExecutor>(options.threads);
  RETURN_IF_ERROR(executor->Initialize(model, options, kernel));
  return Backend{std::make_unique<HostAllocator>(), std::move(executor)};
}

absl::StatusOr<Backend> CreateCpuBackend(const Model& model, const BackendOptions& options) {
  ASSIGN_OR_RETURN(const cpu::Kernel kernel, cpu::ChooseKernel());
  return CreateCpuBackend(model, options, kernel);
}

}  // namespace glm_offload
