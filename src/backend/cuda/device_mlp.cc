#include "backend/cuda/device_mlp.h"

#include "backend/cuda/cuda_allocator.h"
#include "backend/cuda/kernels.h"
#include "backend/memory/memory_fit.h"
#include "base/thread_pool.h"

namespace glm_offload::cuda {

absl::StatusOr<std::unique_ptr<DeviceMlp>> DeviceMlp::Create(const Model& model,
                                                             const BackendOptions& options,
                                                             int ordinal,
                                                             const cudaDeviceProp& card,
                                                             cudaStream_t stream) {
  const std::set<WeightFormat> supported = SupportedFormats(IsHopper(card));
  const std::set<WeightFormat> formats = FusedFormatsOf(model, supported);
  if (options.fp8_activations && !formats.contains(WeightFormat::kFp8)) {
    return absl::InvalidArgumentError("FP8 activations need an FP8 checkpoint and a Hopper GPU");
  }
  auto mlp = std::make_unique<DeviceMlp>();
  mlp->stream_ = stream;
  mlp->hidden_ = model.spec.hidden;
  mlp->epsilon_ = model.spec.norm_epsilon;
  mlp->weight_format_ = DescribeFormats(formats);
  const LayerWidths widths = WidthsOf(model.layers);
  const SwiGluRunner::Options runner_options{.hidden = model.spec.hidden,
                                             .max_width = widths.widest(),
                                             .max_rows = options.max_batch_rows,
                                             .swiglu_limit = model.spec.swiglu_limit,
                                             .fp8_activations = options.fp8_activations,
                                             .batch_invariant = options.batch_invariant};
  const bool library_scales = options.fp8_activations;
  MemoryNeeds needs{.buffer_bytes = BufferBytes(model.spec.hidden, widths, options.max_batch_rows,
                                                options.fp8_activations)};
  for (const LayerWeights& layer : model.layers) {
    const auto units = FuseUnitsOf(layer, supported);
    mlp->weight_bytes_ += DeviceBytes(units);
    needs.layers.push_back(
        {layer.index, DeviceBytes(units) + DeviceScaleBytes(units, library_scales)});
  }
  ASSIGN_OR_RETURN(const DeviceMemory memory, QueryDeviceMemory(ordinal));
  RETURN_IF_ERROR(CheckMemoryFit(needs, card.name, memory.total_bytes - memory.used_bytes));

  ThreadPool pool(options.threads);
  for (const LayerWeights& source : model.layers) {
    Layer& layer = mlp->layers_.emplace_back();
    const auto units = FuseUnitsOf(source, supported);
    ASSIGN_OR_RETURN(layer.mlp, UploadSwiGlu(units[0], library_scales, ordinal, pool));
    ASSIGN_OR_RETURN(layer.experts, UploadExperts(absl::MakeSpan(units).subspan(1), library_scales,
                                                  ordinal, pool));
    ASSIGN_OR_RETURN(layer.input_norm, UploadArray(source.input_norm));
    ASSIGN_OR_RETURN(layer.output_norm, UploadArray(source.output_norm));
  }
  ASSIGN_OR_RETURN(mlp->runner_, SwiGluRunner::Create(runner_options, card, stream));
  for (size_t position = 0; position < model.layers.size(); ++position) {
    const LayerWeights& source = model.layers[position];
    const Layer& layer = mlp->layers_[position];
    RETURN_IF_ERROR(mlp->runner_->Tune(source.mlp, layer.mlp, pool));
    for (size_t expert = 0; expert < source.experts.size(); ++expert) {
      RETURN_IF_ERROR(
          mlp->runner_->Tune(source.experts[expert], layer.experts.units[expert], pool));
    }
  }
  if (HasExpertLayers(model)) {
    ASSIGN_OR_RETURN(mlp->expert_runner_, ExpertRunner::Create(*mlp->runner_, stream));
  }
  return mlp;
}

BatchRows DeviceMlp::RowsOf(int layer, int bucket, const RowTask* tasks, RowTask* results) const {
  const Layer& weights = layers_[layer];
  return {tasks,
          results,
          buckets()[bucket],
          runner_->stride(),
          {hidden_, epsilon_, weights.input_norm.get(), weights.output_norm.get()}};
}

absl::Status DeviceMlp::EnqueueExperts(int layer, int bucket, const RowTask* tasks,
                                       RowTask* results, const DeviceRoutes& routes) const {
  return expert_runner_->Enqueue(layers_[layer].mlp, layers_[layer].experts.units,
                                 RowsOf(layer, bucket, tasks, results), routes);
}

absl::Status DeviceMlp::Enqueue(int layer, int bucket, const RowTask* tasks, RowTask* results,
                                const std::optional<PlainRows>& plain) const {
  const BatchRows rows = RowsOf(layer, bucket, tasks, results);
  if (!plain) RETURN_IF_CUDA_ERROR(LaunchPrepareRows(rows, runner_->input(), stream_));
  ASSIGN_OR_RETURN(const std::optional<PartialSums> sums,
                   runner_->Enqueue(layers_[layer].mlp, bucket, plain));
  if (sums) RETURN_IF_CUDA_ERROR(LaunchFinishRows(rows, *sums, stream_));
  return absl::OkStatus();
}

}  // namespace glm_offload::cuda
