#include "client/cpp/load_balancer.h"

#include <google/protobuf/wrappers.pb.h>

#include <algorithm>

#include "base/status_macros.h"

namespace glm_offload {
namespace {

using Health = Replica::Health;

// Together these find a frozen replica within 4 s.
constexpr absl::Duration kCheckPeriod = absl::Seconds(1);
constexpr absl::Duration kCheckTimeout = absl::Seconds(3);
constexpr absl::Duration kCheckPeriodWhileRetrying = absl::Milliseconds(100);
constexpr int kChecksPerLookup = 5;

Health AskHealth(Replica& replica, CallDeadline deadline) {
  // The same on the wire as the health service's messages, which gRPC has no C++ classes for.
  const google::protobuf::StringValue whole_server;
  google::protobuf::Int32Value serving_status;
  replica.answered = false;
  const absl::Status status =
      replica.Ask("/grpc.health.v1.Health/Check", whole_server, serving_status, deadline);
  if (status.ok()) return serving_status.value() == 1 ? Health::kServing : Health::kNotServing;
  // A check can be late behind tensors on a slow link, and a proxy may not pass it on.
  const bool silent = absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
  return silent && !replica.answered ? Health::kUnresponsive : Health::kServing;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Replica>> LoadBalancer::Pick(bool retrying, std::optional<int> layer,
                                                            CallDeadline& deadline) {
  const absl::Duration max_age = retrying ? kCheckPeriodWhileRetrying : kCheckPeriod;
  MutexLock lock(mutex_);
  if (credentials_.channel == nullptr) RETURN_IF_ERROR(LoadCredentials(options_, credentials_));
  UpdateReplicas(max_age);
  while (replicas_.empty() && lookup_.valid()) {
    const auto lookup = lookup_;
    lock.Unlock();
    RETURN_IF_ERROR(deadline.Wait([&](absl::Time until) {
      return lookup.wait_until(absl::ToChronoTime(until)) == std::future_status::ready;
    }));
    lock.Lock();
    UpdateReplicas(max_age);
  }
  if (replicas_.empty()) return lookup_status_;
  const Health best = CheckReplicas(max_age);
  // Only compared, so it may have gone.
  thread_local const Replica* last_replica = nullptr;
  thread_local std::optional<int> last_layer;
  if (std::exchange(last_layer, layer) < layer) {
    for (const std::shared_ptr<Replica>& replica : replicas_) {
      if (replica.get() == last_replica && replica->health >= best) return replica;
    }
  }
  for (size_t tried = 0; tried < replicas_.size(); ++tried) {
    next_ = (next_ + 1) % replicas_.size();
    if (replicas_[next_]->health >= best) break;
  }
  last_replica = replicas_[next_].get();
  return replicas_[next_];
}

void LoadBalancer::RecordAnswer(Replica& replica) {
  replica.answered = true;
  // One that is about to shut down answers too, and must not get calls back for that.
  if (replica.health != Health::kNotServing) replica.health = Health::kServing;
}

void LoadBalancer::RecordFault(Replica& replica) {
  replica.health = std::min<Health>(replica.health, Health::kNotServing);
}

bool LoadBalancer::ShouldLeave(const std::shared_ptr<Replica>& replica) {
  const MutexLock lock(mutex_);
  UpdateReplicas(kCheckPeriod);
  if (replicas_.size() == 1 && replicas_[0] == replica) return false;
  StartCheck(replica, kCheckPeriod);  // It may have lost its place among the addresses.
  const Health best = CheckReplicas(kCheckPeriod);
  const Health own = replica->health;
  return own != Health::kNotServing && own < best && best >= Health::kUnknown;
}

int LoadBalancer::replica_count() {
  const MutexLock lock(mutex_);
  return replicas_.size();
}

void LoadBalancer::UpdateReplicas(absl::Duration max_age) {
  if (!lookup_.valid() && absl::Now() > looked_up_at_ + kChecksPerLookup * max_age) {
    lookup_ = wire::ResolveTarget(target_);
  }
  if (!lookup_.valid() || lookup_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
    return;
  }
  const absl::StatusOr<wire::Resolution> found = std::exchange(lookup_, {}).get();
  lookup_status_ = found.status();
  looked_up_at_ = found.ok() && found->authority.empty() ? absl::InfiniteFuture() : absl::Now();
  if (!found.ok()) return;  // The addresses that we have may still work.
  const std::vector<std::shared_ptr<Replica>> known = std::exchange(replicas_, {});
  for (const std::string& address : found->addresses) {
    const auto same = std::ranges::find(known, address, [](auto& old) { return old->address(); });
    replicas_.push_back(same != known.end() ? *same
                                            : std::make_shared<Replica>(address, found->authority,
                                                                        options_, credentials_));
  }
  // Name servers shuffle their answers, which would disturb the turns.
  std::ranges::sort(replicas_, {}, [](auto& replica) { return replica->address(); });
}

Health LoadBalancer::CheckReplicas(absl::Duration max_age) {
  Health best = Health::kUnresponsive;
  for (const std::shared_ptr<Replica>& replica : replicas_) {
    if (replicas_.size() > 1) StartCheck(replica, max_age);
    best = std::max<Health>(best, replica->health);
  }
  return best;
}

void LoadBalancer::StartCheck(const std::shared_ptr<Replica>& replica, absl::Duration max_age) {
  const absl::Time now = absl::Now();
  if (now < replica->checked_at + max_age) return;
  const absl::Status started = checker_.Add([this, replica] {
    const auto stopping = [this] { return stopping_.load(); };
    replica->health = AskHealth(*replica, CallDeadline(absl::Now() + kCheckTimeout, stopping));
    const MutexLock lock(mutex_);
    replica->checked_at = absl::Now();
  });
  replica->checked_at = started.ok() ? absl::InfiniteFuture() : now;
}

}  // namespace glm_offload
