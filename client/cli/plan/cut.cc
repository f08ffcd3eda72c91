#include "client/cli/plan/cut.h"

#include <algorithm>
#include <compare>

namespace glm_offload::cli {
namespace {

// Of the items before some end. The lesser of two is the better.
struct Cut {
  int runs = 0;
  double squared_sizes = 0;
  int last_start = 0;

  auto operator<=>(const Cut&) const = default;
};

}  // namespace

std::vector<int> CutEvenly(int items, int64_t limit, absl::FunctionRef<int64_t(int, int)> size) {
  std::vector<Cut> best(items + 1);
  for (int end = 1; end <= items; ++end) {
    best[end].runs = end + 1;
    for (int first = end - 1; first >= 0; --first) {
      const int64_t run = size(first, end);
      if (run > limit) break;
      const double squared = static_cast<double>(run) * static_cast<double>(run);
      best[end] =
          std::min(best[end], {best[first].runs + 1, best[first].squared_sizes + squared, first});
    }
  }
  std::vector<int> ends;
  for (int end = items; end > 0; end = best[end].last_start) ends.insert(ends.begin(), end);
  return ends;
}

}  // namespace glm_offload::cli
