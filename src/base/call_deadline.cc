#include "base/call_deadline.h"

#include <algorithm>

#include "base/busy_poll.h"
#include "base/status_macros.h"

namespace glm_offload {

absl::Status CallDeadline::Check(absl::Time now) {
  if (now >= expiry_) {
    status_.Update(absl::DeadlineExceededError("the server did not answer within the timeout"));
  }
  if (status_.ok() && now >= next_cancel_check_) {
    next_cancel_check_ = now + kCancelCheckPeriod;
    if (cancelled_()) status_ = absl::CancelledError("the call was cancelled");
  }
  return status_;
}

absl::Status CallDeadline::Wait(absl::FunctionRef<bool(absl::Time)> wait) {
  while (true) {
    const absl::Time now = absl::Now();
    RETURN_IF_ERROR(Check(now));
    const bool polling = now < busy_poll_end_;
    if (wait(polling ? absl::UnixEpoch() : std::min(expiry_, next_cancel_check_))) {
      return absl::OkStatus();
    }
    if (polling && !YieldBetweenPolls(now)) busy_poll_end_ = absl::InfinitePast();
  }
}

}  // namespace glm_offload
