// Which tiles of the Hopper kernel are worth timing.
#include <algorithm>

#include "absl/strings/str_format.h"
#include "backend/cuda/gemm.h"
#include "backend/cuda/kernels.h"

namespace glm_offload::cuda {
namespace {

// Rates measured on an H100, in bytes a cycle. They only order the tiles; the tuner times the best.
constexpr double kIntoOneMultiprocessor = 43;
constexpr double kOutOfL2 = 2600;
constexpr double kOutOfMemory = 1600;

struct RatedTile {
  HopperTile tile;
  double cycles;
};

RatedTile Rate(HopperTile tile, const Product& product, int multiprocessors) {
  const bool fp8 = product.weights.fp8();
  const int64_t token_tiles = CeilDiv(product.tokens, tile.tokens);
  const int64_t items =
      CeilDiv(product.weights.rows, tile.rows * tile.cluster) * token_tiles * tile.parts;
  const int64_t waves = CeilDiv(items, multiprocessors / tile.cluster);
  // As few blocks as that many waves need: the rest would only idle in the last one.
  tile.blocks = CeilDiv(items, waves) * tile.cluster;
  tile.stages = std::min(kHopperMaxStages, (kHopperSharedBytes - HopperSlackBytes(tile)) /
                                               HopperStageBytes(tile, fp8));

  // Cycles for each 16 columns.
  const double warpgroups = CeilDiv(tile.rows, kRowsPerWarpgroup);
  const double weight_bytes = tile.rows * (fp8 ? 16 : 32);
  const double input_bytes = tile.tokens * 32;
  const double limits[] = {
      warpgroups * tile.tokens / 2 + (fp8 ? 40 + 20 * warpgroups : 0),
      (weight_bytes + input_bytes) / kIntoOneMultiprocessor,
      tile.blocks * (weight_bytes + input_bytes / tile.cluster) / kOutOfL2,
      tile.blocks * weight_bytes / token_tiles / kOutOfMemory,
  };
  double cycles = *std::max_element(std::begin(limits), std::end(limits)) + tile.cluster / 2.0;
  for (const double limit : limits) cycles += limit / 8;
  return {tile, cycles * waves};
}

}  // namespace

std::vector<Gemm> HopperCandidates(const Product& product, int parts, int multiprocessors,
                                   int count) {
  std::vector<RatedTile> rated;
  for (const int tokens : kHopperTileTokens) {
    for (int rows = 16; rows <= HopperMaxWarpgroups(tokens) * kRowsPerWarpgroup; rows += 16) {
      // Each block of a cluster loads whole groups of eight tokens.
      for (int cluster = 1; cluster <= 4 && tokens % (8 * cluster) == 0; cluster *= 2) {
        const RatedTile entry = Rate({rows, tokens, cluster, parts}, product, multiprocessors);
        // A cluster stays within one group of 16 or 18 multiprocessors, so fours leave some unused.
        // They pay only where a few rows meet many tokens.
        if (cluster == 4 &&
            (rows > kRowsPerWarpgroup || entry.tile.blocks > multiprocessors * 11 / 12))
          continue;
        rated.push_back(entry);
      }
    }
    if (tokens >= std::min(product.tokens, HopperMaxTileTokens(product.weights.fp8()))) break;
  }
  std::stable_sort(rated.begin(), rated.end(),
                   [](const RatedTile& a, const RatedTile& b) { return a.cycles < b.cycles; });

  std::vector<Gemm> candidates(std::min<size_t>(count, rated.size()));
  std::transform(rated.begin(), rated.begin() + candidates.size(), candidates.begin(),
                 [](const RatedTile& entry) {
                   const HopperTile tile = entry.tile;
                   return Gemm{
                       absl::StrFormat("own %dx%d/%d", tile.rows, tile.tokens, tile.cluster),
                       [tile](const Product& next, cudaStream_t stream) {
                         return ToStatus(LaunchHopperGemm(next, tile, stream), "LaunchHopperGemm");
                       },
                       tile.parts};
                 });
  return candidates;
}

}  // namespace glm_offload::cuda
