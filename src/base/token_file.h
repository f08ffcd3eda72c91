#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace glm_offload {

// The bearer token in `path`, without the white space or byte-order mark that editors add.
absl::StatusOr<std::string> ReadTokenFile(const std::string& path);

}  // namespace glm_offload
