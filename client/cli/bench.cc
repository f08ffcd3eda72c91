#include <algorithm>
#include <iostream>
#include <latch>
#include <random>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "base/thread_pool.h"
#include "client/cli/commands.h"
#include "model/synthetic.h"
#include "tensor/convert.h"

namespace glm_offload::cli {
namespace {

constexpr int kMinCalls = 3;
// On expert layers each call takes its rows from anywhere among this many more, so that it reads
// other experts than the last.
constexpr int64_t kSpareRows = 1024;

struct Sample {
  absl::Time start;
  absl::Time end;
  CallStats stats;
};

// One thread that calls in a closed loop, with the layers in turn from a random one.
class Caller {
 public:
  Caller(Client& client, DenseCall call, const std::vector<int>& layers,
         const std::vector<std::byte>& input, const BenchOptions& options, uint32_t seed)
      : client_(client),
        call_(std::move(call)),
        layers_(layers),
        input_(input),
        bytes_(call_.shape[0] * RowBytes()),
        memory_(new std::byte[bytes_], std::default_delete<std::byte[]>()),
        output_(memory_.get(), bytes_),
        options_(options),
        random_(seed) {}

  absl::Status UseSharedBuffer() {
    const int64_t offset = RoundUp(input_.size(), 256);
    ASSIGN_OR_RETURN(memory_, client_.AllocateSharedBuffer(offset + bytes_));
    std::ranges::copy(input_, memory_.get());
    input_ = {memory_.get(), input_.size()};
    output_ = {memory_.get() + offset, output_.size()};
    return absl::OkStatus();
  }

  absl::Status UseDeviceRegion() {
    ASSIGN_OR_RETURN(region_, client_.OpenDeviceRegion(2 * output_offset(), layers_.front()));
    return region_->Write(0, NextInput());
  }

  absl::StatusOr<std::vector<Sample>> Run(absl::Duration duration) {
    std::vector<Sample> samples;
    const absl::Time end = absl::Now() + duration;
    while (samples.size() < kMinCalls || samples.back().end < end) {
      call_.layer = layers_[position_++ % layers_.size()];
      const absl::Span<const std::byte> input = NextInput();
      const absl::Time start = absl::Now();
      ASSIGN_OR_RETURN(const CallStats stats,
                       region_ ? client_.ForwardDense(call_, *region_, 0, output_offset())
                               : client_.ForwardDense(call_, input, output_));
      samples.push_back({start, absl::Now(), stats});
      const absl::Duration range = options_.longest_pause - options_.shortest_pause;
      absl::SleepFor(options_.shortest_pause + range * std::uniform_real_distribution()(random_));
    }
    return samples;
  }

 private:
  int64_t output_offset() const { return RoundUp(bytes_ + 1, 256); }
  int64_t RowBytes() const { return call_.shape[1] * SizeOf(call_.dtype); }

  absl::Span<const std::byte> NextInput() {
    const int64_t choices = (input_.size() - bytes_) / RowBytes() + 1;
    return input_.subspan(random_() % choices * RowBytes(), bytes_);
  }

  Client& client_;
  DenseCall call_;
  const std::vector<int>& layers_;
  absl::Span<const std::byte> input_;
  const int64_t bytes_;
  std::shared_ptr<std::byte> memory_;
  absl::Span<std::byte> output_;
  const BenchOptions& options_;
  std::mt19937 random_;
  size_t position_ = random_();
  std::unique_ptr<DeviceRegion> region_;
};

absl::StatusOr<std::vector<Sample>> RunTogether(std::vector<Caller>& callers,
                                                absl::Duration duration) {
  std::vector<std::vector<Sample>> samples(callers.size());
  std::latch all_here(std::ssize(callers));
  ThreadPool pool(std::ssize(callers));
  if (pool.size() < std::ssize(callers)) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("cannot start more than %d threads; lower --concurrency", pool.size()));
  }
  std::vector<absl::Status> errors(callers.size());
  pool.ForEach(std::ssize(callers), [&](int64_t index, int) {
    all_here.arrive_and_wait();
    auto result = callers[index].Run(duration);
    errors[index] = result.status();
    if (result.ok()) samples[index] = *std::move(result);
  });
  std::vector<Sample> all;
  for (size_t index = 0; index < callers.size(); ++index) {
    RETURN_IF_ERROR(errors[index]);
    all.insert(all.end(), samples[index].begin(), samples[index].end());
  }
  return all;
}

void Report(const std::vector<Sample>& samples, int64_t tokens, int64_t callers, bool json) {
  std::vector<double> latencies;
  std::vector<double> computes;
  absl::Time first = absl::InfiniteFuture();
  absl::Time last = absl::InfinitePast();
  double batch_tokens = 0;
  double shared = 0;
  double direct = 0;
  for (const Sample& sample : samples) {
    latencies.push_back(absl::ToDoubleMicroseconds(sample.end - sample.start));
    computes.push_back(absl::ToDoubleMicroseconds(sample.stats.compute_time));
    first = std::min(first, sample.start);
    last = std::max(last, sample.end);
    batch_tokens += static_cast<double>(sample.stats.batch_tokens) / samples.size();
    shared += sample.stats.shared_memory ? 1.0 / samples.size() : 0;
    direct += sample.stats.direct ? 1.0 / samples.size() : 0;
  }
  const auto percentile = [](std::vector<double>& values, int percent) {
    std::sort(values.begin(), values.end());
    return values[values.size() * percent / 100];
  };
  const double p50 = percentile(latencies, 50);
  const double p99 = percentile(latencies, 99);
  const double compute = percentile(computes, 50);
  const double rate = tokens * samples.size() / absl::ToDoubleSeconds(last - first);
  std::cout
      << (json
              ? absl::StrFormat(
                    R"({"tokens": %d, "concurrency": %d, "calls": %d, "p50_us": %.1f, "p99_us": %.1f, )"
                    R"("compute_p50_us": %.1f, "batch_tokens": %.1f, "tokens_per_second": %.1f, )"
                    R"("shared_memory": %.2f, "direct": %.2f})",
                    tokens, callers, samples.size(), p50, p99, compute, batch_tokens, rate, shared,
                    direct)
              : absl::StrFormat("%7d %8d %7d %11.0f %11.0f %11.0f %7.1f %11.0f", tokens, callers,
                                samples.size(), p50, p99, compute, batch_tokens, rate))
      << std::endl;
}

}  // namespace

absl::Status Bench(Client& client, const CallOptions& call_options, const BenchOptions& options) {
  ASSIGN_OR_RETURN(const v1::ModelInfo info, client.GetModelInfo(call_options.layer));
  std::vector<int> layers(info.served_layers().begin(), info.served_layers().end());
  if (call_options.layer) layers = {*call_options.layer};
  const int64_t spare_rows = info.max_expert_batch_tokens() > 0 ? kSpareRows : 0;
  if (!options.json) {
    std::cout
        << " tokens  callers   calls      p50 us      p99 us  compute us   batch    tokens/s\n";
  }
  for (const int64_t tokens : options.tokens) {
    const std::vector<float> values =
        SyntheticActivations((tokens + spare_rows) * info.hidden_size(), /*seed=*/1);
    std::vector<std::byte> input(values.size() * SizeOf(options.dtype));
    ConvertFromFloat(values, options.dtype, input.data());
    const DenseCall call{0, {tokens, info.hidden_size()}, options.dtype, call_options.scope};
    for (const int64_t concurrency : options.concurrency) {
      std::vector<Caller> callers;
      while (std::ssize(callers) < concurrency) {
        callers.emplace_back(client, call, layers, input, options, callers.size());
        if (options.shared_buffer) RETURN_IF_ERROR(callers.back().UseSharedBuffer());
        if (call_options.device_region) RETURN_IF_ERROR(callers.back().UseDeviceRegion());
      }
      const absl::Duration warm_up = std::min(options.duration, absl::Milliseconds(200));
      RETURN_IF_ERROR(RunTogether(callers, warm_up).status());
      ASSIGN_OR_RETURN(const std::vector<Sample> samples, RunTogether(callers, options.duration));
      Report(samples, tokens, concurrency, options.json);
    }
  }
  return absl::OkStatus();
}

}  // namespace glm_offload::cli
