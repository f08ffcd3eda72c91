// glm-offload.json, which says what a pulled folder holds.
//
// A stored format: see docs/downloads.md and docs/front-end-checkpoint.md before changing it.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace glm_offload {

struct Manifest {
  std::string origin;           // A name for exactly these weights.
  std::string config_checksum;  // Empty if release 0.1.0 wrote it, and for a front end.
  std::vector<int> left_out;    // The layers whose MLPs a front end's checkpoint lacks, ascending.

  bool operator==(const Manifest&) const = default;
};

// kFailedPrecondition if it has a later format.
absl::StatusOr<Manifest> ReadManifest(const std::filesystem::path& folder);
std::string EncodeManifest(const Manifest& manifest);

// Covers only the visible ASCII characters, since Git and editors change line ends.
std::string ConfigChecksum(std::string text);

}  // namespace glm_offload
