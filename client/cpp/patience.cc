#include "client/cpp/patience.h"

#include <algorithm>

#include "base/status_macros.h"

namespace glm_offload {

absl::Status Patience::Check(absl::Time now) {
  if (now >= deadline_) {
    status_.Update(absl::DeadlineExceededError("the server did not answer within the timeout"));
  }
  if (status_.ok() && cancelled_ && now >= next_asking_) {
    next_asking_ = now + kAskingPeriod;
    if (cancelled_()) status_ = absl::CancelledError("the call was cancelled");
  }
  return status_;
}

absl::Status Patience::Await(absl::FunctionRef<bool(absl::Time)> wait, absl::Duration spin) {
  const absl::Time start = absl::Now();
  for (absl::Time now = start;; now = absl::Now()) {
    RETURN_IF_ERROR(Check(now));
    const absl::Time limit = cancelled_ ? std::min(deadline_, next_asking_) : deadline_;
    if (wait(now < start + spin ? absl::UnixEpoch() : limit)) return absl::OkStatus();
  }
}

}  // namespace glm_offload
