// What serving some of a model's layers takes, on one host or on several.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "backend/footprint.h"
#include "checkpoint/outline.h"

namespace glm_offload::cli {

inline constexpr double kBytesPerGib = 1024.0 * kMiB;

// Of one server.
struct Needs {
  std::string layers;  // As --layers takes them.
  Footprint device;
  int64_t host_bytes = 0;  // The most, with the default flags. On a CPU it includes the device's.
  int64_t download_bytes = 0;
};

struct Plan {
  struct OnDevice {
    std::string weight_format;
    Needs needs;
  };

  const Needs& whole() const { return devices.at(device).needs; }

  ModelOutline outline;
  DeviceKind device = DeviceKind::kCpu;
  bool device_is_detected = false;
  std::map<DeviceKind, OnDevice> devices;  // For one server with all the planned layers.
  int64_t round_trips_per_token = 0;
  int64_t bytes_per_token = 0;  // Both ways, in bf16.
  std::optional<double> memory_gib;
  std::vector<Needs> shards;  // Empty without `memory_gib`.
};

// As `plan --device` takes it.
const char* NameOf(DeviceKind device);

// `device` and `memory_gib` are the flags' texts.
absl::StatusOr<Plan> MakePlan(const ModelSource& source, const std::string& device,
                              const std::optional<std::string>& memory_gib);

// Such as "1.27 GiB" or "96.0 KiB".
std::string BinarySize(int64_t bytes);

// With two decimals, and never less than `bytes`.
std::string GibRoundedUp(int64_t bytes);

}  // namespace glm_offload::cli
