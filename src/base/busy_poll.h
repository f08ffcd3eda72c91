// When a thread should wait for a socket without sleeping. Waking one takes 10 to 50 µs, which is
// most of a small round trip.
#pragma once

#include "absl/time/time.h"

namespace glm_offload {

// Beside a longer call, waking up costs too little to spend a core on.
inline constexpr absl::Duration kLongestPolledCall = absl::Milliseconds(1);
// A front end computes attention for about this long at most between two layers.
inline constexpr absl::Duration kLongestPolledPause = absl::Microseconds(2500);

bool BusyPollingPays(absl::Duration last_call, absl::Time now);

// Call it between two polls. It lets any other thread have the core. If one keeps it, this returns
// false and polling stops paying for a while: only a thread that sleeps gets a busy core back at
// once.
bool YieldBetweenPolls(absl::Time now);

}  // namespace glm_offload
