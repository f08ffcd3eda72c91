// Chooses the replica for each attempt, in turn among the healthiest of a target's.
//
// With several replicas, the calls themselves start a health check of each about once a second, so
// an idle client does nothing.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "base/task_runner.h"
#include "client/cpp/transport/endpoint.h"
#include "wire/resolver.h"

namespace glm_offload {

// Only its LoadBalancer uses the fields.
struct Replica : Endpoint {
  enum class Health { kUnresponsive, kNotServing, kUnknown, kServing };  // The best is last.

  using Endpoint::Endpoint;

  std::atomic<Health> health = Health::kUnknown;
  std::atomic<bool> answered = false;            // Since the last health check began.
  absl::Time checked_at = absl::InfinitePast();  // The infinite future while a check runs.
};

// Thread-safe.
class LoadBalancer {
 public:
  LoadBalancer(std::string target, const ClientOptions& options,
               std::shared_ptr<TokenSource> tokens)
      : target_(std::move(target)), options_(options), credentials_{std::move(tokens)} {}
  ~LoadBalancer() { stopping_ = true; }

  // `retrying` asks for fresher addresses and health. A thread that goes on to a later `layer`
  // keeps its replica, which can then batch a whole pass with those of other front ends.
  absl::StatusOr<std::shared_ptr<Replica>> Pick(bool retrying, std::optional<int> layer,
                                                CallDeadline& deadline);
  void RecordAnswer(Replica& replica);
  void RecordFault(Replica& replica);

  // Whether an attempt should give up on `replica`, which does not respond, for one that may.
  bool ShouldLeave(const std::shared_ptr<Replica>& replica);

  int replica_count();

 private:
  void UpdateReplicas(absl::Duration max_age) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns the best health of any replica.
  Replica::Health CheckReplicas(absl::Duration max_age) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StartCheck(const std::shared_ptr<Replica>& replica, absl::Duration max_age)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string target_;
  const ClientOptions& options_;
  std::atomic<bool> stopping_ = false;
  Mutex mutex_;
  Credentials credentials_ ABSL_GUARDED_BY(mutex_);
  std::shared_future<absl::StatusOr<wire::Resolution>> lookup_
      ABSL_GUARDED_BY(mutex_);  // If one runs.
  absl::Time looked_up_at_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  absl::Status lookup_status_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<Replica>> replicas_ ABSL_GUARDED_BY(mutex_);
  size_t next_ ABSL_GUARDED_BY(mutex_) = absl::ToUnixMicros(absl::Now());  // Differs among clients.
  TaskRunner checker_{"health check", 64};
};

}  // namespace glm_offload
