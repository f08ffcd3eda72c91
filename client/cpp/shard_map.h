// Which target gets each layer, and whether the targets are ready.
//
// A route names its layers. Shards are asked for theirs, all at once and on other threads, so that
// one which is down holds up nothing but its own layers.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/task_runner.h"
#include "client/cpp/target.h"

namespace glm_offload {

// Thread-safe.
class ShardMap {
 public:
  ~ShardMap() { stopping_ = true; }

  // Call it before the other methods. It connects to nothing.
  absl::Status Open(const ClientOptions& options, const std::shared_ptr<TokenSource>& tokens,
                    TransportPool& transports);

  // Without a layer, the first shard. A layer keeps the target that it first gets.
  absl::StatusOr<Target*> Find(std::optional<int> layer, CallDeadline& deadline);

  // Of all shards together, from new answers.
  absl::StatusOr<v1::ModelInfo> GetModelInfo(CallDeadline& deadline);

  // As Client::WaitReady.
  absl::Status WaitReady(const std::vector<int>& layers, CallDeadline& deadline);

  // As Client::PinnedFingerprints.
  std::vector<std::string> PinnedFingerprints();

 private:
  // A shard or a route. `mutex_` guards all but the first two.
  struct Member {
    Member(const Route& route, const ClientOptions& options, std::shared_ptr<TokenSource> tokens,
           TransportPool& transports)
        : name(route.target), target(route, options, std::move(tokens), transports) {}

    bool Serves(int layer) const;

    const std::string name;
    Target target;
    bool asking = false;
    int64_t inquiries = 0;  // Those that have ended.
    absl::Status failure;   // Of the latest attempt.
    std::optional<v1::ModelInfo> info;
  };
  // The state of one caller's wait for one member.
  struct Inquiry;

  // The shard of each of these ascending layers, which keeps it from then on.
  absl::StatusOr<std::vector<Member*>> Assign(const std::vector<int>& layers, bool patient,
                                              CallDeadline& deadline);
  Member* OwnerOf(int layer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<int> Unowned(const std::vector<int>& layers) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::string DescribeShards() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<Member*> Shards();

  // Asks `members` until `enough`, which runs with the mutex, or until each has answered or failed.
  // With `patient`, one that is not ready is asked again, and any other failure ends the wait.
  absl::Status AskAll(const std::vector<Member*>& members, bool patient, CallDeadline& deadline,
                      absl::FunctionRef<bool()> enough);
  void StartAsking(Member& member) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Ask(Member& member);
  // Makes a shard's first answer known, once it has been compared with those of the others.
  absl::Status Admit(Member& shard, const v1::ModelInfo& info, CallDeadline& deadline);

  std::deque<Member> members_;  // The shards, then the routes.
  size_t shard_count_ = 0;
  std::map<int, Member*> routes_;
  // What calls read. No model comes near this many layers, and Assign would serve the rest.
  std::array<std::atomic<Member*>, 512> owners_{};
  std::atomic<bool> stopping_ = false;
  Mutex mutex_;
  CondVar changed_;
  absl::Status conflict_ ABSL_GUARDED_BY(mutex_);  // Lasts, as the pins do.
  std::optional<absl::Time> first_asked_ ABSL_GUARDED_BY(mutex_);
  TaskRunner asker_{"shard inquiry", 256};
};

}  // namespace glm_offload
