#include "client/cpp/transport/transport_pool.h"

#include <algorithm>
#include <bit>
#include <random>

#include "base/arithmetic.h"
#include "base/busy_poll.h"
#include "base/status_macros.h"
#include "wire/errors.h"

namespace glm_offload {
namespace {

uint64_t RandomId() {
  std::random_device random;
  return std::uniform_int_distribution<uint64_t>()(random);
}

}  // namespace

TransportPool::TransportPool(absl::Duration lifetime)
    : lifetime_(lifetime), client_id_(RandomId()) {}

TransportPool::~TransportPool() {
  const MutexLock lock(mutex_);
  stopping_ = true;
  stop_.Signal();
}

absl::StatusOr<CallStats> TransportPool::Send(const std::shared_ptr<Endpoint>& server, Chunk& chunk,
                                              CallDeadline& deadline) {
  const absl::Time now = absl::Now();
  const size_t largest_chunk = chunk.buffer ? chunk.buffer->bytes : chunk.input.size();
  const int64_t size_class = std::bit_ceil(std::max<size_t>(largest_chunk, kMiB));
  Member member{server, size_class, chunk.buffer ? chunk.buffer->id : 0,
                server->tokens().Current(now), now + lifetime_};
  std::vector<Member> closing;
  MutexLock lock(mutex_);
  const bool alone = ++in_use_ == 1;
  const auto found = std::find_if(idle_.rbegin(), idle_.rend(), [&](const Member& idle) {
    return idle.server == server && idle.size_class == size_class &&
           idle.buffer_id == member.buffer_id && idle.token == member.token && idle.expiry > now;
  });
  if (found != idle_.rend()) {
    member = std::move(*found);
    idle_.erase(std::next(found).base());
  }
  lock.Unlock();

  const absl::StatusOr<v1::ForwardDenseResponse> response =
      [&]() -> absl::StatusOr<v1::ForwardDenseResponse> {
    if (member.transport == nullptr) {
      ASSIGN_OR_RETURN(member.transport, Open(member, chunk.buffer, deadline));
    }
    const absl::Time start = absl::Now();
    if (alone && BusyPollingPays(member.last_call, start))
      deadline.BusyPollUntil(start + kLongestPolledCall);
    chunk.request.set_timeout_seconds(absl::ToDoubleSeconds(deadline.expiry() - start));
    auto sent = member.transport->Send(chunk, deadline);
    member.last_call = absl::Now() - start;
    return sent;
  }();
  const Transport::Kind kind =
      member.transport ? member.transport->kind() : Transport::Kind::kStream;
  const bool shared_memory = kind == Transport::Kind::kSharedMemory;
  if (shared_memory) member.expiry = now + member.last_call + lifetime_;

  lock.Lock();
  --in_use_;
  if (absl::IsUnavailable(response.status()) || absl::IsFailedPrecondition(response.status())) {
    // The server has gone or changed, so each of its other transports would fail a call too.
    closing = TakeIdle([&](const Member& idle) { return idle.server == server; });
  }
  // Any error ends a stream. A new transport for each retry would add to a server's overload.
  if (response.ok() || (kind != Transport::Kind::kStream && wire::IsQueueFull(response.status()))) {
    idle_.push_back(std::move(member));
    if (!closer_runs_) closer_runs_ = closer_.Add([this] { CloseExpired(); }).ok();
  }
  RETURN_IF_ERROR(response.status());
  return CallStats{absl::Seconds(response->queue_seconds()),
                   absl::Seconds(response->compute_seconds()), response->batch_tokens(),
                   shared_memory, kind == Transport::Kind::kDirect};
}

absl::StatusOr<std::unique_ptr<Transport>> TransportPool::Open(const Member& member,
                                                               const SharedBuffer* buffer,
                                                               CallDeadline& deadline) const {
  Endpoint& server = *member.server;
  if (server.may_share_memory()) {
    auto shared = buffer != nullptr ? OpenSharedBuffer(server, *buffer, deadline)
                                    : OpenSharedMemory(server, member.size_class, deadline);
    if (shared.ok() || absl::IsUnauthenticated(shared.status())) return shared;
  }
  ASSIGN_OR_RETURN(std::unique_ptr<Transport> direct, OpenDirect(server, client_id_, deadline));
  return direct != nullptr ? std::move(direct) : OpenStream(server);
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
