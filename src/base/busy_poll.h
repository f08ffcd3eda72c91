// When a thread should wait for a socket without sleeping. Waking one takes 10 to 50 µs, which is
// most of a small round trip.
#pragma once

#include "absl/time/time.h"
#include "base/cpu_limit.h"

namespace glm_offload {

// Beside a longer call, waking up costs too little to spend a core on.
inline constexpr absl::Duration kLongestPolledCall = absl::Milliseconds(1);
// A front end computes attention for about this long at most between two layers.
inline constexpr absl::Duration kLongestPolledPause = absl::Microseconds(2500);

inline bool BusyPollingPays(absl::Duration last_call) {
  static const bool has_spare_core = AvailableCpus() >= 2;
  return has_spare_core && last_call < kLongestPolledCall;
}

}  // namespace glm_offload
