// One caller's requests, one after another: a gRPC call or stream, or a shared-memory connection.
// Every protocol reaches the engine through this, so all are admitted, cancelled and reported
// alike.
#pragma once

#include <functional>
#include <memory>

#include "engine/server_state.h"

namespace glm_offload {

// Create it with std::make_shared: a running request keeps it alive.
class Session : public std::enable_shared_from_this<Session> {
 public:
  Session(Caller caller, ServerState& state, Reporter& reporter)
      : caller_(std::move(caller)), state_(state), reporter_(reporter) {}

  // A shutdown waits for the pass, so keep it until the reply is sent.
  using Done = std::function<void(absl::StatusOr<TensorReply>, ServerState::Pass)>;

  // `done` is called once, perhaps before this returns. The next request may follow from then on.
  void Forward(TensorRequest request, Done done);

  // Reports a request that failed before it could be forwarded.
  void Refuse(const absl::Status& status, absl::string_view request_id);

  // Cancels the running request and all later ones, and returns the status that they get. Without a
  // `reason` the caller has given up, which at its deadline is DEADLINE_EXCEEDED. The first reason
  // stays. Any thread may call it.
  absl::Status Cancel(const absl::Status& reason = absl::OkStatus());

  const Caller& caller() const { return caller_; }

 private:
  // The time from which a caller that gives up has timed out.
  static absl::Time TimeoutsFrom(absl::Time now, absl::Time deadline);
  void Report(const absl::Status& status, const v1::ForwardDenseRequest& request);

  const Caller caller_;
  const absl::Time timeouts_from_ = TimeoutsFrom(absl::Now(), caller_.deadline);
  ServerState& state_;
  Reporter& reporter_;
  ServerState::Pass pass_;  // Of the running request.
  Mutex mutex_;
  RequestId handle_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time request_timeouts_from_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  absl::Status ended_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace glm_offload
