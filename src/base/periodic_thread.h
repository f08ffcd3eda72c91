#pragma once

#include <functional>
#include <future>
#include <thread>

#include "absl/time/clock.h"

namespace glm_offload {

// Calls `tick` after each `period` for as long as it lives.
class PeriodicThread {
 public:
  PeriodicThread(absl::Duration period, std::function<void()> tick)
      : thread_([stopped = stop_.get_future(), period, tick = std::move(tick)] {
          while (stopped.wait_until(absl::ToChronoTime(absl::Now() + period)) ==
                 std::future_status::timeout)
            tick();
        }) {}
  ~PeriodicThread() { stop_.set_value(); }

 private:
  std::promise<void> stop_;
  std::jthread thread_;
};

}  // namespace glm_offload
