#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace glm_offload {

// The bearer token in `path`, without the white space or byte-order mark that editors add.
absl::StatusOr<std::string> ReadTokenFile(const std::string& path);

// The token in `path`, or without a path the one in $GLM_OFFLOAD_TOKEN, or else none.
absl::StatusOr<std::string> FindToken(const std::string& path);

}  // namespace glm_offload
