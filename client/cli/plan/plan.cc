#include "client/cli/plan/plan.h"

#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "backend/create_backend.h"
#include "base/cpu_limit.h"
#include "base/layer_ranges.h"
#include "base/status_macros.h"
#include "checkpoint/io/text.h"
#include "client/cli/plan/cut.h"

namespace glm_offload::cli {
namespace {

constexpr DeviceKind kDevices[] = {DeviceKind::kCpu, DeviceKind::kOtherGpu, DeviceKind::kHopper};
// Its bytes fit in 63 bits.
constexpr double kMostGib = 1e9;

absl::StatusOr<DeviceKind> ParseDevice(const std::string& text) {
  if (text == "auto") return FindDeviceKind();
  for (const DeviceKind device : kDevices) {
    if (text == NameOf(device)) return device;
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      R"(expected --device to be auto, cpu, cuda or hopper, got "%s")", Printable(text)));
}

absl::StatusOr<double> ParseGib(const std::string& text) {
  if (double gib = 0; absl::SimpleAtod(text, &gib) && gib > 0 && gib <= kMostGib) return gib;
  return absl::InvalidArgumentError(absl::StrFormat(
      R"(expected --memory_gib to be a number over 0 and up to %g, such as 78 or 0.5, got "%s")",
      kMostGib, Printable(text)));
}

// The bound in docs/overload.md, with the server's default flags.
int64_t HostBytes(DeviceKind device, const Footprint& footprint) {
  constexpr int64_t kQueue = 1024 * kMiB;
  constexpr int64_t kTransport = 1024 * kMiB;
  constexpr int64_t kShared = 256 * kMiB;
  const int64_t base = device == DeviceKind::kCpu
                           ? footprint.weight_bytes + (footprint.has_experts ? 512 : 256) * kMiB
                           : 2048 * kMiB;
  return kQueue + 2 * kTransport + kShared + base;
}

// Of the layers at positions [first, end).
Needs NeedsOf(const ModelOutline& outline, DeviceKind device, const Footprints& footprints,
              int first, int end) {
  Needs needs{.device = footprints.Of(first, end)};
  needs.host_bytes = HostBytes(device, needs.device);
  std::vector<int> layers;
  for (int position = first; position < end; ++position) {
    layers.push_back(outline.model.layers[position].index);
    needs.download_bytes += outline.stored_bytes[position];
  }
  needs.layers = FormatLayers(layers);
  return needs;
}

absl::Status CheckEachLayerFits(const Plan& plan, const Footprints& footprints, int64_t limit) {
  const std::vector<LayerWeights>& layers = plan.outline.model.layers;
  const auto bytes = [&](int position) {
    return footprints.Of(position, position + 1).total_bytes();
  };
  int largest = 0;
  for (int position = 1; position < std::ssize(layers); ++position) {
    if (bytes(position) > bytes(largest)) largest = position;
  }
  if (bytes(largest) <= limit) return absl::OkStatus();
  const Footprint footprint = footprints.Of(largest, largest + 1);
  return absl::ResourceExhaustedError(absl::StrFormat(
      "layer %d does not fit in --memory_gib=%g: on %s its weights need %s and the buffers %s, and "
      "a layer is never split. --memory_gib=%s would do",
      layers[largest].index, *plan.memory_gib, NameOf(plan.device),
      BinarySize(footprint.weight_bytes), BinarySize(footprint.buffer_bytes),
      GibRoundedUp(footprint.total_bytes())));
}

absl::StatusOr<std::vector<Needs>> CutIntoShards(const Plan& plan, const Footprints& footprints) {
  const auto limit = static_cast<int64_t>(*plan.memory_gib * kBytesPerGib);
  RETURN_IF_ERROR(CheckEachLayerFits(plan, footprints, limit));
  const auto size = [&](int first, int end) { return footprints.Of(first, end).total_bytes(); };
  std::vector<Needs> shards;
  int first = 0;
  for (const int end : CutEvenly(std::ssize(plan.outline.model.layers), limit, size)) {
    shards.push_back(NeedsOf(plan.outline, plan.device, footprints, first, end));
    first = end;
  }
  return shards;
}

}  // namespace

const char* NameOf(DeviceKind device) {
  if (device == DeviceKind::kCpu) return "cpu";
  return device == DeviceKind::kHopper ? "hopper" : "cuda";
}

absl::StatusOr<Plan> MakePlan(const ModelSource& source, const std::string& device,
                              const std::optional<std::string>& memory_gib) {
  Plan plan;
  plan.device_is_detected = device == "auto";
  if (memory_gib) {
    ASSIGN_OR_RETURN(plan.memory_gib, ParseGib(*memory_gib));
  }
  ASSIGN_OR_RETURN(plan.device, ParseDevice(device));
  ASSIGN_OR_RETURN(plan.outline, OutlineModel(source));
  const Model& model = plan.outline.model;
  const int layers = std::ssize(model.layers);
  plan.round_trips_per_token = layers;
  plan.bytes_per_token = 2 * model.spec.hidden * SizeOf(DType::kBf16) * layers;
  for (const DeviceKind kind : kDevices) {
    ASSIGN_OR_RETURN(const Footprints footprints,
                     Footprints::Create(model, kind, {.threads = AvailableCpus()}));
    plan.devices[kind] = {footprints.weight_format(),
                          NeedsOf(plan.outline, kind, footprints, 0, layers)};
    if (kind == plan.device && plan.memory_gib) {
      ASSIGN_OR_RETURN(plan.shards, CutIntoShards(plan, footprints));
    }
  }
  return plan;
}

std::string BinarySize(int64_t bytes) {
  const auto value = static_cast<double>(bytes);
  if (bytes < kMiB) return absl::StrFormat("%.1f KiB", value / 1024);
  if (value < kBytesPerGib) return absl::StrFormat("%.1f MiB", value / kMiB);
  return absl::StrFormat("%.2f GiB", value / kBytesPerGib);
}

std::string GibRoundedUp(int64_t bytes) {
  return absl::StrFormat("%.2f", std::ceil(static_cast<double>(bytes) / kBytesPerGib * 100) / 100);
}

}  // namespace glm_offload::cli
