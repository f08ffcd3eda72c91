#include "client/cpp/target.h"

#include <algorithm>

#include "base/cpu_limit.h"
#include "base/status_macros.h"
#include "wire/methods.h"

namespace glm_offload {
namespace {

constexpr absl::Duration kPauseAfterNoSharing = absl::Seconds(10);

// The replica has gone or changed, which says nothing about the call.
bool IsReplicasFault(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsCancelled(status) ||
         absl::IsFailedPrecondition(status);
}

}  // namespace

Target::Target(const Route& route, const ClientOptions& options,
               std::shared_ptr<grpc::ChannelCredentials> credentials)
    : channels_(route.target, options, std::move(credentials)),
      spin_(SpinTime()),
      fingerprint_(route.weights_fingerprint),
      next_try_to_share_(options.shared_memory ? absl::InfinitePast() : absl::InfiniteFuture()),
      slots_(channels_.size()) {}

absl::StatusOr<v1::ModelInfo> Target::GetModelInfo(Patience& patience) {
  v1::GetModelInfoRequest request;
  {
    const std::lock_guard lock(mutex_);
    request.set_weights_fingerprint(fingerprint_);
  }
  const auto ask = [&](const Channels::Channel& channel) -> absl::StatusOr<v1::ModelInfo> {
    v1::ModelInfo reply;
    RETURN_IF_ERROR(Ask(channel, channels_.token(), wire::kGetModelInfo, request, reply, patience));
    return reply;
  };
  ASSIGN_OR_RETURN(v1::ModelInfo info, channels_.Use(0, ask));
  {
    const std::lock_guard lock(mutex_);
    if (fingerprint_.empty()) fingerprint_ = info.weights_fingerprint();
    if (fingerprint_ == info.weights_fingerprint()) {
      if (!pinned_) pinned_ = info;
      return info;
    }
  }
  // Another thread has pinned other weights meanwhile.
  if (request.weights_fingerprint().empty()) return GetModelInfo(patience);
  return absl::FailedPreconditionError("the server has other weights than " +
                                       request.weights_fingerprint());
}

absl::StatusOr<const v1::ModelInfo*> Target::Pinned(Patience& patience) {
  if (const std::lock_guard lock(mutex_); pinned_) return &*pinned_;
  RETURN_IF_ERROR(GetModelInfo(patience).status());
  return &*pinned_;
}

absl::StatusOr<CallStats> Target::Send(Chunk chunk) {
  int slot = 0;
  bool bypass = false;
  std::unique_ptr<Lane> lane;
  {
    const std::lock_guard lock(mutex_);
    chunk.request.set_weights_fingerprint(fingerprint_);
    if (++calls_ == 1) chunk.spin = spin_;
    const auto least_busy =
        std::min_element(slots_.begin(), slots_.end(),
                         [](const Slot& a, const Slot& b) { return a.calls < b.calls; });
    slot = least_busy - slots_.begin();
    ++least_busy->calls;
    bypass = std::ssize(chunk.input) <= kChunkBytes && replicas_.MayBypass(absl::Now());
    if (bypass && !least_busy->idle.empty()) {
      lane = std::move(least_busy->idle.back());
      least_busy->idle.pop_back();
    }
  }

  absl::StatusOr<v1::ForwardDenseResponse> response;
  if (bypass) response = CarryOnLane(slot, chunk, lane);
  const bool lost = bypass && IsReplicasFault(response.status()) && chunk.patience.Check().ok();
  if (!bypass || lost) {
    response = channels_.Use(slot, [&](const Channels::Channel& channel) {
      return CarryAlone(channel, channels_.token(), chunk);
    });
  }
  const bool shared_memory = !lost && lane != nullptr && lane->shares_memory();

  Lanes stale;  // Closed outside the lock.
  const std::lock_guard lock(mutex_);
  --calls_;
  --slots_[slot].calls;
  if (lost) replicas_.Forget();
  if ((response.ok() && !replicas_.RecordAnswer(response->replica_id(), absl::Now())) || lost) {
    stale = TakeIdleLanes();
  } else if (lane != nullptr && lane->usable()) {
    slots_[slot].idle.push_back(std::move(lane));
  }
  return StatsOf(response, shared_memory);
}

absl::StatusOr<v1::ForwardDenseResponse> Target::CarryOnLane(int slot, const Chunk& chunk,
                                                             std::unique_ptr<Lane>& lane) {
  if (lane == nullptr) lane = TrySharedMemory(slot, chunk.patience);
  if (lane != nullptr) return lane->Carry(chunk);
  return channels_.Use(slot, [&](const Channels::Channel& channel) {
    lane = NewStreamLane(channel, channels_.token());
    return lane->Carry(chunk);
  });
}

std::unique_ptr<Lane> Target::TrySharedMemory(int slot, Patience& patience) {
  if (const std::lock_guard lock(mutex_); absl::Now() < next_try_to_share_) return nullptr;
  auto lane = channels_.Use(slot, [&](const Channels::Channel& channel) {
    return OpenSharedMemoryLane(channel, channels_.token(), patience);
  });
  if (lane.ok()) return *std::move(lane);
  const bool refused = patience.Check().ok();
  const std::lock_guard lock(mutex_);
  if (refused) next_try_to_share_ = absl::Now() + kPauseAfterNoSharing;
  return nullptr;
}

Target::Lanes Target::TakeIdleLanes() {
  Lanes lanes;
  for (Slot& slot : slots_) {
    std::move(slot.idle.begin(), slot.idle.end(), std::back_inserter(lanes));
    slot.idle.clear();
  }
  return lanes;
}

absl::StatusOr<CallStats> StatsOf(const absl::StatusOr<v1::ForwardDenseResponse>& response,
                                  bool shared_memory) {
  RETURN_IF_ERROR(response.status());
  return CallStats{absl::Seconds(response->queue_seconds()),
                   absl::Seconds(response->compute_seconds()), response->batch_tokens(),
                   shared_memory};
}

}  // namespace glm_offload
