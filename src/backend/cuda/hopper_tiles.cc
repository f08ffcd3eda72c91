// Which tiles of the Hopper kernel are worth timing.
#include <algorithm>

#include "absl/strings/str_format.h"
#include "backend/cuda/gemm.h"
#include "backend/cuda/kernels.h"

namespace glm_offload::cuda {
namespace {

constexpr size_t kTilesToTime = 40;

struct RatedTile {
  HopperTile tile;
  int64_t cycles;
};

// A rough count of the busiest multiprocessor's cycles for each 16 columns.
RatedTile Rate(HopperTile tile, const Product& product, int multiprocessors) {
  const int tile_rows = tile.warpgroups * kRowsPerWarpgroup;
  const int64_t items = CeilDiv(product.weights.rows, tile_rows * tile.cluster) *
                        CeilDiv(product.tokens, tile.tokens);
  const int64_t waves = CeilDiv(items, multiprocessors / tile.cluster);
  // As few blocks as that many waves need: the rest would only idle in the last one.
  tile.blocks = CeilDiv(items, waves) * tile.cluster;
  tile.stages = std::min(
      kHopperMaxStages,
      kHopperSharedBytes / HopperStageBytes(tile.warpgroups, tile.tokens, product.weights.fp8()));
  const int multiplying = tile.warpgroups * tile.tokens / 2;
  const int loading = tile_rows + tile.tokens / 2;
  return {tile, waves * (std::max(multiplying, loading) + loading / 4)};
}

}  // namespace

std::vector<Gemm> HopperCandidates(const Product& product, int multiprocessors) {
  std::vector<RatedTile> rated;
  for (const int tokens : kHopperTileTokens) {
    for (int warpgroups = 1; warpgroups <= HopperMaxWarpgroups(tokens); ++warpgroups) {
      // Each block of a cluster loads whole groups of eight tokens.
      for (int cluster = 1; cluster <= std::min(2, tokens / 8); ++cluster) {
        rated.push_back(Rate({warpgroups, tokens, cluster}, product, multiprocessors));
      }
    }
    if (tokens >= product.tokens) break;
  }
  std::stable_sort(rated.begin(), rated.end(),
                   [](const RatedTile& a, const RatedTile& b) { return a.cycles < b.cycles; });
  rated.resize(std::min(rated.size(), kTilesToTime));

  std::vector<Gemm> candidates;
  candidates.reserve(rated.size());
  for (const RatedTile& entry : rated) {
    const HopperTile tile = entry.tile;
    candidates.push_back({absl::StrFormat("own %dx%d/%d", tile.warpgroups * kRowsPerWarpgroup,
                                          tile.tokens, tile.cluster),
                          [tile](const Product& next, cudaStream_t stream) {
                            return ToStatus(LaunchHopperGemm(next, tile, stream),
                                            "LaunchHopperGemm");
                          }});
  }
  return candidates;
}

}  // namespace glm_offload::cuda
