#pragma once

#include <functional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/clock.h"

namespace glm_offload {

// How long one thread waits for a call: until a deadline, or until it is cancelled.
class Patience {
 public:
  explicit Patience(absl::Time deadline, std::function<bool()> cancelled = nullptr)
      : deadline_(deadline), cancelled_(std::move(cancelled)) {}

  absl::Time deadline() const { return deadline_; }

  // OK, or from then on DEADLINE_EXCEEDED or CANCELLED.
  absl::Status Check(absl::Time now = absl::Now());

  // Repeats wait(until), which says whether the wait is over. For the first `spin` it passes a
  // time in the past.
  absl::Status Await(absl::FunctionRef<bool(absl::Time)> wait, absl::Duration spin = {});

 private:
  static constexpr absl::Duration kAskingPeriod = absl::Milliseconds(20);

  absl::Time deadline_;
  std::function<bool()> cancelled_;
  absl::Time next_asking_ = absl::Now() + kAskingPeriod;
  absl::Status status_;
};

}  // namespace glm_offload
