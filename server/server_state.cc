#include "server/server_state.h"

namespace glm_offload {

void ServerState::Leave::operator()(Engine* /*engine*/) const {
  absl::MutexLock lock(&state->mutex_);
  --state->calls_;
}

void ServerState::StartServing(std::unique_ptr<Engine> engine) {
  absl::MutexLock lock(&mutex_);
  engine_ = std::move(engine);
  readiness_ = absl::OkStatus();
}

bool ServerState::Drain(const absl::Status& reason, absl::Duration timeout) {
  absl::MutexLock lock(&mutex_);
  readiness_ = absl::UnavailableError(reason.message());
  return mutex_.AwaitWithTimeout(absl::Condition(
                                     +[](int64_t* calls) { return *calls == 0; }, &calls_),
                                 timeout);
}

absl::Status ServerState::readiness() const {
  absl::MutexLock lock(&mutex_);
  return readiness_;
}

absl::StatusOr<ServerState::Pass> ServerState::Enter() {
  absl::MutexLock lock(&mutex_);
  if (!readiness_.ok()) return readiness_;
  ++calls_;
  return Pass(engine_.get(), Leave{this});
}

Engine* ServerState::engine() const {
  absl::MutexLock lock(&mutex_);
  return engine_.get();
}

}  // namespace glm_offload
