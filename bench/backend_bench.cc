// Times a backend without the server, on random data with rotating layers. Prints a JSON object a
// size.
//
//   device_us   a call among many in a row, with the rows in the device's own memory
//   latency_us  one call on an idle device, from host memory to host memory
//   bytes_read  the weights that such a call needs, on average
//   units_read  the same in SwiGLUs: a dense layer has one, and an expert layer one for each expert
//
// With --rows_file it is a contender of bench/experts.py. Each line of stdin holds the tokens of a
// call, the first row and the number of calls, which take consecutive rows.

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/flags/flag.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "backend/create_backend.h"
#include "base/command_line.h"
#include "base/cpu_limit.h"
#include "base/status_macros.h"
#include "bench/rows_file.h"
#include "tensor/convert.h"
#include "tests/backend/backend_fixture.h"

#ifdef GLM_OFFLOAD_CUDA
#include <cuda_runtime_api.h>
#endif

ABSL_FLAG(std::string, model, "synthetic:glm-4.5", "A synthetic model");
ABSL_FLAG(std::string, device, "auto", "auto, cpu or cuda");
ABSL_FLAG(std::vector<std::string>, tokens, {"1"}, "Sizes to time");
ABSL_FLAG(bool, expert_layer, false, "Time the first expert layer, with rotating rows");
ABSL_FLAG(int, shrink, 1, "Divide the model's widths by about this, to rehearse a benchmark");
ABSL_FLAG(int, rounds, 7, "A time is the median of this many");
ABSL_FLAG(bool, take_turns, false, "Time a size, up to the largest of --tokens, as stdin names it");
ABSL_FLAG(std::string, rows_file, "", "Time the calls that stdin names, on these rows of float32");
ABSL_FLAG(bool, batch_invariant, true, "Keep to algorithms that give the same bits");
ABSL_FLAG(bool, fp8_activations, false, "Round large batches' activations to FP8");
ABSL_FLAG(bool, int8_activations, false, "Round activations to 8 bits");

namespace glm_offload {
namespace {

// The peers in bench/timing.py are timed the same way.
constexpr absl::Duration kRoundTime = absl::Milliseconds(10);
constexpr absl::Duration kPause = absl::Milliseconds(20);
// An expert layer's calls read different experts, so a round needs more of them.
constexpr absl::Duration kExpertRoundTime = absl::Milliseconds(100);
// Its calls start at each of this many rows in turn, so that they find no expert in the cache.
constexpr int64_t kRowOffsets = 64;
// As in bench/expert_layer.py.
constexpr int64_t kCheckedRows = 4;

class Runner {
 public:
  Runner(Executor& executor, const Model& model)
      : executor_(executor),
        spec_(model.spec),
        layers_(static_cast<int>(model.layers.size())),
        experts_(!model.layers[0].experts.empty()) {}

  // The median time of a call, in microseconds. kRowOffsets more rows must follow `rows`.
  absl::StatusOr<double> Time(const RowSpan& rows, bool overlap_calls) {
    const auto rotate = [&](int64_t) {
      const int64_t offset = experts_ ? calls_ * rows.rows % kRowOffsets : 0;
      return rows.Subspan(offset, rows.rows, spec_.hidden);
    };
    const auto round = [&](int64_t calls) { return Round(calls, rotate, overlap_calls); };
    const int rounds = absl::GetFlag(FLAGS_rounds);
    const absl::Duration round_time = experts_ ? kExpertRoundTime : kRoundTime;
    ASSIGN_OR_RETURN(const absl::Duration estimate, round(std::min(layers_, rounds)));
    // So long a call needs no warming up.
    if (experts_ && rounds == 1 && estimate > round_time)
      return absl::ToDoubleMicroseconds(estimate);
    std::vector<absl::Duration> times(rounds);
    for (absl::Duration& time : times) {
      absl::SleepFor(kPause);
      ASSIGN_OR_RETURN(time, round(std::max<int64_t>(layers_, round_time / estimate)));
    }
    std::sort(times.begin(), times.end());
    return absl::ToDoubleMicroseconds(times[times.size() / 2]);
  }

  // The mean time of some calls, each on rows_of(its number).
  absl::StatusOr<absl::Duration> Round(int64_t calls, absl::FunctionRef<RowSpan(int64_t)> rows_of,
                                       bool overlap_calls) {
    units_read_ = 0;
    calls_in_round_ = calls;
    const absl::Time start = absl::Now();
    for (int64_t call = 0; call < calls; ++call) {
      RETURN_IF_ERROR(StartCall(rows_of(call)));
      if (!overlap_calls) RETURN_IF_ERROR(FinishDownTo(0));
    }
    RETURN_IF_ERROR(FinishDownTo(0));
    return (absl::Now() - start) / calls;
  }

  // By a call of the last round.
  double UnitsRead() const { return static_cast<double>(units_read_) / calls_in_round_; }

  // A synthetic layer's SwiGLUs are all of one size.
  double BytesRead() const {
    const int64_t units = experts_ ? spec_.routing.experts + 1 : layers_;
    return static_cast<double>(executor_.info().weight_bytes) / units * UnitsRead();
  }

  int64_t FlopsPerToken() const {
    if (!experts_) return 6 * spec_.hidden * spec_.intermediate;
    const int64_t width =
        spec_.shared_expert_width + spec_.routing.experts_per_token * spec_.expert_width;
    return 2 * spec_.hidden * (3 * width + spec_.routing.experts);
  }

 private:
  absl::Status StartCall(const RowSpan& rows) {
    ++calls_;
    const ExecutorInfo& info = executor_.info();
    const int64_t most = experts_ ? info.max_expert_batch_rows : info.max_batch_rows;
    for (int64_t first = 0; first < rows.rows; first += most) {
      RETURN_IF_ERROR(FinishDownTo(info.max_batches_in_flight - 1));
      const RowSpan slice = rows.Subspan(first, std::min(most, rows.rows - first), spec_.hidden);
      const int layer = static_cast<int>(calls_ % layers_);
      RETURN_IF_ERROR(executor_.Start(in_flight_.emplace_back(Batch{layer, {slice}})));
    }
    return absl::OkStatus();
  }

  absl::Status FinishDownTo(int64_t batches) {
    for (; std::ssize(in_flight_) > batches; in_flight_.pop_front()) {
      Batch& batch = in_flight_.front();
      RETURN_IF_ERROR(executor_.Finish(batch));
      units_read_ +=
          1 + std::ranges::count_if(batch.rows_by_expert, [](int rows) { return rows > 0; });
    }
    return absl::OkStatus();
  }

  Executor& executor_;
  const ModelSpec& spec_;
  const int layers_;
  const bool experts_;
  int64_t calls_ = 0;
  int64_t calls_in_round_ = 0;
  int64_t units_read_ = 0;
  std::deque<Batch> in_flight_;
};

absl::StatusOr<std::shared_ptr<std::byte>> CopyToDevice([[maybe_unused]] DeviceAllocator& allocator,
                                                        const std::shared_ptr<std::byte>& host,
                                                        [[maybe_unused]] int64_t bytes) {
#ifdef GLM_OFFLOAD_CUDA
  if (allocator.has_device_memory()) {
    ASSIGN_OR_RETURN(const SharedDeviceMemory device, allocator.AllocateSharedDeviceMemory(bytes));
    if (cudaMemcpy(device.memory.get(), host.get(), bytes, cudaMemcpyHostToDevice) != cudaSuccess) {
      return absl::InternalError("cannot copy the input to the GPU");
    }
    return device.memory;
  }
#endif
  return host;
}

absl::Status TimeNamedCalls(const Backend& backend, const Model& model, const std::string& path) {
  const int64_t hidden = model.spec.hidden;
  ASSIGN_OR_RETURN(const std::vector<float> values, ReadRowsFile(path, hidden));
  const int64_t bytes = values.size() * sizeof(Bf16);
  ASSIGN_OR_RETURN(const auto host, backend.allocator->AllocateHostMemory(2 * bytes));
  ConvertFromFloat(values, DType::kBf16, host.get());
  std::memset(host.get() + bytes, 0, bytes);  // Keeps page faults out of the times.
  const RowSpan all{host.get(), host.get() + bytes, std::ssize(values) / hidden};

  Runner runner(*backend.executor, model);
  for (int64_t tokens = 0, first = 0, calls = 0; std::cin >> tokens >> first >> calls;) {
    if (tokens < 1 || calls < 1 || first < 0 || (all.rows - first) / tokens < calls) {
      return absl::OutOfRangeError("the calls' rows are outside --rows_file");
    }
    const auto rows_of = [&](int64_t call) {
      return all.Subspan(first + call * tokens, tokens, hidden);
    };
    ASSIGN_OR_RETURN(const auto time, runner.Round(calls, rows_of, /*overlap_calls=*/false));
    std::vector<float> answers(std::min(kCheckedRows, calls * tokens) * hidden);
    ConvertToFloat(DType::kBf16, rows_of(0).output, absl::MakeSpan(answers));
    std::cout << absl::StrFormat(R"({"latency_us": %.1f, "bytes_read": %.0f, "flops": %d, )"
                                 R"("answers": %s})",
                                 absl::ToDoubleMicroseconds(time), runner.BytesRead(),
                                 tokens * runner.FlopsPerToken(), nlohmann::json(answers).dump())
              << std::endl;
  }
  return absl::OkStatus();
}

absl::Status Shrink(ModelSpec& spec, int divisor) {
  if (divisor < 1) return absl::InvalidArgumentError("--shrink must be at least 1");
  for (int64_t* width :
       {&spec.hidden, &spec.intermediate, &spec.expert_width, &spec.shared_expert_width}) {
    // The peers' grouped product needs aligned rows. Every true width is a multiple already.
    *width = RoundUp(CeilDiv(*width, divisor), 32);
  }
  return absl::OkStatus();
}

absl::Status Benchmark() {
  ASSIGN_OR_RETURN(SyntheticPreset preset, FindSyntheticPreset(absl::GetFlag(FLAGS_model)));
  RETURN_IF_ERROR(Shrink(preset.spec, absl::GetFlag(FLAGS_shrink)));
  const bool experts = absl::GetFlag(FLAGS_expert_layer);
  // Air has only one dense layer, and the others here must be dense too.
  if (!experts) preset.spec.expert_layers.clear();
  const Model model = MakeSyntheticModel(
      preset, experts ? std::vector{preset.spec.expert_layers[0]} : std::vector{0, 1, 2});
  const absl::Time start = absl::Now();
  ASSIGN_OR_RETURN(const auto backend,
                   CreateBackend(absl::GetFlag(FLAGS_device), model,
                                 {.threads = AvailableCpus(),
                                  .fp8_activations = absl::GetFlag(FLAGS_fp8_activations),
                                  .batch_invariant = absl::GetFlag(FLAGS_batch_invariant),
                                  .int8_activations = absl::GetFlag(FLAGS_int8_activations)}));
  const ExecutorInfo& info = backend.executor->info();
  spdlog::info("{} on {} ({}) in {:.2f} s", model.spec.name, info.device, info.description,
               absl::ToDoubleSeconds(absl::Now() - start));
  if (const std::string path = absl::GetFlag(FLAGS_rows_file); !path.empty()) {
    return TimeNamedCalls(backend, model, path);
  }

  std::vector<int64_t> sizes;
  for (const std::string& text : absl::GetFlag(FLAGS_tokens)) sizes.push_back(std::stoll(text));
  const int64_t most = *std::max_element(sizes.begin(), sizes.end());
  const Call call = RandomCall(model.spec, most + kRowOffsets, /*seed=*/1);
  const int64_t bytes = call.values.size() * sizeof(Bf16);
  ASSIGN_OR_RETURN(const auto host, backend.allocator->AllocateHostMemory(2 * bytes));
  ConvertFromFloat(call.values, DType::kBf16, host.get());
  ASSIGN_OR_RETURN(const auto device, CopyToDevice(*backend.allocator, host, 2 * bytes));

  // Each row of an expert layer makes the reference read other weights.
  const Call checked = RandomCall(model.spec, experts ? 2 : most, /*seed=*/1);
  ASSIGN_OR_RETURN(const auto answers, RunCalls(backend, model.spec, 0, {checked}));
  ASSIGN_OR_RETURN(const double error, WorstError(model, 0, {checked}, answers));

  Runner runner(*backend.executor, model);
  const auto report = [&](int64_t tokens) -> absl::Status {
    if (tokens < 1 || tokens > most) return absl::OutOfRangeError("a size is outside --tokens");
    const RowSpan on_host{host.get(), host.get() + bytes, tokens};
    const RowSpan on_device{
        .input = device.get(), .output = device.get() + bytes, .rows = tokens, .on_device = true};
    ASSIGN_OR_RETURN(const double latency_us, runner.Time(on_host, /*overlap_calls=*/false));
    ASSIGN_OR_RETURN(const double device_us,
                     device == host ? latency_us : runner.Time(on_device, /*overlap_calls=*/true));
    const ModelSpec& spec = model.spec;
    std::cout << nlohmann::ordered_json{{"tokens", tokens},
                                        {"device_us", device_us},
                                        {"latency_us", latency_us},
                                        {"error", error},
                                        {"batch_invariant", info.batch_invariant},
                                        {"weight_bytes", info.weight_bytes},
                                        {"bytes_read", runner.BytesRead()},
                                        {"units_read", runner.UnitsRead()},
                                        {"flops", tokens * runner.FlopsPerToken()},
                                        {"hidden", spec.hidden},
                                        {"width", experts ? spec.expert_width : spec.intermediate},
                                        {"experts", experts ? spec.routing.experts : 0},
                                        {"experts_per_token", spec.routing.experts_per_token},
                                        {"device", info.description}}
              << std::endl;
    return absl::OkStatus();
  };
  if (absl::GetFlag(FLAGS_take_turns)) {
    for (int64_t tokens = 0; std::cin >> tokens;) RETURN_IF_ERROR(report(tokens));
  } else {
    for (const int64_t tokens : sizes) RETURN_IF_ERROR(report(tokens));
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace glm_offload

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  glm_offload::StartProgram(argc, argv, "Times a backend without the server.");
  const absl::Status status = glm_offload::Benchmark();
  if (!status.ok()) spdlog::error("{}", status.ToString());
  return status.ok() ? 0 : 1;
}
