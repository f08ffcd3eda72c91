#include "backend/footprint.h"

#include "backend/cpu/sizes.h"
#include "backend/cuda/sizes/buffer_sizes.h"
#include "backend/cuda/sizes/weight_sizes.h"
#include "base/status_macros.h"

namespace glm_offload {

absl::StatusOr<Footprints> Footprints::Create(const Model& model, DeviceKind device,
                                              const BackendOptions& options) {
  if (device == DeviceKind::kCpu) return OnCpu(model, options);
  return OnGpu(model, device == DeviceKind::kHopper, options);
}

absl::StatusOr<Footprints> Footprints::OnCpu(const Model& model, const BackendOptions& options) {
  ASSIGN_OR_RETURN(const cpu::Kernel kernel, cpu::ChooseKernel());
  const cpu::Packer packer(kernel, options.int8_activations);
  Footprints footprints;
  for (const LayerWeights& layer : model.layers) {
    footprints.layers_.push_back({.weight_bytes = cpu::WeightBytes(model.spec, layer, packer),
                                  .widths = WidthsOf({&layer, 1})});
  }
  footprints.buffer_bytes_ = [spec = model.spec, options](const LayerWidths& widths) {
    return cpu::SizeBuffers(spec, widths, options.max_batch_rows, options.threads).bytes;
  };
  footprints.weight_format_ = DescribeFormats(FusedFormatsOf(model, cpu::SupportedFormats()));
  return footprints;
}

Footprints Footprints::OnGpu(const Model& model, bool hopper, BackendOptions options) {
  if (options.max_batch_rows == 0) options.max_batch_rows = cuda::kDefaultBatchRows;
  const std::set<WeightFormat> supported = cuda::SupportedFormats(hopper);
  Footprints footprints;
  for (const LayerWeights& layer : model.layers) {
    const auto units = FuseUnitsOf(layer, supported);
    footprints.layers_.push_back({cuda::DeviceBytes(units),
                                  cuda::DeviceScaleBytes(units, options.fp8_activations),
                                  WidthsOf({&layer, 1})});
  }
  footprints.buffer_bytes_ = [hidden = model.spec.hidden, options](const LayerWidths& widths) {
    return cuda::BufferBytes(hidden, widths, options.max_batch_rows, options.fp8_activations);
  };
  footprints.weight_format_ = DescribeFormats(FusedFormatsOf(model, supported));
  return footprints;
}

Footprint Footprints::Of(int first, int end) const {
  Footprint footprint;
  LayerWidths widths;
  for (const Layer& layer : absl::MakeConstSpan(layers_).subspan(first, end - first)) {
    footprint.weight_bytes += layer.weight_bytes;
    footprint.buffer_bytes += layer.scale_bytes;
    widths.Include(layer.widths);
  }
  footprint.buffer_bytes += buffer_bytes_(widths);
  footprint.has_experts = widths.has_experts();
  return footprint;
}

}  // namespace glm_offload
