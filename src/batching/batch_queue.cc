#include "batching/batch_queue.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/thread.h"

namespace glm_offload {

absl::StatusOr<std::unique_ptr<BatchQueue>> BatchQueue::Create(Executor& executor,
                                                               Options options) {
  std::unique_ptr<BatchQueue> queue(new BatchQueue(executor, std::move(options)));
  ASSIGN_OR_RETURN(queue->thread_, StartThread("batch queue", [&self = *queue] { self.Run(); }));
  return queue;
}

BatchQueue::BatchQueue(Executor& executor, Options options)
    : executor_(executor),
      options_(std::move(options)),
      scheduler_({options_.layers, executor.info().max_batches_in_flight,
                  executor.info().hints.min_rows_to_pipeline}) {}

BatchQueue::~BatchQueue() {
  mutex_.Lock();
  stopping_ = true;
  RefuseFromNowOn(absl::UnavailableError("the server is shutting down"));
  UnlockAndCallBack();
}

void BatchQueue::Submit(Request request) {
  Job job{.request = std::move(request), .submitted = options_.now()};
  const RequestId id = job.request.id;
  mutex_.Lock();
  if (!refusal_.ok() || job.request.rows.rows == 0) {
    job.outcome.status = refusal_;
    ended_.push_back(std::move(job));
  } else {
    const Request& added = job.request;
    scheduler_.Add({id, added.layer, added.rows.rows, added.deadline, added.caller}, job.submitted);
    const bool may_block = added.may_block;
    jobs_.emplace(id, std::move(job));
    StartBatches();
    if (may_block && ended_.empty() && CanFinishBatch() && running_.size() == 1 &&
        std::ranges::count(running_.front().requests, id) > 0) {
      FinishOldestBatch();
      StartBatches();
    }
  }
  UnlockAndCallBack();
}

void BatchQueue::Cancel(RequestId id, const absl::Status& reason) {
  mutex_.Lock();
  Withdraw(id, reason);
  UnlockAndCallBack();
}

BatchQueue::Progress BatchQueue::progress() {
  const MutexLock lock(mutex_);
  return {!running_.empty(), finished_batches_};
}

void BatchQueue::Abandon(const absl::Status& reason) {
  mutex_.Lock();
  Fail(reason);
  // Only requests with rows on the device are left.
  for (auto& [id, job] : std::exchange(jobs_, {})) {
    job.outcome.status = refusal_;
    job.outcome.abandoned = true;
    abandoned_.push_back(job.request);
    ended_.push_back(std::move(job));
  }
  for (RunningBatch& running : running_) running.requests.clear();
  UnlockAndCallBack();
}

void BatchQueue::StartBatches() {
  if (std::exchange(starting_, true)) return;
  // A batch that failed to start leaves the executor unusable.
  while (running_.empty() || running_.back().start_status == absl::OkStatus()) {
    if (!scheduler_.HasWorkAndRoom()) break;
    const absl::Time now = options_.now();
    for (const RequestId id : scheduler_.RemoveExpired(now)) {
      Withdraw(id, absl::DeadlineExceededError("the deadline passed in the queue"));
    }
    const std::optional<BatchScheduler::Plan> plan = scheduler_.StartBatch(now);
    if (!plan) break;
    // It is listed before it starts, since starting it may be what hangs.
    RunningBatch& running = AddRunningBatch(*plan, now);
    UnlockAndWake();
    absl::Status status = executor_.Start(running.batch);
    mutex_.Lock();
    running.start_status = std::move(status);
  }
  starting_ = false;
}

BatchQueue::RunningBatch& BatchQueue::AddRunningBatch(const BatchScheduler::Plan& plan,
                                                      absl::Time now) {
  RunningBatch& running = running_.emplace_back(RunningBatch{{plan.layer}, {}, now});
  for (const BatchScheduler::Slice& slice : plan.slices) {
    Job& job = jobs_.at(slice.request);
    running.batch.spans.push_back(
        job.request.rows.Subspan(slice.first_row, slice.rows, options_.hidden));
    running.requests.push_back(slice.request);
    ++job.slices_on_device;
    job.started = job.started.value_or(now);
    job.outcome.queue_time = *job.started - job.submitted;
  }
  return running;
}

bool BatchQueue::CanFinishBatch() const {
  return !finishing_ && !running_.empty() && running_.front().start_status;
}

void BatchQueue::FinishOldestBatch() {
  finishing_ = true;
  RunningBatch& running = running_.front();
  absl::Status status = running.start_status.value_or(absl::OkStatus());
  mutex_.Unlock();
  if (status.ok()) status = executor_.Finish(running.batch);
  const absl::Time now = options_.now();
  const BatchTimes times{now - running.started, now - std::max(running.started, last_finish_)};
  last_finish_ = now;
  if (status.ok()) options_.on_batch(running.batch, times);
  mutex_.Lock();

  if (!status.ok()) Fail(status);
  const int64_t batch_rows = running.batch.rows();
  for (size_t i = 0; i < running.requests.size(); ++i) {
    Job& job = jobs_.at(running.requests[i]);
    Outcome& outcome = job.outcome;
    outcome.compute_time = now - job.started.value_or(now);
    outcome.largest_batch_rows = std::max(outcome.largest_batch_rows, batch_rows);
    if (failed_) outcome.status.Update(refusal_);
    if (running.batch.spans[i].overflowed_f16) {
      outcome.status.Update(absl::OutOfRangeError(
          "a result exceeds 65504, the largest fp16 value; send DTYPE_BF16 or DTYPE_F32"));
    }
    --job.slices_on_device;
    EndIfComplete(job);
  }
  running_.pop_front();
  ++finished_batches_;
  scheduler_.FinishBatch(now, times.own);
  finishing_ = false;
}

void BatchQueue::Withdraw(RequestId id, const absl::Status& status) {
  const auto found = jobs_.find(id);
  if (found == jobs_.end()) return;
  scheduler_.Remove(id);
  found->second.outcome.status.Update(status);
  EndIfComplete(found->second);
}

void BatchQueue::EndIfComplete(Job& job) {
  const RequestId id = job.request.id;
  if (job.slices_on_device > 0 || scheduler_.IsWaiting(id)) return;
  if (!job.started) job.outcome.queue_time = options_.now() - job.submitted;
  ended_.push_back(std::move(job));
  jobs_.erase(id);
}

void BatchQueue::RefuseFromNowOn(const absl::Status& status) {
  refusal_.Update(status);
  for (const RequestId id : scheduler_.RemoveExpired(absl::InfiniteFuture())) {
    Withdraw(id, refusal_);
  }
}

void BatchQueue::Fail(const absl::Status& error) {
  const absl::Status failure =
      absl::UnavailableError(absl::StrCat("the device failed: ", error.message()));
  RefuseFromNowOn(failure);
  if (std::exchange(failed_, true)) return;
  mutex_.Unlock();
  options_.on_failure(failure);
  mutex_.Lock();
}

void BatchQueue::UnlockAndWake() {
  // Woken any earlier, the thread would only block again, on the mutex.
  const bool wake = sleeps_until_ != absl::InfinitePast() &&
                    (stopping_ || CanFinishBatch() || scheduler_.delayed_until() < sleeps_until_);
  if (wake) sleeps_until_ = absl::InfinitePast();
  mutex_.Unlock();
  if (wake) has_work_.Signal();
}

void BatchQueue::UnlockAndCallBack() {
  std::vector<Job> ended = std::exchange(ended_, {});
  UnlockAndWake();
  for (Job& job : ended) std::exchange(job.request.done, nullptr)(job.outcome);
}

void BatchQueue::Run() {
  mutex_.Lock();
  while (!stopping_ || !running_.empty()) {
    // The device gets its next batch before anyone gets a reply.
    StartBatches();
    if (!ended_.empty()) {
      UnlockAndCallBack();
      mutex_.Lock();
    } else if (CanFinishBatch()) {
      FinishOldestBatch();
    } else if (!stopping_ || !running_.empty()) {
      // A thread that is starting batches wakes this one afterwards.
      sleeps_until_ = starting_ ? absl::InfiniteFuture() : scheduler_.delayed_until();
      has_work_.WaitUntil(mutex_, absl::Now() + (sleeps_until_ - options_.now()));
      sleeps_until_ = absl::InfinitePast();
    }
  }
  UnlockAndCallBack();
}

}  // namespace glm_offload
