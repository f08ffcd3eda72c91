#pragma once

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"

namespace glm_offload {

// As --layers takes them, such as "0-2,5". `layers` must be ascending.
inline std::string FormatLayers(const std::vector<int>& layers) {
  std::string text;
  for (size_t first = 0, last = 0; first < layers.size(); first = ++last) {
    while (last + 1 < layers.size() && layers[last + 1] == layers[last] + 1) ++last;
    absl::StrAppend(&text, first == 0 ? "" : ",", layers[first]);
    if (last > first) absl::StrAppend(&text, "-", layers[last]);
  }
  return text;
}

}  // namespace glm_offload
