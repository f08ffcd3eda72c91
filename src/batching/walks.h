// Follows front ends through the layers, and says which requests should wait for which.
//
// A front end calls one layer after another, with a pause between. Front ends that are at different
// layers would never share a batch, so a request waits while a front end that is behind it catches
// up. From then on they arrive together.
//
// A request does not say which front end it is from, and several may share a connection. So it
// continues that walk of its caller which was due at its layer.
#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "absl/types/span.h"

namespace glm_offload {

// Whether requests of these sizes belong in one batch. So the chunks of a long call merge with each
// other, and a decoding step passes them.
inline constexpr int64_t kCompanionRows = 32;
inline bool AreCompanions(int64_t rows, int64_t other_rows) {
  return std::max(rows, other_rows) <= std::max(2 * std::min(rows, other_rows), kCompanionRows);
}

// One front end's way through the layers. Only Walks uses the fields.
struct Walk {
  enum class State { kWaiting, kRunning, kAway };

  // It has come where it was expected twice in a row.
  bool trusted() const { return steps_as_expected >= 2; }
  int next_layer() const { return layer == last_layer ? first_layer : layer + 1; }
  // Its usual pause while it is waiting, and otherwise the one that comes next.
  absl::Duration pause() const;

  uint64_t caller = 0;
  State state = State::kWaiting;
  int layer = 0;
  int64_t rows = 0;
  // A pipeline stage calls only some of the layers.
  int first_layer = 0;
  int last_layer = 0;
  int64_t steps_as_expected = 0;
  int batches_held = 0;  // In this pass.
  absl::Time left_at;
  absl::Time given_up_at;  // If it is still away then.
  // Means. After its last layer a front end samples, and visits other shards.
  absl::Duration step_pause;
  absl::Duration turn_pause;
};

// Not thread-safe. A layer is a position among the served ones.
class Walks {
 public:
  // Beyond this many, the walk that has been away for longest is forgotten.
  static constexpr size_t kMaxWalks = 256;

  explicit Walks(int layers) : layers_(layers) {}

  // For a request that gains from sharing its batch. The walk lasts until it is dropped or its
  // batch finishes. It is null if too many others are here.
  Walk* Arrive(uint64_t caller, int layer, int64_t rows, absl::Time now);
  // For any other request. It ends the walk that it continues.
  void Interrupt(uint64_t caller, int layer);
  void Drop(const Walk* walk);
  static void Start(Walk& walk) { walk.state = Walk::State::kRunning; }
  void FinishBatch(absl::Span<Walk* const> answered, absl::Time now, absl::Duration batch_time);

  // If the waiting walk should let another catch up: when to ask again at the latest.
  std::optional<absl::Time> HeldUntil(const Walk& held, absl::Time now) const;
  // Another batch has gone first. A walk lets as many go in each pass as there are layers.
  static void ChargeHold(Walk& held) { ++held.batches_held; }

  // Until when it is worth waiting for a walk that is too small to share a batch with `rows`, and
  // that is expected before `limit`.
  absl::Time SmallerWalkDue(int64_t rows, absl::Time limit) const;

 private:
  Walk* FindAway(uint64_t caller, int layer, absl::Time now);
  void Continue(Walk& walk, int layer, absl::Time now) const;
  bool IsWorthWaitingFor(const Walk& walk) const;
  void ChooseLongestPause(absl::Time now);

  const int layers_;
  std::list<Walk> walks_;
  // What a batch takes with one caller in it, which is what sharing one saves.
  absl::Duration lone_batch_time_ = absl::Seconds(10);  // Until one has been timed.
  // Walks with longer pauses travel alone. Negative if all do.
  absl::Duration longest_pause_ = -absl::InfiniteDuration();
  std::vector<absl::Duration> pauses_;  // Scratch.
};

}  // namespace glm_offload
