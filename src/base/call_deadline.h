#pragma once

#include <functional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/clock.h"

namespace glm_offload {

// Ends every wait of one call, on one thread, when its time is up or it is cancelled.
class CallDeadline {
 public:
  explicit CallDeadline(absl::Time expiry, std::function<bool()> cancelled = nullptr)
      : expiry_(expiry), cancelled_(std::move(cancelled)) {}

  absl::Time expiry() const { return expiry_; }

  // OK, or from then on DEADLINE_EXCEEDED or CANCELLED.
  absl::Status Check(absl::Time now = absl::Now());

  // Repeats wait(until), which blocks until then at the latest, until it returns true.
  absl::Status Wait(absl::FunctionRef<bool(absl::Time until)> wait);

  // Until then, Wait polls without blocking.
  void BusyPollUntil(absl::Time end) { busy_poll_end_ = end; }

 private:
  static constexpr absl::Duration kCancelCheckPeriod = absl::Milliseconds(20);

  absl::Time expiry_;
  std::function<bool()> cancelled_;
  absl::Time next_cancel_check_ =
      cancelled_ ? absl::Now() + kCancelCheckPeriod : absl::InfiniteFuture();
  absl::Time busy_poll_end_ = absl::InfinitePast();
  absl::Status status_;
};

}  // namespace glm_offload
