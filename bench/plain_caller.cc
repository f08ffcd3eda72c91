// Closed-loop callers that use none of our client. Prints a JSON object for each caller, with the
// time at which it began and those at which its calls ended, in seconds. The clock stops during
// pauses.
#include <grpcpp/grpcpp.h>

#include <barrier>
#include <chrono>
#include <iostream>
#include <random>
#include <thread>

#include "absl/flags/flag.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "base/command_line.h"
#include "base/status_macros.h"
#include "bench/plain_calls.h"
#include "model/synthetic.h"
#include "tensor/convert.h"

ABSL_FLAG(std::string, protocol, "stubs", "tcp, stubs or triton");
ABSL_FLAG(std::string, target, "", "stubs, triton: the server");
ABSL_FLAG(int64_t, tokens, 1, "Rows in a call");
ABSL_FLAG(int64_t, hidden, 5120, "Values in a row");
ABSL_FLAG(int, callers, 1, "Threads that call");
ABSL_FLAG(int, connections, 1, "stubs, triton: the connections that the callers share");
ABSL_FLAG(double, seconds, 1, "The time to call for, after a warm-up");
ABSL_FLAG(std::vector<std::string>, pause, {}, "The shortest and longest sleep between calls");
ABSL_FLAG(bool, echo, false, "Fail unless the answer equals the input");
ABSL_FLAG(std::string, model, "layer-0", "triton: the model");
ABSL_FLAG(bool, stream, false, "triton: keep a stream open");
ABSL_FLAG(bool, shared_memory, false, "triton: pass the values in system shared memory");
ABSL_FLAG(bool, in_place, false, "triton: do not copy into and out of the shared memory");

namespace glm_offload::bench {
namespace {

// As in `glm-offload bench`.
constexpr size_t kMinCalls = 3;
constexpr double kWarmUpShare = 0.1;

using Times = std::vector<double>;

double Now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

absl::StatusOr<RoundTrip> Connect(const Bf16Rows& rows, int caller) {
  const std::string protocol = absl::GetFlag(FLAGS_protocol);
  if (protocol == "tcp") return TcpEcho(rows);
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // Channels with equal arguments share a connection.
  arguments.SetInt("connection", caller % absl::GetFlag(FLAGS_connections));
  const auto channel = grpc::CreateCustomChannel(absl::GetFlag(FLAGS_target),
                                                 grpc::InsecureChannelCredentials(), arguments);
  if (protocol == "stubs") return ForwardDense(rows, channel);
  if (protocol != "triton") return absl::InvalidArgumentError("there is no such protocol");
  return TritonInfer(rows, channel,
                     {.model = absl::GetFlag(FLAGS_model),
                      .stream = absl::GetFlag(FLAGS_stream),
                      .shared_memory = absl::GetFlag(FLAGS_shared_memory),
                      .in_place = absl::GetFlag(FLAGS_in_place)});
}

absl::StatusOr<Times> CallFor(const RoundTrip& call, const Bf16Rows& rows, double seconds) {
  Times times = {Now()};
  std::string_view answer;
  std::vector<absl::Duration> pause;
  for (const std::string& text : absl::GetFlag(FLAGS_pause)) {
    if (!absl::ParseDuration(text, &pause.emplace_back())) return absl::InvalidArgumentError(text);
  }
  std::mt19937 random;
  double paused = 0;
  while (times.size() <= kMinCalls || times.back() + paused < times.front() + seconds) {
    if (!pause.empty()) {
      const double share = std::uniform_real_distribution()(random);
      absl::SleepFor(pause.front() + (pause.back() - pause.front()) * share);
      paused = Now() - times.back();
    }
    ASSIGN_OR_RETURN(answer, call());
    times.push_back(Now() - paused);
  }
  if (absl::GetFlag(FLAGS_echo) ? answer != rows.data : answer.size() != rows.data.size()) {
    return absl::DataLossError("the answer is wrong");
  }
  return times;
}

absl::Status Run() {
  Bf16Rows rows{absl::GetFlag(FLAGS_tokens), absl::GetFlag(FLAGS_hidden)};
  // One row repeated, since drawing them all would take longer than the calls.
  std::string row(rows.hidden * sizeof(Bf16), 0);
  ConvertFromFloat(SyntheticActivations(rows.hidden, /*seed=*/1), DType::kBf16,
                   reinterpret_cast<std::byte*>(row.data()));
  rows.data.reserve(rows.tokens * row.size());
  for (int64_t token = 0; token < rows.tokens; ++token) rows.data += row;
  const int callers = absl::GetFlag(FLAGS_callers);
  const double seconds = absl::GetFlag(FLAGS_seconds);
  std::vector<RoundTrip> calls(callers);
  for (int caller = 0; caller < callers; ++caller) {
    ASSIGN_OR_RETURN(calls[caller], Connect(rows, caller));
  }

  std::vector<absl::StatusOr<Times>> results(callers);
  std::barrier warm(callers);
  std::vector<std::jthread> threads(callers);
  for (int caller = 0; caller < callers; ++caller) {
    threads[caller] = std::jthread([&, caller] {
      results[caller] = CallFor(calls[caller], rows, kWarmUpShare * seconds);
      warm.arrive_and_wait();
      if (results[caller].ok()) results[caller] = CallFor(calls[caller], rows, seconds);
    });
  }
  threads.clear();
  for (const absl::StatusOr<Times>& times : results) {
    RETURN_IF_ERROR(times.status());
    const auto format = [](std::string* text, double time) {
      absl::StrAppendFormat(text, "%.9f", time);
    };
    std::cout << R"({"times": [)" << absl::StrJoin(*times, ",", format) << "]}\n";
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace glm_offload::bench

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  glm_offload::StartProgram(argc, argv, "Times round trips that use none of our client.");
  const absl::Status status = glm_offload::bench::Run();
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
