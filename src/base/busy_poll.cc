#include "base/busy_poll.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include "absl/time/clock.h"
#include "base/cpu_limit.h"

namespace glm_offload {
namespace {

// The rest doubles while each try finds the cores still busy, which costs a time slice.
constexpr absl::Duration kShortestRest = absl::Milliseconds(5);
constexpr absl::Duration kLongestRest = absl::Seconds(1);
constexpr absl::Duration kStillBusyWithin = absl::Milliseconds(20);

// Threads that race for these only choose a somewhat different rest.
std::atomic<int64_t> busy_until_nanos = 0;
std::atomic<int64_t> last_rest_nanos = 0;

}  // namespace

bool BusyPollingPays(absl::Duration last_call, absl::Time now) {
  static const bool has_spare_core = AvailableCpus() >= 2;
  return has_spare_core && last_call < kLongestPolledCall &&
         absl::ToUnixNanos(now) >= busy_until_nanos;
}

bool YieldBetweenPolls(absl::Time now) {
  std::this_thread::yield();
  const absl::Time back = absl::Now();
  if (back - now < kLongestPolledCall) return true;
  const bool still_busy = now < absl::FromUnixNanos(busy_until_nanos) + kStillBusyWithin;
  const absl::Duration rest =
      still_busy ? std::min(2 * absl::Nanoseconds(last_rest_nanos.load()), kLongestRest)
                 : kShortestRest;
  last_rest_nanos = absl::ToInt64Nanoseconds(rest);
  busy_until_nanos = absl::ToUnixNanos(back + rest);
  return false;
}

}  // namespace glm_offload
