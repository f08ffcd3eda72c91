#include "backend/cpu/expert_runner.h"

#include <algorithm>

#include "base/host_memory.h"
#include "base/status_macros.h"

namespace glm_offload::cpu {
namespace {

// About 100 MB of scratch memory for a GLM.
constexpr int64_t kMaxWaveRows = 2048;
// Every panel of weights passes over its job's whole input, which must stay in the cache. So an
// expert with more rows, usually just the shared one, is cut into jobs that each read its weights.
// At this size the arithmetic hides that.
constexpr int64_t kMaxJobRows = 256;
// Threads that add to neighbouring rows share no cache line.
constexpr int64_t kFloatsPerLine = 16;

int64_t WaveRows(const ModelSpec& spec, int64_t max_rows) {
  return std::min(kMaxWaveRows, max_rows * (spec.routing.experts_per_token + 1));
}

int64_t SumStride(const ModelSpec& spec) { return RoundUp(spec.hidden, kFloatsPerLine); }

}  // namespace

ExpertRunner::ExpertRunner(const ModelSpec& spec, int64_t max_rows, ThreadPool& pool)
    : scratch_bytes_(ScratchBytes(spec, max_rows)),
      wave_rows_(WaveRows(spec, max_rows)),
      stride_(SumStride(spec)),
      pool_(pool),
      router_(spec, max_rows, pool) {}

void ExpertRunner::Reserve(const ModelSpec& spec, int64_t max_rows, int64_t cols,
                           SwiGluRunner::Capacity& capacity) {
  capacity.Allow(WaveRows(spec, max_rows), std::min(kMaxJobRows, max_rows), cols);
}

int64_t ExpertRunner::ScratchBytes(const ModelSpec& spec, int64_t max_rows) {
  return max_rows * SumStride(spec) * int64_t{sizeof(float)};
}

absl::Status ExpertRunner::AllocateScratch() {
  ASSIGN_OR_RETURN(sums_, MapHostMemory(scratch_bytes_));
  return absl::OkStatus();
}

std::vector<int32_t> ExpertRunner::Run(const RouterWeights& router,
                                       const std::vector<PackedSwiGlu>& units,
                                       absl::Span<RowTask> rows, const RowConstants& constants,
                                       SwiGluRunner& swiglu) {
  const Routes& routes = router_.Route(router, rows, constants);
  for (int32_t first = 0, end = 0; first < routes.starts.back(); first = end) {
    end = PlanWave(routes, units, first);
    swiglu.Run(wave_, [&](int64_t at, float* input) {
      PrepareRow(SingleThread(), rows[routes.assignments[first + at].row], constants, input);
    });
    pool_.ForEach(std::ssize(rows), [&](int64_t row, int) {
      float* sum = reinterpret_cast<float*>(sums_.get()) + row * stride_;
      const absl::Span<const int32_t> positions = routes.PositionsOf(row);
      for (const int32_t position : positions) {
        if (position < first || position >= end) continue;
        AddWeightedRow(SingleThread(), {swiglu.output(position - first)},
                       routes.assignments[position].weight, position == positions.front(), sum,
                       constants.hidden);
        // Only now may the output overwrite the input.
        if (position == positions.back()) {
          rows[row].overflowed_f16 = FinishRow(SingleThread(), rows[row], constants, {sum});
        }
      }
    });
  }
  return routes.RowsByExpert();
}

int32_t ExpertRunner::PlanWave(const Routes& routes, const std::vector<PackedSwiGlu>& units,
                               int32_t first) {
  wave_.clear();
  int32_t end = first;
  for (int unit = 0; unit < routes.units(); ++unit) {
    while (end < routes.starts[unit + 1]) {
      const int64_t left = routes.starts[unit + 1] - end;
      const int64_t rows = CeilDiv(left, CeilDiv(left, kMaxJobRows));
      if (end - first + rows > wave_rows_) return end;
      wave_.push_back({&units[unit], rows});
      end += rows;
    }
  }
  return end;
}

}  // namespace glm_offload::cpu
