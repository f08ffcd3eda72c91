#include "batching/batch_scheduler.h"

#include <gmock/gmock.h>

#include <map>
#include <random>

#include "absl/strings/str_cat.h"

namespace glm_offload {
namespace {

using testing::ElementsAre;

constexpr int kMaxRows = 12;  // So up to 3 rows are short.
const std::vector<BatchScheduler::LayerLimits> kLimits(16, {kMaxRows});
constexpr absl::Duration kTick = absl::Nanoseconds(1);

// Requests are named a, b, c and so on, and a batch reads "LAYER: a3 b1".
class Scheduler : public testing::Test {
 protected:
  void Add(int layer, int64_t rows, absl::Time deadline = absl::InfiniteFuture()) {
    scheduler_->Add({next_id_++, layer, rows, deadline}, now_);
  }
  bool ShouldStart() const { return scheduler_->HasWorkAndRoom(); }
  std::string Start() {
    const BatchScheduler::Plan plan = scheduler_->StartBatch(now_).value();
    std::string text = absl::StrCat(plan.layer, ":");
    for (const BatchScheduler::Slice& slice : plan.slices) {
      absl::StrAppend(&text, " ", std::string(1, slice.request), slice.rows);
    }
    return text;
  }
  void Finish() { scheduler_->FinishBatch(now_, absl::ZeroDuration()); }
  std::vector<std::string> RunAll() {
    std::vector<std::string> batches;
    for (; ShouldStart(); Finish()) batches.push_back(Start());
    return batches;
  }

  std::optional<BatchScheduler> scheduler_{BatchScheduler::Options{kLimits}};
  RequestId next_id_ = 'a';
  absl::Time now_ = absl::UnixEpoch();
};

TEST_F(Scheduler, MergesRequestsByLayer) {
  for (const int layer : {1, 0, 1, 0}) Add(layer, 2);
  EXPECT_THAT(RunAll(), ElementsAre("1: a2 c2", "0: b2 d2"));
}

TEST_F(Scheduler, FillsABatchWithASliceOfTheNextRequest) {
  Add(0, 8);
  Add(0, 8);
  EXPECT_THAT(RunAll(), ElementsAre("0: a8 b4", "0: b4"));
}

TEST_F(Scheduler, LetsLongRequestsTakeTurns) {
  Add(0, 36);
  Add(1, 24);
  EXPECT_THAT(RunAll(), ElementsAre("0: a12", "1: b12", "0: a12", "1: b12", "0: a12"));
}

TEST_F(Scheduler, RunsShortRequestsToAnyNumberOfLayersBeforeTheNextSlice) {
  Add(0, 24);
  EXPECT_EQ(Start(), "0: a12");
  constexpr int kLayers = 2 * BatchScheduler::kMaxOvertakingBatches;
  for (int layer = 0; layer < kLayers; ++layer) Add(layer, 1);
  Finish();
  const std::vector<std::string> batches = RunAll();
  ASSERT_EQ(batches.size(), kLayers + 1);
  EXPECT_EQ(batches.front(), "0: b1");
  EXPECT_EQ(batches.back(), "0: a12");
}

TEST_F(Scheduler, RunsTheShortestFirst) {
  Add(0, 3);
  Add(1, 2);
  Add(2, 1);
  EXPECT_THAT(RunAll(), ElementsAre("2: c1", "1: b2", "0: a3"));
}

TEST_F(Scheduler, MergesChunksUpToTheirLayersLimitAndLetsATokenPassThem) {
  scheduler_.emplace(BatchScheduler::Options{{{128}, {512}}});
  for (int chunk = 0; chunk < 5; ++chunk) Add(1, 128);
  Add(0, 256);
  Add(1, 1);
  Add(1, 8);
  EXPECT_THAT(RunAll(),
              ElementsAre("1: g1 h8", "1: a128 b128 c128 d128", "1: e128", "0: f128", "0: f128"));
}

TEST_F(Scheduler, GivesALongRequestItsTurnAmongEndlessShortOnes) {
  Add(0, 24);
  Add(1, 1);
  for (int batch = 0; batch <= BatchScheduler::kMaxOvertakingBatches; ++batch) {
    EXPECT_THAT(Start(), testing::StartsWith("1:")) << batch;
    Add(1, 1);
    Finish();
  }
  EXPECT_EQ(Start(), "0: a12");
}

TEST_F(Scheduler, PipelinesBatchesOnlyWhenEnoughRowsWait) {
  scheduler_.emplace(
      BatchScheduler::Options{kLimits, /*max_batches_in_flight=*/2, /*min_rows_to_pipeline=*/4});
  Add(0, 1);
  EXPECT_EQ(Start(), "0: a1");
  Add(0, 3);
  EXPECT_FALSE(ShouldStart());
  Add(0, 1);
  EXPECT_EQ(Start(), "0: c1 b3");
  Add(0, 12);
  EXPECT_FALSE(ShouldStart());
  Finish();
  EXPECT_EQ(Start(), "0: d12");
}

TEST_F(Scheduler, DropsARequestAtItsDeadlineAndNoEarlier) {
  Add(0, 1, now_ + kTick);
  EXPECT_THAT(scheduler_->RemoveExpired(now_), ElementsAre());
  EXPECT_THAT(scheduler_->RemoveExpired(now_ + kTick), ElementsAre('a'));
  EXPECT_FALSE(ShouldStart());
}

TEST_F(Scheduler, PlansEachRowOnceInOrderAndStarvesNoRequestUnderRandomUse) {
  struct Expected {
    int layer;
    int64_t rows;
    int64_t next_row = 0;
    int batches_waited = 0;
  };
  constexpr size_t kMostWaiting = 10;
  std::map<RequestId, Expected> waiting;
  std::mt19937 random(5);
  for (int step = 0; step < 20000; ++step) {
    while (waiting.size() < 2 || (waiting.size() < kMostWaiting && random() % 3 != 0)) {
      const Expected request{int(random() % 4), 1 + int64_t(random() % (random() % 8 ? 3 : 40))};
      waiting.emplace(next_id_, request);
      Add(request.layer, request.rows);
    }
    if (random() % 50 == 0) scheduler_->Remove(waiting.extract(waiting.rbegin()->first).key());
    ASSERT_TRUE(ShouldStart());
    const BatchScheduler::Plan plan = scheduler_->StartBatch(now_).value();
    Finish();
    int64_t rows = 0;
    for (const BatchScheduler::Slice& slice : plan.slices) {
      Expected& request = waiting.at(slice.request);
      ASSERT_EQ(plan.layer, request.layer);
      ASSERT_EQ(slice.first_row, request.next_row);
      rows += slice.rows;
      request.batches_waited = 0;
      if ((request.next_row += slice.rows) == request.rows) waiting.erase(slice.request);
    }
    ASSERT_TRUE(rows >= 1 && rows <= kMaxRows) << rows;
    for (auto& [id, request] : waiting) {
      ASSERT_TRUE(scheduler_->IsWaiting(id));
      // Each request ahead of it may let all the others go, and then the later ones.
      ASSERT_LE(++request.batches_waited,
                kMostWaiting * (kMostWaiting + BatchScheduler::kMaxOvertakingBatches));
    }
  }
}

}  // namespace
}  // namespace glm_offload
