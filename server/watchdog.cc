#include "server/watchdog.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "base/host_memory.h"

namespace glm_offload {
namespace {

// Checks are counted instead of reading a clock, so a process that was paused is not taken as hung.
constexpr int kChecksPerTimeout = 5;
constexpr absl::Duration kIdleTime = absl::Seconds(5);

absl::Duration DefaultTimeout(bool on_gpu) {
  return on_gpu ? absl::Seconds(30) : absl::Minutes(10);
}

}  // namespace

Watchdog::Watchdog(Engine& engine, absl::Duration batch_timeout)
    : engine_(engine),
      on_gpu_(engine.info().device() != "cpu"),
      timeout_(batch_timeout == absl::ZeroDuration() ? DefaultTimeout(on_gpu_) : batch_timeout),
      checker_(timeout_ / kChecksPerTimeout, [this] { CheckProgress(); }),
      tender_(std::min(kIdleTime, timeout_), [this] { TendIfIdle(); }) {}

void Watchdog::CheckProgress() {
  const BatchQueue::Progress progress = engine_.queue().progress();
  const bool advanced = std::exchange(checked_batches_, progress.finished) != progress.finished;
  checks_without_progress_ = progress.busy && !advanced ? checks_without_progress_ + 1 : 0;
  if (checks_without_progress_ > kChecksPerTimeout) {
    engine_.queue().Abandon(absl::DeadlineExceededError(absl::StrCat(
        "a batch has not finished in ", absl::FormatDuration(timeout_), "; see --batch_timeout")));
  }
}

void Watchdog::TendIfIdle() {
  const BatchQueue::Progress progress = engine_.queue().progress();
  if (std::exchange(tended_batches_, progress.finished) != progress.finished || progress.busy) {
    return;
  }
  ReturnSurplusMemory();
  if (on_gpu_) {
    ++tended_batches_;
    engine_.ProbeDevice();
  }
}

}  // namespace glm_offload
