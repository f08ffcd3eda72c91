#include "server/server_state.h"

#include "base/status_macros.h"

namespace glm_offload {
namespace {

absl::Status ShuttingDown() { return absl::UnavailableError("the server is shutting down"); }

}  // namespace

void ServerState::Leave::operator()(Engine* /*engine*/) const {
  const std::lock_guard lock(state->mutex_);
  if (--state->calls_ == 0 && !state->refusal_.ok()) state->changed_.notify_all();
}

void ServerState::StartServing(std::unique_ptr<Engine> engine) {
  const std::lock_guard lock(mutex_);
  engine_ = std::move(engine);
  refusal_ = absl::OkStatus();
}

void ServerState::StartLeaving() {
  const std::lock_guard lock(mutex_);
  leaving_ = true;
  changed_.notify_all();
}

void ServerState::Fail(const absl::Status& device_error) {
  const std::lock_guard lock(mutex_);
  failure_.Update(absl::UnavailableError(device_error.message()));
  refusal_ = failure_;
  leaving_ = true;
  changed_.notify_all();
}

void ServerState::AwaitEnd() const {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return leaving_; });
}

void ServerState::AwaitFailure(absl::Duration timeout) const {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, absl::ToChronoTime(absl::Now() + timeout),
                      [&] { return !failure_.ok(); });
}

bool ServerState::Drain(absl::Duration timeout) {
  std::unique_lock lock(mutex_);
  refusal_.Update(ShuttingDown());
  return changed_.wait_until(lock, absl::ToChronoTime(absl::Now() + timeout),
                             [&] { return calls_ == 0; });
}

absl::Status ServerState::liveness() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

absl::Status ServerState::readiness() const {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(refusal_);
  return leaving_ ? ShuttingDown() : absl::OkStatus();
}

absl::StatusOr<ServerState::Pass> ServerState::Enter() {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(refusal_);
  ++calls_;
  return Pass(engine_.get(), Leave{this});
}

Engine* ServerState::engine() const {
  const std::lock_guard lock(mutex_);
  return engine_.get();
}

}  // namespace glm_offload
