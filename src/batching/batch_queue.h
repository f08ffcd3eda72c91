// Runs the batches that a BatchScheduler plans, and tells each request how it ended.
//
// A request that finds the device idle starts at once, on the thread that submits it. That thread
// may also finish it. Otherwise one thread of the queue waits for batches to finish, starts the
// next ones and calls back.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "backend/executor.h"
#include "base/mutex.h"
#include "batching/batch_scheduler.h"

namespace glm_offload {

// Thread-safe.
class BatchQueue {
 public:
  struct Outcome {
    absl::Status status;
    absl::Duration queue_time;
    absl::Duration compute_time;
    int64_t largest_batch_rows = 0;  // 0 if none of the rows reached the device.
    // The device may still touch the rows. The queue keeps `done`, and so what it holds.
    bool abandoned = false;
  };

  struct Request {
    RequestId id = 0;  // No other unfinished request has it.
    int layer = 0;     // A position in Model::layers.
    RowSpan rows;
    absl::Time deadline = absl::InfiniteFuture();
    // Called exactly once, on any thread, when the device no longer touches the rows or they are
    // abandoned.
    std::function<void(const Outcome&)> done;
    uint64_t caller = 0;  // The same for all requests of a front end.
    // Submit may wait for the request's batch, which saves waking two threads.
    bool may_block = false;
  };

  struct BatchTimes {
    absl::Duration whole;
    absl::Duration own;  // After the batch before it had finished.
  };

  struct Options {
    int64_t hidden = 0;
    std::vector<BatchScheduler::LayerLimits> layers;
    std::function<absl::Time()> now = absl::Now;
    // Called before the batch's requests are done.
    std::function<void(const Batch&, const BatchTimes&)> on_batch = [](const auto&...) {};
    // Called once, with the first failure. From then on every request is UNAVAILABLE.
    std::function<void(const absl::Status&)> on_failure = [](const absl::Status&) {};
  };

  static absl::StatusOr<std::unique_ptr<BatchQueue>> Create(Executor& executor, Options options);
  // Waits for the batches on the device. Requests that need more get UNAVAILABLE.
  ~BatchQueue();

  void Submit(Request request) ABSL_LOCKS_EXCLUDED(mutex_);

  // The request ends with `reason` as soon as none of its rows is on the device. Does nothing if
  // it has already ended.
  void Cancel(RequestId id, const absl::Status& reason) ABSL_LOCKS_EXCLUDED(mutex_);

  struct Progress {
    bool busy = false;
    int64_t finished = 0;  // Batches.
  };
  Progress progress() ABSL_LOCKS_EXCLUDED(mutex_);

  // Fails like an error of the executor, without waiting for the batches on the device.
  void Abandon(const absl::Status& reason) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Job {
    Request request;
    absl::Time submitted;
    std::optional<absl::Time> started;
    int slices_on_device = 0;
    Outcome outcome;
  };

  struct RunningBatch {
    Batch batch;
    std::vector<RequestId> requests;  // One for each span.
    absl::Time started;
    std::optional<absl::Status> start_status;  // Once Executor::Start has returned.
  };

  BatchQueue(Executor& executor, Options options);

  // These three release the mutex for a while.
  void StartBatches() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FinishOldestBatch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Fail(const absl::Status& error) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  RunningBatch& AddRunningBatch(const BatchScheduler::Plan& plan, absl::Time now)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool CanFinishBatch() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Withdraw(RequestId id, const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EndIfComplete(Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RefuseFromNowOn(const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void UnlockAndWake() ABSL_UNLOCK_FUNCTION(mutex_);
  void UnlockAndCallBack() ABSL_UNLOCK_FUNCTION(mutex_);
  void Run() ABSL_LOCKS_EXCLUDED(mutex_);

  Executor& executor_;
  const Options options_;

  Mutex mutex_;
  CondVar has_work_;
  BatchScheduler scheduler_ ABSL_GUARDED_BY(mutex_);
  absl::node_hash_map<RequestId, Job> jobs_ ABSL_GUARDED_BY(mutex_);
  std::deque<RunningBatch> running_ ABSL_GUARDED_BY(mutex_);
  std::vector<Job> ended_ ABSL_GUARDED_BY(mutex_);  // Not yet called back.
  std::vector<Request> abandoned_ ABSL_GUARDED_BY(mutex_);
  int64_t finished_batches_ ABSL_GUARDED_BY(mutex_) = 0;
  bool starting_ ABSL_GUARDED_BY(mutex_) = false;   // A thread is inside StartBatches.
  bool finishing_ ABSL_GUARDED_BY(mutex_) = false;  // A thread is inside FinishOldestBatch.
  // When thread_ will wake by itself. The infinite past unless it sleeps.
  absl::Time sleeps_until_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  absl::Status refusal_ ABSL_GUARDED_BY(mutex_);
  bool failed_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  absl::Time last_finish_ = absl::InfinitePast();  // Only the thread that is finishing uses it.
  std::jthread thread_;
};

}  // namespace glm_offload
