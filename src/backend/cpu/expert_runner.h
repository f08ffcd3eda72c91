// Runs an expert layer: routes the rows, runs each SwiGLU on its own, and adds up the results.
//
// SwiGLUs run together in waves of as many rows as the scratch memory holds. Up to about 200 tokens
// are one wave, and a full wave takes so long that its barriers do not count.
#pragma once

#include <memory>
#include <vector>

#include "backend/cpu/swiglu_runner.h"
#include "backend/routing/router.h"

namespace glm_offload::cpu {

class ExpertRunner {
 public:
  // `pool` must outlive the runner.
  ExpertRunner(const ModelSpec& spec, int64_t max_rows, ThreadPool& pool);

  // Makes the room that Run needs of a SwiGluRunner, for a matrix with so many columns.
  static void Reserve(const ModelSpec& spec, int64_t max_rows, int64_t cols,
                      SwiGluRunner::Capacity& capacity);

  // What AllocateScratch takes.
  static int64_t ScratchBytes(const ModelSpec& spec, int64_t max_rows);
  // Must precede Run.
  absl::Status AllocateScratch();

  // Writes the rows' outputs and flags their overflows. Returns the rows by routed expert.
  std::vector<int32_t> Run(const RouterWeights& router, const std::vector<PackedSwiGlu>& units,
                           absl::Span<RowTask> rows, const RowConstants& constants,
                           SwiGluRunner& swiglu);

 private:
  // Fills wave_ with the jobs from assignment `first` on, and returns the end of their assignments.
  int32_t PlanWave(const Routes& routes, const std::vector<PackedSwiGlu>& units, int32_t first);

  const int64_t scratch_bytes_;
  const int64_t wave_rows_;
  const int64_t stride_;
  ThreadPool& pool_;
  Router router_;
  std::vector<SwiGluRunner::Job> wave_;
  std::shared_ptr<std::byte> sums_;  // fp32 [max_rows, stride_]
};

}  // namespace glm_offload::cpu
