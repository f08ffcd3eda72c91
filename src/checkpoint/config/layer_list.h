// Lists of layer numbers, written like "0,2" or "0-19".
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/layer_ranges.h"
#include "model/model.h"

namespace glm_offload {

// The layers that `text` names, ascending and without repeats. Empty text names the dense layers,
// and "all" the expert layers too.
absl::StatusOr<std::vector<int>> SelectLayers(absl::string_view text, const ModelSpec& spec);

}  // namespace glm_offload
