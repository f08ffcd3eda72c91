// Decides which rows of which requests form the next batch. It knows sizes and times only: it reads
// no clock, starts no thread and touches no tensor.
//
// Requests take turns in the order of their arrival. A batch holds the rows of one layer, and a
// request that does not fit is sliced and goes to the back of the line. Short requests overtake
// the line, in batches that hold no slice of a long one. A request that Walks holds back for
// another caller is passed over.
#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/time/time.h"
#include "batching/walks.h"

namespace glm_offload {

using RequestId = uint64_t;

// Not thread-safe.
class BatchScheduler {
 public:
  // A request is short if this many of its size fit in a batch.
  static constexpr int kShortRequestsPerBatch = 4;
  // The request at the front of the line lets all short requests go that are waiting when it gets
  // there, and then this many batches of later ones. A large request goes on letting them go, and
  // waits for them, for as long as its own batch takes. So prefill and decoding each get half.
  static constexpr int kMaxOvertakingBatches = 8;

  struct LayerLimits {
    int64_t max_batch_rows = 0;
    int64_t preferred_batch_rows = 0;  // As in SchedulerHints.
  };
  struct Options {
    std::vector<LayerLimits> layers;
    int max_batches_in_flight = 1;
    int64_t min_rows_to_pipeline = 0;  // As in SchedulerHints.
  };

  struct Request {
    RequestId id = 0;  // No waiting or running request has it.
    int layer = 0;
    int64_t rows = 0;  // Positive.
    absl::Time deadline = absl::InfiniteFuture();
    uint64_t caller = 0;  // The same for all requests of a front end.
  };

  struct Slice {
    RequestId request = 0;
    int64_t first_row = 0;
    int64_t rows = 0;
  };
  struct Plan {
    int layer = 0;
    std::vector<Slice> slices;
  };

  explicit BatchScheduler(Options options)
      : options_(std::move(options)), walks_(std::ssize(options_.layers)) {}

  void Add(const Request& request, absl::Time now);

  // Drops the request's rows that have not started, if there are any.
  void Remove(RequestId id);
  bool IsWaiting(RequestId id) const { return by_id_.contains(id); }

  // Whether the device could take a batch. If so, call RemoveExpired and then StartBatch.
  bool HasWorkAndRoom() const;
  std::vector<RequestId> RemoveExpired(absl::Time now);
  // Nothing if no batch should start yet.
  std::optional<Plan> StartBatch(absl::Time now);
  // When to call StartBatch again if nothing else happens.
  absl::Time delayed_until() const {
    return HasWorkAndRoom() ? delayed_until_ : absl::InfiniteFuture();
  }

  // The oldest batch in flight has had the device to itself for `batch_time`.
  void FinishBatch(absl::Time now, absl::Duration batch_time);

 private:
  struct Waiting : Request {  // Its rows are those that have not started.
    uint64_t arrival = 0;     // Counts up.
    int64_t next_row = 0;
    Walk* walk = nullptr;
    bool held = false;  // During StartBatch.
  };
  using Line = std::list<Waiting>;

  // What has happened since the request at the front got there.
  struct FrontWait {
    RequestId request = 0;
    uint64_t first_later_arrival = 0;
    absl::Time yields_until;
    int overtaking_batches = 0;
  };

  struct InFlight {
    bool large = false;  // Its first request has more than kCompanionRows.
    int64_t rows = 0;
    std::vector<Walk*> walks;
  };

  bool IsShort(const Request& request) const;
  // Returns the first request that is not held.
  Line::iterator MarkHeld(absl::Time now);
  void NoteFront(const Waiting& front, absl::Time now);
  std::optional<Line::iterator> ChooseShortRequest(absl::Time now);
  bool CameLater(const Waiting& request) const;
  Plan PlanShortRequests(Line::iterator first);
  Plan PlanTurnOf(Line::iterator front);
  // Moves as many of the request's rows into `plan` as `room` allows.
  void Take(Line::iterator request, int64_t& room, Plan& plan);
  Line::iterator Erase(Line::iterator request);

  const Options options_;
  Walks walks_;
  Line line_;
  absl::flat_hash_map<RequestId, Line::iterator> by_id_;
  int64_t waiting_rows_ = 0;
  std::vector<int64_t> waiting_rows_by_layer_ = std::vector<int64_t>(options_.layers.size());
  uint64_t arrivals_ = 0;
  std::deque<InFlight> in_flight_;
  std::optional<FrontWait> front_wait_;
  absl::Time delayed_until_ = absl::InfiniteFuture();
  // Of the last large batch.
  absl::Duration large_batch_time_;
  int64_t large_batch_rows_ = 1;
};

}  // namespace glm_offload
