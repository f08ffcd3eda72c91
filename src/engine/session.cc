#include "engine/session.h"

#include <algorithm>

namespace glm_offload {

absl::Time Session::TimeoutsFrom(absl::Time now, absl::Time deadline) {
  if (deadline == absl::InfiniteFuture()) return deadline;
  // The timeout was rounded up by as much as 1% on its way, and networks jitter.
  const absl::Duration timeout = deadline - now;
  return deadline - std::min(timeout / 2, timeout / 100 + absl::Milliseconds(50));
}

void Session::Forward(TensorRequest request, Done done) {
  absl::StatusOr<ServerState::Pass> pass =
      caller_.credential.revoked.stop_requested() ? RevokedError() : state_.Enter();
  if (!pass.ok()) {
    Report(pass.status(), request.message);
    return done(pass.status(), nullptr);
  }
  Engine& engine = **pass;
  pass_ = *std::move(pass);
  const RequestId handle = engine.NewHandle();
  MutexLock lock(mutex_);
  handle_ = handle;
  request.deadline = caller_.deadline;
  if (const double seconds = request.message.timeout_seconds(); seconds > 0) {
    const absl::Time now = absl::Now();
    request.deadline = std::min(caller_.deadline, now + absl::Seconds(seconds));
    request_timeouts_from_ = TimeoutsFrom(now, request.deadline);
  } else {
    request_timeouts_from_ = absl::InfiniteFuture();
  }
  lock.Unlock();
  const std::shared_ptr<Session> self = shared_from_this();
  engine.Forward(handle, std::move(request), caller_,
                 [self, done = std::move(done)](absl::StatusOr<TensorReply> reply) {
                   done(std::move(reply), std::move(self->pass_));
                 });
  // Cancel may have run before the request reached the queue.
  lock.Lock();
  const absl::Status ended = ended_;
  lock.Unlock();
  if (!ended.ok()) engine.Cancel(handle, ended);
}

void Session::Refuse(const absl::Status& status, absl::string_view request_id) {
  reporter_.RecordRequest(caller_, status, {.id = request_id});
}

void Session::Report(const absl::Status& status, const v1::ForwardDenseRequest& request) {
  reporter_.RecordRequest(caller_, status,
                          {.id = request.request_id(), .traceparent = request.traceparent()});
}

absl::Status Session::Cancel(const absl::Status& reason) {
  MutexLock lock(mutex_);
  ended_.Update(reason);
  // The wire does not say why a caller gave up, but the time does.
  if (absl::Now() >= std::min(timeouts_from_, request_timeouts_from_)) {
    ended_.Update(absl::DeadlineExceededError("the caller's timeout passed"));
  }
  ended_.Update(absl::CancelledError("the caller cancelled the request"));
  absl::Status ended = ended_;
  const RequestId handle = handle_;
  lock.Unlock();
  if (Engine* engine = state_.engine()) engine->Cancel(handle, ended);
  return ended;
}

}  // namespace glm_offload
