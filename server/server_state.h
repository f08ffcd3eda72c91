// Whether the server takes calls: not while loading, then yes, then never again.
#pragma once

#include <memory>

#include "absl/synchronization/mutex.h"
#include "server/engine.h"

namespace glm_offload {

// Thread-safe.
class ServerState {
 public:
  // The engine, for one accepted call. Draining waits until every pass is gone.
  struct Leave {
    ServerState* state;
    void operator()(Engine* engine) const;
  };
  using Pass = std::unique_ptr<Engine, Leave>;

  void StartServing(std::unique_ptr<Engine> engine);

  // Refuses new calls with `reason`, and waits for the accepted ones. False if time ran out.
  bool Drain(const absl::Status& reason, absl::Duration timeout);

  // OK, or UNAVAILABLE with the reason.
  absl::Status readiness() const;
  absl::StatusOr<Pass> Enter();

  // Null while loading.
  Engine* engine() const;

 private:
  mutable absl::Mutex mutex_;
  absl::Status readiness_ ABSL_GUARDED_BY(mutex_) =
      absl::UnavailableError("the model is still loading");
  std::unique_ptr<Engine> engine_ ABSL_GUARDED_BY(mutex_);
  int64_t calls_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace glm_offload
