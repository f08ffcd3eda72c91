// The memory that a backend would take for some layers, by the arithmetic that it allocates by.
//
//   ASSIGN_OR_RETURN(const Footprints footprints, Footprints::Create(model, DeviceKind::kCpu, {}));
//   const int64_t needed = footprints.Of(0, 3).total_bytes();
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "backend/backend.h"
#include "backend/fused_swiglu.h"

namespace glm_offload {

// Of the GPUs, only Hopper keeps FP8 weights at 8 bits.
enum class DeviceKind { kCpu, kOtherGpu, kHopper };

struct Footprint {
  // What must be free on the device for the backend to start.
  int64_t total_bytes() const { return weight_bytes + buffer_bytes; }

  int64_t weight_bytes = 0;  // As in ExecutorInfo.
  int64_t buffer_bytes = 0;  // On a GPU, with the scales of FP8 weights.
  bool has_experts = false;
};

// It needs no device, and reads only shapes and formats.
class Footprints {
 public:
  static absl::StatusOr<Footprints> Create(const Model& model, DeviceKind device,
                                           const BackendOptions& options);

  // Of a backend with the layers at positions [first, end) of the model's.
  Footprint Of(int first, int end) const;
  // As in ExecutorInfo, for all of the layers.
  const std::string& weight_format() const { return weight_format_; }

 private:
  struct Layer {
    int64_t weight_bytes = 0;
    int64_t scale_bytes = 0;
    LayerWidths widths;
  };

  static absl::StatusOr<Footprints> OnCpu(const Model& model, const BackendOptions& options);
  static Footprints OnGpu(const Model& model, bool hopper, BackendOptions options);

  std::vector<Layer> layers_;
  std::function<int64_t(const LayerWidths&)> buffer_bytes_;
  std::string weight_format_;
};

}  // namespace glm_offload
