#include "client/cpp/transport/transport_pool.h"

#include <algorithm>
#include <bit>

#include "base/arithmetic.h"
#include "base/cpu_limit.h"
#include "base/status_macros.h"
#include "wire/errors.h"

namespace glm_offload {

TransportPool::TransportPool(absl::Duration lifetime)
    : lifetime_(lifetime), busy_poll_time_(SpinTime()) {}

TransportPool::~TransportPool() {
  const MutexLock lock(mutex_);
  stopping_ = true;
  stop_.Signal();
}

absl::StatusOr<CallStats> TransportPool::Send(const std::shared_ptr<Endpoint>& server,
                                              const Chunk& chunk, CallDeadline& deadline) {
  const absl::Time now = absl::Now();
  const int64_t size_class = std::bit_ceil(std::max<size_t>(chunk.input.size(), kMiB));
  Member member{server, size_class, server->tokens().Current(now), now + lifetime_};
  std::vector<Member> closing;
  MutexLock lock(mutex_);
  if (++in_use_ == 1) deadline.BusyPollUntil(now + busy_poll_time_);
  const auto found = std::find_if(idle_.rbegin(), idle_.rend(), [&](const Member& idle) {
    return idle.server == server && idle.size_class == size_class && idle.token == member.token &&
           idle.expiry > now;
  });
  if (found != idle_.rend()) {
    member = std::move(*found);
    idle_.erase(std::next(found).base());
  }
  lock.Unlock();

  if (member.transport == nullptr && server->may_share_memory()) {
    member.transport = OpenSharedMemory(*server, size_class, deadline).value_or(nullptr);
  }
  if (member.transport == nullptr) member.transport = OpenStream(*server);
  Chunk timed = chunk;
  timed.request.set_timeout_seconds(absl::ToDoubleSeconds(deadline.expiry() - absl::Now()));
  const absl::StatusOr<v1::ForwardDenseResponse> response = member.transport->Send(timed, deadline);
  const bool shared_memory = member.transport->shares_memory();
  if (shared_memory) member.expiry = absl::Now() + lifetime_;

  lock.Lock();
  --in_use_;
  if (absl::IsUnavailable(response.status()) || absl::IsFailedPrecondition(response.status())) {
    // The server has gone or changed, so each of its other transports would fail a call too.
    closing = TakeIdle([&](const Member& idle) { return idle.server == server; });
  }
  // Any error ends a stream. New shared memory for each retry would add to a server's overload.
  if (response.ok() || (shared_memory && wire::IsQueueFull(response.status()))) {
    idle_.push_back(std::move(member));
    if (!closer_runs_) closer_runs_ = closer_.Add([this] { CloseExpired(); }).ok();
  }
  RETURN_IF_ERROR(response.status());
  return CallStats{absl::Seconds(response->queue_seconds()),
                   absl::Seconds(response->compute_seconds()), response->batch_tokens(),
                   shared_memory};
}

void TransportPool::CloseExpired() {
  MutexLock lock(mutex_);
  while (!stopping_ && (!idle_.empty() || in_use_ > 0)) {
    stop_.WaitUntil(mutex_, absl::Now() + lifetime_ / 5);
    std::vector<Member> expired =
        TakeIdle([now = absl::Now()](const Member& idle) { return idle.expiry <= now; });
    lock.Unlock();
    expired.clear();
    lock.Lock();
  }
  closer_runs_ = false;
}

std::vector<TransportPool::Member> TransportPool::TakeIdle(
    absl::FunctionRef<bool(const Member&)> wanted) {
  const auto first = std::stable_partition(idle_.begin(), idle_.end(), std::not_fn(wanted));
  std::vector<Member> taken(std::make_move_iterator(first), std::make_move_iterator(idle_.end()));
  idle_.erase(first, idle_.end());
  return taken;
}

}  // namespace glm_offload
