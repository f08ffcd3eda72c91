#include "checkpoint/config/layer_list.h"

#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "checkpoint/io/text.h"

namespace glm_offload {

absl::StatusOr<std::vector<int>> SelectLayers(absl::string_view text, const ModelSpec& spec) {
  if (text.empty()) {
    if (!spec.dense_layers.empty()) return spec.dense_layers;
    return absl::InvalidArgumentError(
        "the model has no dense layer to serve by default; pass --layers with a list, or all");
  }
  std::set<int> servable(spec.dense_layers.begin(), spec.dense_layers.end());
  servable.insert(spec.expert_layers.begin(), spec.expert_layers.end());
  if (text == "all") return std::vector<int>(servable.begin(), servable.end());
  std::set<int> selected;
  for (const absl::string_view item : absl::StrSplit(text, ',')) {
    const std::vector<absl::string_view> ends = absl::StrSplit(item, '-');
    int first = 0;
    int last = 0;
    if (ends.size() > 2 || !absl::SimpleAtoi(ends.front(), &first) ||
        !absl::SimpleAtoi(ends.back(), &last) || first > last) {
      return absl::InvalidArgumentError(absl::StrFormat(
          R"(--layers is "%s"; expected numbers and ascending ranges, such as 0,2 or 0-19, or all)",
          Printable(text)));
    }
    for (int layer = first; layer <= last; ++layer) {
      if (!servable.contains(layer)) {
        return absl::InvalidArgumentError(
            absl::StrFormat("--layers names layer %d, which the model does not have; it has %s",
                            layer, FormatLayers({servable.begin(), servable.end()})));
      }
      selected.insert(layer);
    }
  }
  return std::vector<int>(selected.begin(), selected.end());
}

}  // namespace glm_offload
