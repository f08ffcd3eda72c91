#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace glm_offload {

// A small UTF-8 file, without its byte-order mark. Errors call it "the `kind`".
absl::StatusOr<std::string> ReadTextFile(const std::string& path, const char* kind,
                                         size_t max_bytes);

}  // namespace glm_offload
