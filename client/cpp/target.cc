#include "client/cpp/target.h"

#include <random>

#include "base/status_macros.h"
#include "wire/methods.h"

namespace glm_offload {
namespace {

constexpr absl::Duration kFirstBackoff = absl::Milliseconds(1);
constexpr absl::Duration kMaxBackoff = absl::Milliseconds(250);
constexpr absl::Duration kWaitForReplica = absl::Seconds(1);

// For a random part of `backoff`, so that callers who failed together do not return together.
absl::Status Pause(absl::Duration backoff, CallDeadline& deadline) {
  thread_local std::minstd_rand random(absl::GetCurrentTimeNanos());
  const absl::Time end = absl::Now() + backoff * std::uniform_real_distribution(0.5, 1.0)(random);
  return deadline.Wait([&](absl::Time until) {
    absl::SleepFor(std::min(until, end) - absl::Now());
    return until >= end;
  });
}

}  // namespace

bool IsReplicaFault(const absl::Status& status) {
  // A server that exits cancels its calls.
  return absl::IsUnavailable(status) || absl::IsCancelled(status) ||
         absl::IsFailedPrecondition(status) || absl::IsPermissionDenied(status);
}

bool IsTransient(const absl::Status& status) {
  return IsReplicaFault(status) || absl::IsResourceExhausted(status);
}

absl::Status Target::Retry(CallDeadline& deadline, bool (*retryable)(const absl::Status&),
                           Attempt attempt, const std::shared_ptr<Replica>& only,
                           std::optional<int> layer) {
  absl::Status failure;
  absl::Time failed_at = absl::InfinitePast();
  int faults = 0;  // In a row, since first_fault.
  absl::Time first_fault;
  for (absl::Duration backoff = kFirstBackoff;; backoff = std::min(2 * backoff, kMaxBackoff)) {
    const auto replica =
        only != nullptr ? only
                        : balancer_.Pick(faults > 0, failure.ok() ? layer : std::nullopt, deadline);
    const absl::Time started_at = absl::Now();
    absl::Status status = replica.status();
    if (replica.ok()) {
      CallDeadline attempt_deadline(deadline.expiry(), [&] {
        return !deadline.Check().ok() || (only == nullptr && balancer_.ShouldLeave(*replica));
      });
      status = TryEachToken(attempt, *replica, attempt_deadline);
      if (status.ok()) {
        balancer_.RecordAnswer(**replica);
        return status;
      }
      if (IsReplicaFault(status) && attempt_deadline.Check().ok()) balancer_.RecordFault(**replica);
    }
    if (!deadline.Check().ok()) break;

    failure = status;
    failed_at = absl::Now();
    faults = IsReplicaFault(failure) ? faults + 1 : 0;
    // A server that is gone refuses at once. Silence from one that has answered is an outage of the
    // network, which may end.
    const bool silent = has_answered_ && failed_at > started_at + kWaitForReplica;
    if (faults <= 1 || silent) first_fault = failed_at;
    const bool none_works =
        faults > balancer_.replica_count() && failed_at > first_fault + kWaitForReplica;
    if (!retryable(failure) || none_works) return failure;
    if (!Pause(backoff, deadline).ok()) break;
  }
  // If the time ran out among retries, the server's reason says more than that.
  const bool retrying = deadline.expiry() < failed_at + 2 * kMaxBackoff && !IsCancelled(failure);
  return retrying && absl::IsDeadlineExceeded(deadline.Check()) ? failure : deadline.Check();
}

absl::Status Target::TryEachToken(Attempt attempt, const std::shared_ptr<Replica>& replica,
                                  CallDeadline& deadline) {
  for (int refusals = 1;; ++refusals) {
    const TokenSource::Secret token = tokens_->Current();
    absl::Status status = attempt(replica, deadline);
    // Twice round, since other calls move on through the same file.
    if (!absl::IsUnauthenticated(status) || refusals > 2 * tokens_->ReplaceRefused(token)) {
      return status;
    }
  }
}

absl::Status Target::AskModelInfo(Replica& replica, v1::ModelInfo& info, CallDeadline& deadline) {
  v1::GetModelInfoRequest request;
  MutexLock lock(mutex_);
  request.set_weights_fingerprint(fingerprint_);
  lock.Unlock();
  RETURN_IF_ERROR(replica.Ask(wire::kGetModelInfo, request, info, deadline));
  lock.Lock();
  if (fingerprint_.empty()) fingerprint_ = info.weights_fingerprint();
  // Another thread may have pinned other weights meanwhile.
  if (fingerprint_ != info.weights_fingerprint()) {
    return absl::FailedPreconditionError("the server has other weights than " + fingerprint_);
  }
  if (pinned_) return absl::OkStatus();
  pinned_ = info;
  has_answered_ = true;
  is_local_ = replica.may_share_memory();
  return absl::OkStatus();
}

absl::StatusOr<v1::ModelInfo> Target::GetModelInfo(CallDeadline& deadline) {
  v1::ModelInfo info;
  RETURN_IF_ERROR(Retry(deadline, IsTransient, [&](const auto& replica, CallDeadline& attempt) {
    return AskModelInfo(*replica, info, attempt);
  }));
  return info;
}

std::string Target::fingerprint() {
  const MutexLock lock(mutex_);
  return fingerprint_;
}

absl::StatusOr<v1::WeightSample> Target::GetWeightSample(int layer, CallDeadline& deadline) {
  ASSIGN_OR_RETURN(const v1::ModelInfo* info, PinnedModelInfo(deadline));
  v1::GetWeightSampleRequest request;
  request.set_layer_idx(layer);
  request.set_weights_fingerprint(info->weights_fingerprint());
  v1::WeightSample sample;
  RETURN_IF_ERROR(Retry(deadline, IsTransient, [&](const auto& replica, CallDeadline& attempt) {
    return replica->Ask(wire::kGetWeightSample, request, sample, attempt);
  }));
  return sample;
}

absl::StatusOr<const v1::ModelInfo*> Target::PinnedModelInfo(CallDeadline& deadline) {
  while (true) {
    if (const MutexLock lock(mutex_); pinned_) return &*pinned_;
    RETURN_IF_ERROR(GetModelInfo(deadline).status());
  }
}

absl::StatusOr<CallStats> Target::Send(Chunk& chunk, CallDeadline& deadline) {
  RETURN_IF_ERROR(deadline.Check());  // An attempt asks only once it has taken a while.
  absl::StatusOr<CallStats> stats;
  const auto send = [&](const auto& replica, CallDeadline& attempt) {
    stats = transports_.Send(replica, chunk, attempt);
    // It cannot be repeated, since a batch may have overwritten its input, or may yet write.
    const bool spoiled = !stats.ok() && chunk.buffer != nullptr && chunk.buffer->retired;
    return spoiled ? absl::AbortedError(stats.status().message()) : stats.status();
  };
  RETURN_IF_ERROR(Retry(deadline, IsTransient, send, nullptr, chunk.request.layer_idx()));
  return stats;
}

}  // namespace glm_offload
