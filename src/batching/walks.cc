#include "batching/walks.h"

#include <algorithm>

namespace glm_offload {
namespace {

// A new pause has this weight in the mean.
constexpr int kPausesRemembered = 8;
// Full batches take longer than lone ones, so the estimate follows them only by this much a batch.
constexpr double kLoneBatchTimeDrift = 1.02;
constexpr absl::Duration kForgottenAfter = absl::Seconds(1);
// Holding a request costs a sleep and a wake-up, which is more than sharing a shorter batch saves.
constexpr absl::Duration kShortestBatchToShare = absl::Microseconds(20);

}  // namespace

absl::Duration Walk::pause() const {
  const bool turns = state == State::kWaiting ? first_layer == last_layer : layer == last_layer;
  return turns ? turn_pause : step_pause;
}

Walk* Walks::Arrive(uint64_t caller, int layer, int64_t rows, absl::Time now) {
  Walk* walk = FindAway(caller, layer, now);
  if (walk != nullptr) {
    Continue(*walk, layer, now);
  } else {
    if (walks_.size() == kMaxWalks) {
      const auto oldest = std::ranges::min_element(walks_, {}, [](const Walk& each) {
        return each.state == Walk::State::kAway ? each.left_at : absl::InfiniteFuture();
      });
      if (oldest->state != Walk::State::kAway) return nullptr;
      walks_.erase(oldest);
    }
    walk = &walks_.emplace_back(Walk{.caller = caller, .last_layer = layers_ - 1});
  }
  walk->state = Walk::State::kWaiting;
  walk->layer = layer;
  walk->rows = rows;
  return walk;
}

// The best is the oldest walk that is expected here, and the worst one that is expected elsewhere.
Walk* Walks::FindAway(uint64_t caller, int layer, absl::Time now) {
  Walk* best = nullptr;
  int best_rank = -1;
  for (Walk& walk : walks_) {
    if (walk.caller != caller || walk.state != Walk::State::kAway) continue;
    const bool due_here = walk.next_layer() == layer;
    const bool expected = walk.trusted() && now < walk.given_up_at;
    const int rank = (due_here ? 2 : 0) + (expected == due_here ? 1 : 0);
    // Among those that nobody expects, the latest is the likeliest.
    if (rank < best_rank || (rank == best_rank && (walk.left_at < best->left_at) != expected))
      continue;
    best = &walk;
    best_rank = rank;
  }
  return best;
}

void Walks::Continue(Walk& walk, int layer, absl::Time now) const {
  const bool turned = layer <= walk.layer;
  if (layer == walk.next_layer()) {
    ++walk.steps_as_expected;
  } else {
    walk.steps_as_expected = 0;
    walk.first_layer = turned ? layer : 0;
    walk.last_layer = turned ? walk.layer : layers_ - 1;
  }
  if (turned) walk.batches_held = 0;
  absl::Duration& mean = turned ? walk.turn_pause : walk.step_pause;
  const absl::Duration pause = now - walk.left_at;
  if (mean == absl::ZeroDuration() || pause < mean / kPausesRemembered / 2) {
    mean = pause;
  } else {
    // One long pause, as for a garbage collection, must not make it a slow caller.
    mean += (std::min(pause, 4 * mean) - mean) / kPausesRemembered;
  }
}

void Walks::Interrupt(uint64_t caller, int layer) {
  const auto walk = std::ranges::find_if(walks_, [&](const Walk& each) {
    return each.caller == caller && each.state == Walk::State::kAway && each.next_layer() == layer;
  });
  if (walk != walks_.end()) walks_.erase(walk);
}

void Walks::Drop(const Walk* walk) {
  walks_.remove_if([&](const Walk& each) { return &each == walk; });
}

void Walks::FinishBatch(absl::Span<Walk* const> answered, absl::Time now,
                        absl::Duration batch_time) {
  // After the clock has been set back, the estimate would never recover.
  if (batch_time > absl::ZeroDuration()) {
    lone_batch_time_ = std::min(batch_time, lone_batch_time_ * kLoneBatchTimeDrift);
  }
  for (Walk* walk : answered) {
    walk->state = Walk::State::kAway;
    walk->left_at = now;
    // To leave it behind costs at least a batch.
    walk->given_up_at = now + 2 * walk->pause() + lone_batch_time_;
  }
  // Every request looks through the walks.
  const absl::Time long_gone = now - kForgottenAfter;
  walks_.remove_if([&](const Walk& walk) {
    return walk.state == Walk::State::kAway && walk.given_up_at < long_gone;
  });
  ChooseLongestPause(now);
}

// A group moves at the pace of its slowest member, and each walk outside it costs the device a
// batch of its own. This finds the group that takes every walk one layer further in the least time.
void Walks::ChooseLongestPause(absl::Time now) {
  longest_pause_ = -absl::InfiniteDuration();
  if (lone_batch_time_ < kShortestBatchToShare) return;
  pauses_.clear();
  int longest_route = 0;
  for (const Walk& walk : walks_) {
    const bool gone = walk.state == Walk::State::kAway && now >= walk.given_up_at;
    if (!walk.trusted() || gone) continue;
    pauses_.push_back(walk.pause());
    longest_route = std::max(longest_route, walk.last_layer - walk.first_layer + 1);
  }
  std::ranges::sort(pauses_);
  absl::Duration best_saving;
  absl::Duration saved_batches;
  for (int joined = 1; joined < std::ssize(pauses_); ++joined) {
    // With more walks than layers, some share a batch in any case.
    if (joined < std::max(longest_route, 2)) saved_batches += lone_batch_time_;
    // The longest of several pauses is about twice their mean.
    if (const absl::Duration saving = saved_batches - 2 * pauses_[joined]; saving > best_saving) {
      best_saving = saving;
      longest_pause_ = pauses_[joined] + lone_batch_time_ / 2;
    }
  }
}

std::optional<absl::Time> Walks::HeldUntil(const Walk& held, absl::Time now) const {
  if (!IsWorthWaitingFor(held)) return std::nullopt;
  const int lowest_awaited = held.batches_held < layers_ ? 0 : held.layer;
  for (const Walk& walk : walks_) {
    const bool waiting = walk.state == Walk::State::kWaiting;
    const int position = waiting ? walk.layer : walk.next_layer();
    const bool behind = position < held.layer || (position == held.layer && !waiting);
    if (!behind || position < lowest_awaited || walk.last_layer < held.layer ||
        !AreCompanions(walk.rows, held.rows) || !IsWorthWaitingFor(walk)) {
      continue;
    }
    if (walk.state != Walk::State::kAway) return absl::InfiniteFuture();
    if (now < walk.given_up_at) return walk.given_up_at;
  }
  return std::nullopt;
}

absl::Time Walks::SmallerWalkDue(int64_t rows, absl::Time limit) const {
  absl::Time until = absl::InfinitePast();
  for (const Walk& walk : walks_) {
    if (walk.state == Walk::State::kAway && walk.trusted() && walk.rows < rows &&
        !AreCompanions(walk.rows, rows) && walk.left_at + walk.pause() < limit) {
      until = std::max(until, std::min(walk.given_up_at, limit));
    }
  }
  return until;
}

bool Walks::IsWorthWaitingFor(const Walk& walk) const {
  return walk.trusted() && walk.pause() <= longest_pause_;
}

}  // namespace glm_offload
