// The servers behind one target: their weights, and the retry loop that every call goes through.
#pragma once

#include <optional>

#include "client/cpp/load_balancer.h"
#include "client/cpp/transport/transport_pool.h"

namespace glm_offload {

// The replica has gone, or will not serve this caller. Another may.
bool IsReplicaFault(const absl::Status& status);
// That, or the replica has no room just now.
bool IsTransient(const absl::Status& status);

// Thread-safe.
class Target {
 public:
  Target(const Route& route, const ClientOptions& options, std::shared_ptr<TokenSource> tokens,
         TransportPool& transports)
      : tokens_(std::move(tokens)),
        balancer_(route.target, options, tokens_),
        transports_(transports),
        fingerprint_(route.weights_fingerprint) {}

  using Attempt = absl::FunctionRef<absl::Status(const std::shared_ptr<Replica>&, CallDeadline&)>;

  // Repeats `attempt`, with backoff, while it fails with a `retryable` status. It waits for room
  // until the deadline, likewise through an outage of the network, and for a working replica for
  // about a second. With `only`, there is no other replica. `layer` is that of a tensor, and guides
  // the choice of one.
  absl::Status Retry(CallDeadline& deadline, bool (*retryable)(const absl::Status&),
                     Attempt attempt, const std::shared_ptr<Replica>& only = nullptr,
                     std::optional<int> layer = std::nullopt);

  // Fails unless the replica has the pinned weights. The first answer pins them, unless the route
  // has.
  absl::Status AskModelInfo(Replica& replica, v1::ModelInfo& info, CallDeadline& deadline);
  absl::StatusOr<v1::ModelInfo> GetModelInfo(CallDeadline& deadline);
  // That first answer.
  absl::StatusOr<const v1::ModelInfo*> PinnedModelInfo(CallDeadline& deadline);
  // Of the pinned weights, if there are any yet.
  std::string fingerprint();
  absl::StatusOr<v1::WeightSample> GetWeightSample(int layer, CallDeadline& deadline);

  // Whether the replica that gave that answer may share memory.
  bool is_local() const { return is_local_; }

  absl::StatusOr<CallStats> Send(Chunk& chunk, CallDeadline& deadline);

 private:
  // Makes the attempt, and again with the file's other tokens while the replica refuses them.
  absl::Status TryEachToken(Attempt attempt, const std::shared_ptr<Replica>& replica,
                            CallDeadline& deadline);

  const std::shared_ptr<TokenSource> tokens_;
  LoadBalancer balancer_;
  TransportPool& transports_;
  std::atomic<bool> has_answered_ = false;
  std::atomic<bool> is_local_ = false;
  Mutex mutex_;
  std::string fingerprint_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::ModelInfo> pinned_ ABSL_GUARDED_BY(mutex_);  // Never changes once set.
};

}  // namespace glm_offload
