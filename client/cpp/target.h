// The replicas behind one gRPC target: their weights, and the fastest way to reach them.
#pragma once

#include <optional>

#include "client/cpp/lane.h"
#include "client/cpp/replica_watch.h"

namespace glm_offload {

// Thread-safe.
class Target {
 public:
  Target(const Route& route, const ClientOptions& options,
         std::shared_ptr<grpc::ChannelCredentials> credentials);

  // The first answer pins the weights, unless the route has.
  absl::StatusOr<v1::ModelInfo> GetModelInfo(Patience& patience);
  // That first answer.
  absl::StatusOr<const v1::ModelInfo*> Pinned(Patience& patience);

  absl::StatusOr<CallStats> Send(Chunk chunk);

  Channels& channels() { return channels_; }

 private:
  using Lanes = std::vector<std::unique_ptr<Lane>>;
  // One of the channels.
  struct Slot {
    int calls = 0;
    Lanes idle;
  };

  absl::StatusOr<v1::ForwardDenseResponse> CarryOnLane(int slot, const Chunk& chunk,
                                                       std::unique_ptr<Lane>& lane);
  std::unique_ptr<Lane> TrySharedMemory(int slot, Patience& patience);
  Lanes TakeIdleLanes();  // With mutex_ held.

  Channels channels_;
  const absl::Duration spin_;
  std::mutex mutex_;  // Guards all below.
  std::string fingerprint_;
  std::optional<v1::ModelInfo> pinned_;  // Never changes once set.
  ReplicaWatch replicas_;
  absl::Time next_try_to_share_;
  int calls_ = 0;
  std::vector<Slot> slots_;
};

absl::StatusOr<CallStats> StatsOf(const absl::StatusOr<v1::ForwardDenseResponse>& response,
                                  bool shared_memory);

}  // namespace glm_offload
