// Front ends that walk through the layers, on a simulated clock.
#include <gmock/gmock.h>

#include <cmath>
#include <map>
#include <random>

#include "batching/batch_scheduler.h"

namespace glm_offload {
namespace {

// Times are in ms, and follow those in docs/performance.md.
struct Device {
  BatchScheduler::LayerLimits limits;
  int batches_in_flight;
  double (*batch_time)(double rows);
};
const Device kCpu = {{128, 48}, 1, [](double rows) { return std::max(8.2, 0.39 * rows); }};
const Device kGpu = {{2048, 128}, 3, [](double rows) { return std::max(0.15, 0.0009 * rows); }};
// A batch reads the shared expert, and each of the 128 others that a row chose among its 8.
const Device kCpuExperts = {{2048, 768}, 1, [](double rows) {
                              const double read = 1 + 128 * (1 - std::pow(1 - 8. / 128, rows));
                              return std::max(0.65 * read, 0.4 * rows);
                            }};

struct FrontEnd {
  double least_pause = 0.2;
  double most_pause = 2;
  int64_t rows = 1;
  int first_layer = 0;
  int last_layer = -1;    // By default the device's last.
  double turn_pause = 0;  // More, after the last layer.
  double starts_at = 0;
  double vanishes_at = INFINITY;
  bool jumps = false;  // To any layer.

  int layer = 0;
  int64_t rows_left = 0;
  double called_at = 0;
  // Measured.
  int64_t calls = 0;
  double longest_wait = 0;
};

struct Simulation {
  Device device;
  int layers = 24;
  std::vector<FrontEnd> front_ends;
  bool one_connection = false;
  uint32_t seed = 1;

  // Measured, after the first fifth of the time.
  double mean_batch = 0;
  double calls_per_ms = 0;

  Simulation& Run(double duration) {
    std::mt19937 random(seed);
    const auto at = [](double ms) { return absl::UnixEpoch() + absl::Milliseconds(ms); };
    BatchScheduler scheduler({std::vector(layers, device.limits), device.batches_in_flight, 65});
    std::multimap<double, RequestId> arrivals;
    for (RequestId id = 0; id < front_ends.size(); ++id) {
      FrontEnd& each = front_ends[id];
      if (each.last_layer < 0) each.last_layer = layers - 1;
      each.layer = each.first_layer + random() % (each.last_layer - each.first_layer + 1);
      arrivals.emplace(each.starts_at, id);
    }
    struct Running {
      BatchScheduler::Plan plan;
      double time;
      double end;
    };
    std::deque<Running> running;
    int64_t batches = 0;
    int64_t calls = 0;
    for (double now = 0; now < duration;) {
      for (; !arrivals.empty() && arrivals.begin()->first <= now;
           arrivals.erase(arrivals.begin())) {
        const RequestId id = arrivals.begin()->second;
        FrontEnd& each = front_ends[id];
        each.rows_left = each.rows;
        each.called_at = now;
        scheduler.Add(
            {.id = id, .layer = each.layer, .rows = each.rows, .caller = one_connection ? 0 : id},
            at(now));
      }
      if (!running.empty() && running.front().end <= now) {
        const bool measured = now > duration / 5;
        batches += measured ? 1 : 0;
        scheduler.FinishBatch(at(now), absl::Milliseconds(running.front().time));
        for (const BatchScheduler::Slice& slice : running.front().plan.slices) {
          FrontEnd& each = front_ends[slice.request];
          if ((each.rows_left -= slice.rows) > 0) continue;
          calls += measured ? 1 : 0;
          each.calls += measured ? 1 : 0;
          each.longest_wait = std::max(each.longest_wait, now - each.called_at);
          double pause = std::uniform_real_distribution(each.least_pause, each.most_pause)(random);
          if (each.layer++ == each.last_layer) {
            each.layer = each.first_layer;
            pause += each.turn_pause;
          }
          if (each.jumps) each.layer = random() % layers;
          if (now < each.vanishes_at) arrivals.emplace(now + pause, slice.request);
        }
        running.pop_front();
      }
      while (const std::optional<BatchScheduler::Plan> plan = scheduler.StartBatch(at(now))) {
        int64_t rows = 0;
        for (const BatchScheduler::Slice& slice : plan->slices) rows += slice.rows;
        const double time = device.batch_time(rows);
        running.push_back({*plan, time, (running.empty() ? now : running.back().end) + time});
      }
      now = std::min(
          {duration, arrivals.empty() ? duration : arrivals.begin()->first,
           running.empty() ? duration : running.front().end,
           absl::ToDoubleMilliseconds(scheduler.delayed_until() - absl::UnixEpoch()) + 1e-6});
    }
    for (FrontEnd& each : front_ends) {
      if (each.rows_left > 0)
        each.longest_wait = std::max(each.longest_wait, duration - each.called_at);
    }
    mean_batch = static_cast<double>(calls) / batches;
    calls_per_ms = calls / (duration * 4 / 5);
    return *this;
  }
};

std::vector<FrontEnd> Many(int count, const FrontEnd& each = {}) {
  return std::vector(count, each);
}

// Long enough for 30 passes.
double Passes(const Device& device, int layers, int rows = 1) {
  return 30 * layers * (device.batch_time(rows) + 2);
}

TEST(FrontEnds, EightShareTheirBatchesFromAnyStart) {
  for (const auto& [device, each] :
       {std::pair(kCpu, FrontEnd{}), {kCpu, {.turn_pause = 30}}, {kGpu, {0.2, 0.4}}}) {
    for (const int layers : {24, 61}) {
      const double time = Passes(device, layers);
      const double alone = Simulation{device, layers, {each}}.Run(time).calls_per_ms;
      for (uint32_t seed = 0; seed < 6; ++seed) {
        SCOPED_TRACE(testing::Message() << layers << " layers, seed " << seed << ", " << alone);
        Simulation eight{device, layers, Many(8, each), /*one_connection=*/seed % 2 == 1, seed};
        EXPECT_GT(eight.Run(time).mean_batch, 7);
        EXPECT_GT(eight.calls_per_ms / alone, 6);
      }
    }
  }
}

TEST(FrontEnds, ThirtyTwoDoubleTheRateOfExpertLayers) {
  const double time = Passes(kCpuExperts, 45, 32);
  const double alone = Simulation{kCpuExperts, 45, Many(1)}.Run(time).calls_per_ms;
  for (const bool one_connection : {false, true}) {
    Simulation all{kCpuExperts, 45, Many(32), one_connection};
    EXPECT_GT(all.Run(time).calls_per_ms / alone, 2.7);
  }
}

// On a GPU with long pauses the device is often idle, and a group would wait for its slowest.
TEST(FrontEnds, NeverDoMuchWorseThanInTheOrderOfArrival) {
  for (const Device& device : {kCpu, kGpu}) {
    Device unscheduled = device;
    unscheduled.limits.preferred_batch_rows = 0;
    for (const int layers : {1, 3, 24}) {
      for (const int count : {2, 4, 8, 40}) {
        for (const FrontEnd& each :
             {FrontEnd{}, {0.05, 0.1}, {1, 30}, {.turn_pause = 50}, {.jumps = true}}) {
          const auto rate = [&](const Device& which) {
            return Simulation{which, layers, Many(count, each)}
                .Run(Passes(device, 24) / 4)
                .calls_per_ms;
          };
          EXPECT_GT(rate(device) / rate(unscheduled), 0.85)
              << count << " on " << layers << " layers of " << device.batch_time(1)
              << " ms, pausing " << each.most_pause << " and " << each.turn_pause << each.jumps;
        }
      }
    }
  }
}

TEST(FrontEnds, ALoneOneNeverWaits) {
  for (const FrontEnd& each : {FrontEnd{}, {.last_layer = 0}, {.rows = 40}, {.jumps = true}}) {
    EXPECT_NEAR((Simulation{kCpu, 24, {each}}.Run(5000).front_ends[0].longest_wait),
                kCpu.batch_time(each.rows), 1e-6);
  }
}

TEST(FrontEnds, OneThatVanishesCostsTheOthersOneWait) {
  Simulation staying{kCpu, 24, Many(8)};
  Simulation losing = staying;
  losing.front_ends[7].vanishes_at = 3000;
  EXPECT_NEAR(losing.Run(10000).front_ends[0].calls, staying.Run(10000).front_ends[0].calls, 5);
}

TEST(FrontEnds, OneThatIsSlowOrUnpredictableTravelsAlone) {
  for (const FrontEnd& odd : {FrontEnd{40, 60}, {.jumps = true}}) {
    Simulation all{kCpu, 24, Many(8)};
    all.front_ends[7] = odd;
    // Its own batch, and the one before it.
    const double step = 2 * kCpu.batch_time(1);
    EXPECT_GT(all.Run(10000).front_ends[0].calls, 8000 / (step + 2));
    EXPECT_GT(all.front_ends[7].calls, 8000 / (step + odd.most_pause + 2));
  }
}

TEST(FrontEnds, PipelineStagesFormAGroupEach) {
  Simulation all{kCpu, 24, Many(4, {.last_layer = 11})};
  all.front_ends.resize(8, {.first_layer = 12});
  EXPECT_GT(all.Run(10000).mean_batch, 3.9);
  EXPECT_NEAR(all.front_ends[0].calls, all.front_ends[7].calls, 30);
}

TEST(FrontEnds, EndlessNewcomersAtMostHalveTheSpeedOfOneThatStays) {
  Simulation all{kCpu, 24, Many(1)};
  for (int newcomer = 0; newcomer < 133; ++newcomer) {
    const double start = 150.0 * newcomer;
    all.front_ends.push_back({.starts_at = start, .vanishes_at = start + 400});
  }
  const double step = kCpu.batch_time(1) + 2;
  EXPECT_GT(all.Run(20000).front_ends[0].calls, 16000 / (2.5 * step));
  for (const FrontEnd& each : all.front_ends) EXPECT_LT(each.longest_wait, (24 + 6) * step);
}

TEST(FrontEnds, PrefillAndDecodingEachKeepAboutHalfOfTheirSpeed) {
  for (const auto& [device, rows] :
       {std::pair(kCpu, 2048), {kCpuExperts, 4096}, {kCpuExperts, 400}, {kGpu, 8192}}) {
    const FrontEnd decoding{0.2, 0.4};
    const FrontEnd prefill{.rows = rows};
    const double time = 300 * device.batch_time(rows);
    const auto calls = [&](std::vector<FrontEnd> front_ends, int which) -> double {
      return Simulation{device, 24, std::move(front_ends)}.Run(time).front_ends[which].calls;
    };
    std::vector<FrontEnd> all = Many(4, decoding);
    const double without_prefill = calls(all, 0);
    all.push_back(prefill);
    EXPECT_GT(calls(all, 0) / without_prefill, 0.4) << rows;
    EXPECT_GT(calls(all, 4) / calls({prefill}, 0), 0.35) << rows;
  }
}

}  // namespace
}  // namespace glm_offload
