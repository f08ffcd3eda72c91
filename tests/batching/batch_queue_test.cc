#include "batching/batch_queue.h"

#include <algorithm>
#include <future>
#include <random>
#include <set>

#include "absl/strings/str_cat.h"
#include "tests/batching/held_backend.h"
#include "tests/status_matchers.h"

namespace glm_offload {
namespace {

using absl::StatusCode;
using testing::ElementsAre;

constexpr int kMaxRows = 10;

// Rows are one bf16 wide, and request N lives in the Nth stretch of one array.
class Queue : public testing::Test {
 protected:
  static constexpr int kStretch = 128;

  void Open(int in_flight = 1, int64_t min_rows_to_pipeline = 0, int64_t preferred_batch_rows = 0) {
    backend_.emplace(ExecutorInfo{.max_batches_in_flight = in_flight,
                                  .hints = {.min_rows_to_pipeline = min_rows_to_pipeline}});
    queue_ = BatchQueue::Create(*backend_, {.hidden = 1,
                                            .layers = {3, {kMaxRows, preferred_batch_rows}},
                                            .now = [this] { return At(ticks_); },
                                            .on_failure = [this](const auto&) { ++failures_; }})
                 .value();
  }
  void TearDown() override { backend_->AllowAll(); }

  absl::Time At(int ticks) const { return absl::UnixEpoch() + ticks * tick_; }

  // Requests are named a, b, c and so on.
  void Submit(int layer, int64_t rows, absl::Time deadline = absl::InfiniteFuture()) {
    std::byte* data = &memory_[outcomes_.size() * kStretch];
    auto promise = std::make_shared<std::promise<BatchQueue::Outcome>>();
    outcomes_.push_back(promise->get_future());
    queue_->Submit({'a' + outcomes_.size() - 1,
                    layer,
                    {data, data, rows},
                    deadline,
                    [promise](const auto& outcome) { promise->set_value(outcome); },
                    caller_,
                    may_block_});
  }
  void Cancel(int name) { queue_->Cancel(name, absl::CancelledError()); }
  const BatchQueue::Outcome& Await(int name) { return outcomes_[name - 'a'].get(); }
  bool IsDone(int name) {
    return outcomes_[name - 'a'].wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

  // Each batch as "LAYER: a3 b1".
  std::vector<std::string> Started(size_t count = 0) {
    std::vector<std::string> texts;
    for (const Batch& batch : backend_->AwaitStarted(count)) {
      std::string& text = texts.emplace_back(absl::StrCat(batch.layer, ":"));
      for (const RowSpan& span : batch.spans) {
        absl::StrAppend(&text, " ", std::string(1, 'a' + (span.input - memory_.data()) / kStretch),
                        span.rows);
      }
    }
    return texts;
  }

  std::vector<std::string> RunAll() {
    backend_->AllowAll();
    for (const auto& outcome : outcomes_) outcome.wait();
    return Started();
  }

  absl::Duration tick_ = absl::Seconds(1);
  uint64_t caller_ = 0;
  bool may_block_ = false;
  std::vector<std::byte> memory_ = std::vector<std::byte>(2000 * kStretch);
  std::vector<std::shared_future<BatchQueue::Outcome>> outcomes_;
  std::atomic<int> ticks_ = 0;
  std::atomic<int> failures_ = 0;
  std::optional<HeldExecutor> backend_;
  std::unique_ptr<BatchQueue> queue_;
};

TEST_F(Queue, StartsALoneRequestBeforeSubmitReturns) {
  Open();
  Submit(0, 1);
  EXPECT_THAT(Started(), ElementsAre("0: a1"));
}

TEST_F(Queue, MergesWhatQueuedMeanwhileByLayer) {
  Open();
  for (const int layer : {0, 1, 0, 1, 0}) Submit(layer, 2);
  EXPECT_THAT(RunAll(), ElementsAre("0: a2", "1: b2 d2", "0: c2 e2"));
  EXPECT_EQ(Await('d').largest_batch_rows, 4);
}

TEST_F(Queue, AnswersNoRowsWithoutTheDevice) {
  Open();
  Submit(0, 0);
  EXPECT_OK(Await('a').status);
  EXPECT_THAT(Started(), ElementsAre());
}

TEST_F(Queue, StartsABatchWhileAnotherIsOnTheDevice) {
  Open(/*in_flight=*/3);
  Submit(0, 45);
  EXPECT_THAT(Started(), ElementsAre("0: a10", "0: a10", "0: a10"));
}

TEST_F(Queue, FinishesABatchOnAThreadThatMayBlock) {
  Open();
  backend_->AllowAll();
  may_block_ = true;
  for (int name = 'a'; name <= 'z'; ++name) {
    Submit(0, 1);
    ASSERT_TRUE(IsDone(name));
  }
  // The queue's thread takes the later slices.
  Submit(0, 25);
  EXPECT_OK(Await('z' + 1).status);
}

// Two callers have taken turns on layer 0, with batches of 10 ticks and no pauses, for long enough
// to be known. The first has just been answered, and the second's request is h.
class QueueWithTwoLoops : public Queue {
 protected:
  QueueWithTwoLoops() {
    tick_ = absl::Milliseconds(1);  // The queue's thread sleeps by the real clock.
    Open(/*in_flight=*/1, /*min_rows_to_pipeline=*/0, /*preferred_batch_rows=*/5);
    Submit(0, 1);
    for (int name = 'a'; name < 'h'; ++name) {
      Started(name - 'a' + 1);
      caller_ = 1 - caller_;
      Submit(0, 1);
      ticks_ += 10;
      backend_->Allow(1);
      Await(name);
    }
    caller_ = 0;
  }
};

TEST_F(QueueWithTwoLoops, HoldsOneUntilTheOtherIsBack) {
  ticks_ += 9;
  Submit(0, 1);
  EXPECT_EQ(Started(8).back(), "0: h1 i1");
}

TEST_F(QueueWithTwoLoops, HoldsOneForNoLongerThanABatchTakes) {
  ticks_ += 10;
  EXPECT_EQ(Started(8).back(), "0: h1");
}

TEST_F(Queue, DropsACancelledRequestAtOnce) {
  Open();
  for (int i = 0; i < 3; ++i) Submit(0, 1);
  Cancel('b');
  ASSERT_TRUE(IsDone('b'));
  EXPECT_EQ(Await('b').status.code(), StatusCode::kCancelled);
  EXPECT_THAT(RunAll(), ElementsAre("0: a1", "0: c1"));
}

TEST_F(Queue, KeepsACancelledRequestsMemoryWhileTheDeviceHasIt) {
  Open();
  Submit(0, 30);
  Cancel('a');
  EXPECT_FALSE(IsDone('a'));
  EXPECT_THAT(RunAll(), ElementsAre("0: a10"));
  EXPECT_EQ(Await('a').status.code(), StatusCode::kCancelled);
}

TEST_F(Queue, NeverComputesPastADeadline) {
  Open();
  Submit(0, 1);
  Submit(0, 1, At(5));
  Submit(0, 1, At(5) + absl::Nanoseconds(1));
  ticks_ = 5;
  EXPECT_THAT(RunAll(), ElementsAre("0: a1", "0: c1"));
  EXPECT_EQ(Await('b').status.code(), StatusCode::kDeadlineExceeded);
}

TEST_F(Queue, TimesWaitingAndComputing) {
  Open();
  Submit(0, 1);
  Submit(0, 1);
  ticks_ = 3;
  backend_->Allow(1);
  Started(2);
  ticks_ = 10;
  RunAll();
  EXPECT_EQ(Await('b').queue_time, absl::Seconds(3));
  EXPECT_EQ(Await('b').compute_time, absl::Seconds(7));
}

TEST_F(Queue, FailsEverythingOnceTheDeviceHas) {
  Open(/*in_flight=*/2);
  for (const int rows : {1, 30, 1}) Submit(0, rows);
  backend_->FailWith(absl::InternalError("on fire"));
  RunAll();
  Submit(0, 1);
  for (const char name : {'a', 'b', 'c', 'd'}) {
    EXPECT_THAT(Await(name).status, FailsWith(StatusCode::kUnavailable, "on fire"));
  }
  EXPECT_EQ(failures_, 1);
}

TEST_F(Queue, AnswersWhatAHungDeviceHolds) {
  Open(/*in_flight=*/2);
  for (const int rows : {15, 30, 1}) Submit(0, rows);

  queue_->Abandon(absl::InternalError("hung"));
  for (const char name : {'a', 'b', 'c'}) {
    ASSERT_TRUE(IsDone(name));
    EXPECT_THAT(Await(name).status, FailsWith(StatusCode::kUnavailable, "hung"));
    EXPECT_EQ(Await(name).abandoned, name == 'a');
  }
  // A device that wakes up answers nobody twice.
  backend_->AllowAll();
  queue_.reset();
  EXPECT_EQ(failures_, 1);
}

// The model knows nothing of order: a request ends when it has no rows waiting or on the device.
TEST_F(Queue, EndsEachRequestWhenAndAsATrivialModelDoes) {
  struct Modelled {
    int64_t waiting;
    int deadline;
    bool on_device = false;
    StatusCode code = StatusCode::kOk;
  };
  std::vector<Modelled> model;
  const auto drop = [](Modelled& request, StatusCode code) {
    const bool running = request.on_device && code == StatusCode::kCancelled;
    if (std::exchange(request.waiting, 0) > 0 || running) request.code = code;
  };
  size_t batches = 0;
  const auto start_batch_if_idle = [&] {
    if (std::ranges::any_of(model, &Modelled::on_device)) return;
    for (Modelled& request : model) {
      if (request.deadline <= ticks_) drop(request, StatusCode::kDeadlineExceeded);
    }
    if (std::ranges::none_of(model, &Modelled::waiting)) return;
    const Batch batch = backend_->AwaitStarted(++batches).back();
    for (const RowSpan& span : batch.spans) {
      Modelled& request = model[(span.input - memory_.data()) / kStretch];
      ASSERT_LE(span.rows, request.waiting);
      request.waiting -= span.rows;
      request.on_device = true;
    }
  };

  Open();
  std::mt19937 random(11);
  for (int step = 0; step < 600; ++step) {
    const int action = model.empty() ? 0 : random() % 8;
    if (action < 3) {
      model.push_back({int64_t(random() % 25), ticks_ + int(random() % 6)});
      Submit(random() % 3, model.back().waiting, At(model.back().deadline));
    } else if (action == 3) {
      const int chosen = model.size() - 1 - random() % std::min<size_t>(model.size(), 4);
      drop(model[chosen], StatusCode::kCancelled);
      Cancel('a' + chosen);
    } else if (action == 4) {
      ++ticks_;
    } else if (std::ranges::any_of(model, &Modelled::on_device)) {
      for (Modelled& request : model) request.on_device = false;
      backend_->Allow(1);
      while (queue_->progress().finished < int64_t(batches)) std::this_thread::yield();
    }
    start_batch_if_idle();
    for (size_t i = 0; i < model.size(); ++i) {
      if (model[i].waiting > 0 || model[i].on_device) {
        ASSERT_FALSE(IsDone('a' + i)) << "step " << step;
      } else {
        ASSERT_EQ(Await('a' + i).status.code(), model[i].code) << "step " << step;
      }
    }
    ASSERT_EQ(backend_->AwaitStarted(0).size(), batches) << "step " << step;
  }
}

TEST_F(Queue, ComputesEachRowOnceAndInItsOwnLayerUnderRandomUse) {
  Open(/*in_flight=*/3, /*min_rows_to_pipeline=*/4);
  std::mt19937 random(7);
  std::vector<std::pair<int, int>> sent;
  std::set<size_t> cancelled;
  for (int request = 0; request < 2000; ++request) {
    const auto [layer, rows] =
        sent.emplace_back(random() % 3, random() % (random() % 4 == 0 ? 64 : 4));
    Submit(layer, rows);
    if (random() % 8 == 0) Cancel('a' + *cancelled.insert(random() % sent.size()).first);
    backend_->Allow(random() % 3);
  }
  RunAll();
  std::vector<int64_t> computed(sent.size());
  for (const Batch& batch : backend_->AwaitStarted(0)) {
    ASSERT_LE(batch.rows(), kMaxRows);
    for (const RowSpan& span : batch.spans) {
      const int64_t offset = span.input - memory_.data();
      ASSERT_EQ(batch.layer, sent[offset / kStretch].first);
      ASSERT_EQ(offset % kStretch, 2 * computed[offset / kStretch]);
      computed[offset / kStretch] += span.rows;
    }
  }
  for (size_t request = 0; request < sent.size(); ++request) {
    const bool ok = Await('a' + request).status.ok();
    ASSERT_TRUE(ok ? computed[request] == sent[request].second : cancelled.contains(request));
  }
}

}  // namespace
}  // namespace glm_offload
