#include "client/cpp/shard_map.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/layer_ranges.h"
#include "base/status_macros.h"
#include "client/cpp/shard_info.h"

namespace glm_offload {
namespace {

// How long a client's first calls wait for shards that they do not need and that are silent. A
// wrong shard that is up is thus found before the first result.
constexpr absl::Duration kWaitForOthers = absl::Seconds(1);
// Between inquiries of one member, should they fail without the retry loop's pauses.
constexpr absl::Duration kInquiryPeriod = absl::Milliseconds(100);

void AppendTargets(const std::string& list, std::vector<std::string>& targets) {
  const char* path = nullptr;  // Where the previous target starts, if it is a socket's path.
  for (const absl::string_view word :
       absl::StrSplit(list, absl::ByAnyChar(" \t\r\n"), absl::SkipEmpty())) {
    // A path may have spaces, and the next target would have a port or a scheme.
    if (path != nullptr && !absl::StrContains(word, ':')) {
      targets.back().assign(path, word.data() + word.size());
    } else {
      path = absl::StartsWith(word, "unix") ? word.data() : nullptr;
      targets.emplace_back(word);
    }
  }
}

absl::StatusOr<std::vector<Route>> ParseShards(const ClientOptions& options) {
  std::vector<std::string> targets;
  for (const std::string& list :
       options.targets.empty() ? std::vector{options.target} : options.targets) {
    const size_t before = targets.size();
    AppendTargets(list, targets);
    // Left for the resolver to refuse, if a layer without a route ever needs it.
    if (targets.size() == before) targets.emplace_back();
  }
  std::vector<std::string> pins = absl::StrSplit(options.weights_fingerprint, ',');
  if (options.weights_fingerprint.empty()) pins.resize(targets.size());
  if (pins.size() != targets.size()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "expected one weights fingerprint a target, with commas between: %d, got %d",
        targets.size(), pins.size()));
  }
  std::vector<Route> shards;
  shards.reserve(targets.size());
  for (size_t i = 0; i < targets.size(); ++i) shards.push_back({{}, targets[i], pins[i]});
  return shards;
}

// A server that exits cancels its calls, and a host that is booting may not answer at all.
bool MayPass(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsCancelled(status) ||
         absl::IsDeadlineExceeded(status) || absl::IsResourceExhausted(status);
}

}  // namespace

struct ShardMap::Inquiry {
  Member* member;
  int64_t awaited = 0;  // The member's count of inquiries once the next one has ended.
  absl::Time next_start = absl::InfinitePast();
  std::optional<absl::Status> result = std::nullopt;
};

bool ShardMap::Member::Serves(int layer) const {
  return info && absl::c_linear_search(info->served_layers(), layer);
}

absl::Status ShardMap::Open(const ClientOptions& options,
                            const std::shared_ptr<TokenSource>& tokens, TransportPool& transports) {
  ASSIGN_OR_RETURN(const std::vector<Route> shards, ParseShards(options));
  for (const Route& shard : shards) members_.emplace_back(shard, options, tokens, transports);
  shard_count_ = shards.size();
  for (const Route& route : options.routes) {
    Member& member = members_.emplace_back(route, options, tokens, transports);
    for (const int layer : route.layers) {
      if (!routes_.emplace(layer, &member).second) {
        return absl::InvalidArgumentError(
            absl::StrFormat("expected one route for layer %d, got several", layer));
      }
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Target*> ShardMap::Find(std::optional<int> layer, CallDeadline& deadline) {
  if (!layer) return &members_.front().target;
  if (const auto route = routes_.find(*layer); route != routes_.end()) {
    return &route->second->target;
  }
  if (shard_count_ == 1) return &members_.front().target;
  if (static_cast<size_t>(*layer) < owners_.size()) {
    if (Member* const owner = owners_[*layer]) return &owner->target;
  }
  ASSIGN_OR_RETURN(const std::vector<Member*> owners,
                   Assign({*layer}, /*patient=*/false, deadline));
  return &owners.front()->target;
}

absl::StatusOr<std::vector<ShardMap::Member*>> ShardMap::Assign(const std::vector<int>& layers,
                                                                bool patient,
                                                                CallDeadline& deadline) {
  std::vector<Member*> unknown = Shards();
  MutexLock lock(mutex_);
  std::erase_if(unknown, [](const Member* shard) { return shard->info.has_value(); });
  lock.Unlock();
  const absl::Status asked =
      AskAll(unknown, patient, deadline, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
        const auto is_silent = [](Member* shard) { return !shard->info && shard->failure.ok(); };
        return Unowned(layers).empty() && (absl::c_none_of(unknown, is_silent) ||
                                           absl::Now() > *first_asked_ + kWaitForOthers);
      });
  lock.Lock();
  RETURN_IF_ERROR(conflict_);
  if (const std::vector<int> missing = Unowned(layers); !missing.empty()) {
    const std::string named =
        absl::StrCat(missing.size() == 1 ? "layer " : "the layers ", FormatLayers(missing));
    if (asked.ok()) return absl::NotFoundError("no target has " + named + ": " + DescribeShards());
    return absl::Status(asked.code(),
                        absl::StrCat("no target that answers has ", named, "; ", asked.message()));
  }
  std::vector<Member*> owners;
  for (const int layer : layers) {
    owners.push_back(OwnerOf(layer));
    if (static_cast<size_t>(layer) < owners_.size()) owners_[layer] = owners.back();
  }
  return owners;
}

std::vector<int> ShardMap::Unowned(const std::vector<int>& layers) {
  std::vector<int> unowned;
  for (const int layer : layers) {
    if (OwnerOf(layer) == nullptr) unowned.push_back(layer);
  }
  return unowned;
}

ShardMap::Member* ShardMap::OwnerOf(int layer) {
  if (static_cast<size_t>(layer) < owners_.size() && owners_[layer] != nullptr) {
    return owners_[layer];
  }
  for (Member* const shard : Shards()) {
    if (shard->Serves(layer)) return shard;
  }
  return nullptr;
}

std::string ShardMap::DescribeShards() {
  std::vector<std::string> held;
  for (const Member* shard : Shards()) {
    const auto& served = shard->info->served_layers();
    held.push_back(shard->name + " has " + FormatLayers({served.begin(), served.end()}));
  }
  return absl::StrJoin(held, "; ");
}

std::vector<ShardMap::Member*> ShardMap::Shards() {
  std::vector<Member*> shards(shard_count_);
  for (size_t i = 0; i < shard_count_; ++i) shards[i] = &members_[i];
  return shards;
}

absl::StatusOr<v1::ModelInfo> ShardMap::GetModelInfo(CallDeadline& deadline) {
  if (shard_count_ == 1) return members_.front().target.GetModelInfo(deadline);
  RETURN_IF_ERROR(AskAll(Shards(), /*patient=*/false, deadline, [] { return false; }));
  const MutexLock lock(mutex_);
  std::vector<v1::ModelInfo> infos;
  for (const Member* shard : Shards()) infos.push_back(*shard->info);
  return MergeShardInfo(infos);
}

absl::Status ShardMap::WaitReady(const std::vector<int>& layers, CallDeadline& deadline) {
  std::vector<int> unrouted;
  for (const int layer : std::set(layers.begin(), layers.end())) {
    if (!routes_.contains(layer)) unrouted.push_back(layer);
  }
  std::vector<Member*> needed = layers.empty() ? Shards() : std::vector<Member*>();
  if (!unrouted.empty()) {
    ASSIGN_OR_RETURN(needed, Assign(unrouted, /*patient=*/true, deadline));
  }
  for (const auto& [layer, route] : routes_) {
    if (layers.empty() || absl::c_linear_search(layers, layer)) needed.push_back(route);
  }
  std::vector<Member*> members;
  for (Member& member : members_) {
    if (absl::c_linear_search(needed, &member)) members.push_back(&member);
  }
  return AskAll(members, /*patient=*/true, deadline, [] { return false; });
}

std::vector<std::string> ShardMap::PinnedFingerprints() {
  std::vector<std::string> shards;
  std::vector<std::string> pins(1);
  for (Member& member : members_) {
    (shards.size() < shard_count_ ? shards : pins).push_back(member.target.fingerprint());
  }
  pins.front() = absl::StrJoin(shards, ",");
  return pins;
}

absl::Status ShardMap::AskAll(const std::vector<Member*>& members, bool patient,
                              CallDeadline& deadline, absl::FunctionRef<bool()> enough) {
  std::vector<Inquiry> inquiries;
  inquiries.reserve(members.size());
  for (Member* const member : members) inquiries.push_back({member});
  const auto has_failed = [](const Inquiry& each) { return each.result && !each.result->ok(); };
  const auto is_over = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!first_asked_) first_asked_ = absl::Now();
    if (!conflict_.ok() || enough()) return true;
    for (Inquiry& inquiry : inquiries) {
      Member& member = *inquiry.member;
      if (inquiry.result) continue;
      if (inquiry.awaited == 0 && absl::Now() >= inquiry.next_start) {
        inquiry.awaited = member.inquiries + 1;
        inquiry.next_start = absl::Now() + kInquiryPeriod;
        StartAsking(member);
      }
      if (inquiry.awaited == 0 || member.inquiries < inquiry.awaited) continue;
      inquiry.awaited = 0;
      if (!patient || !MayPass(member.failure)) inquiry.result = member.failure;
    }
    return (patient && absl::c_any_of(inquiries, has_failed)) ||
           absl::c_all_of(inquiries, [](const Inquiry& each) { return each.result.has_value(); });
  };
  absl::Status waited = deadline.Wait([&](absl::Time until) {
    const MutexLock lock(mutex_);
    if (is_over()) return true;
    changed_.WaitUntil(mutex_, until);
    return false;
  });
  if (absl::IsCancelled(waited)) return waited;

  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(conflict_);
  absl::StatusCode code = waited.code();
  std::vector<std::string> reasons;
  for (const Inquiry& inquiry : inquiries) {
    if (inquiry.result ? inquiry.result->ok() : waited.ok()) continue;
    const absl::Status failure = inquiry.result.value_or(inquiry.member->failure);
    reasons.push_back(absl::StrCat(inquiry.member->name, ": ",
                                   failure.ok() ? "it has not answered" : failure.message()));
    // A fault that needs mending outranks one that may pass.
    if (code == absl::StatusCode::kOk || (has_failed(inquiry) && !MayPass(failure))) {
      code = failure.code();
    }
  }
  if (reasons.empty()) return waited;
  return {code, absl::StrCat(waited.ok() ? "" : "not ready within the timeout: ",
                             absl::StrJoin(reasons, "; "))};
}

void ShardMap::StartAsking(Member& member) {
  if (member.asking) return;
  const absl::Status started = asker_.Add([this, &member] { Ask(member); });
  member.asking = started.ok();
  if (started.ok()) return;
  member.failure = started;
  ++member.inquiries;
}

void ShardMap::Ask(Member& member) {
  // Callers share an inquiry, and each has its own timeout.
  CallDeadline deadline(absl::InfiniteFuture(), [this] { return stopping_.load(); });
  v1::ModelInfo info;
  absl::Status status =
      member.target.Retry(deadline, IsTransient, [&](const auto& replica, CallDeadline& attempt) {
        absl::Status asked = member.target.AskModelInfo(*replica, info, attempt);
        const MutexLock lock(mutex_);
        member.failure = asked;
        changed_.SignalAll();
        return asked;
      });
  if (status.ok() && absl::c_linear_search(Shards(), &member)) {
    status = Admit(member, info, deadline);
  }
  const MutexLock lock(mutex_);
  member.failure = status;
  member.asking = false;
  ++member.inquiries;
  changed_.SignalAll();
}

absl::Status ShardMap::Admit(Member& shard, const v1::ModelInfo& info, CallDeadline& deadline) {
  std::vector<Member*> unchecked = Shards();
  MutexLock lock(mutex_);
  // Others may be admitted while the mutex is released, so each round looks at all that are left.
  while (!shard.info) {
    const auto next =
        absl::c_find_if(unchecked, [](Member* each) { return each->info.has_value(); });
    if (next == unchecked.end()) break;
    Member& other = **next;
    unchecked.erase(next);
    const v1::ModelInfo theirs = *other.info;
    lock.Unlock();
    const std::vector<Member*> order = Shards();
    const bool is_first = absl::c_find(order, &shard) < absl::c_find(order, &other);
    const AnsweredShard ours{shard.name, shard.target, info};
    const AnsweredShard known{other.name, other.target, theirs};
    const absl::Status same =
        is_first ? CheckSameModel(ours, known, deadline) : CheckSameModel(known, ours, deadline);
    lock.Lock();
    conflict_.Update(same);
    RETURN_IF_ERROR(same);
  }
  shard.info = info;
  return absl::OkStatus();
}

}  // namespace glm_offload
