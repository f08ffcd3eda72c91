// glm-offload-server: listens, loads, serves, and drains on a signal.
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <csignal>
#include <future>

#include "absl/flags/flag.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "backend/create_backend.h"
#include "base/command_line.h"
#include "base/cpu_limit.h"
#include "base/status_macros.h"
#include "base/token_file.h"
#include "checkpoint/open_model.h"
#include "server/access.h"
#include "server/grpc_server.h"
#include "server/http_server.h"

ABSL_FLAG(std::string, model, "",
          "A checkpoint folder, a Hub id, or synthetic:glm-4.5, synthetic:glm-4.5-air or "
          "synthetic:glm-5. Required.");
ABSL_FLAG(std::string, revision, "main", "The branch, tag or commit of a Hub model.");
ABSL_FLAG(std::string, layers, "",
          "The layers to serve, such as 0,2 or 0-19. By default every dense layer.");
ABSL_FLAG(std::string, device, "auto", "auto, cuda, cuda:N or cpu.");
ABSL_FLAG(std::string, listen, "127.0.0.1:50051", "The gRPC address: HOST:PORT or unix:PATH.");
ABSL_FLAG(std::string, http_listen, "127.0.0.1:9464",
          "The address of /metrics, /healthz and /readyz.");
ABSL_FLAG(std::string, auth_token_file, "", "A file with the bearer token that callers must send.");
ABSL_FLAG(bool, allow_unauthenticated, false, "Listen beyond loopback even with no token.");
ABSL_FLAG(int, max_queue_mib, 1024, "The most that admitted requests and unsent replies may hold.");
ABSL_FLAG(int, max_request_mib, 256, "The most tensor data in one request.");
ABSL_FLAG(int, max_region_mib, 1024, "The most GPU memory lent to local callers. 0 lends none.");
ABSL_FLAG(int, max_batch_tokens, 0,
          "Longer requests are sliced. 0 means 2048 on a GPU and 128 on a CPU.");
ABSL_FLAG(int, threads, 0, "Threads for loading and for the CPU backend. 0 means the CPU limit.");
ABSL_FLAG(bool, fp8_activations, false,
          "With FP8 weights on Hopper, round activations to FP8 in batches over 256 tokens: "
          "faster, but ten times the error.");

namespace glm_offload {
namespace {

constexpr char kUsage[] =
    "Serves the dense SwiGLU layers of a GLM checkpoint over gRPC.\n\n"
    "Usage: glm-offload-server --model MODEL [FLAG...]";

// Within the 30 s that Kubernetes allows by default.
constexpr absl::Duration kDrainTime = absl::Seconds(25);

absl::Status CheckRange(const absl::Flag<int>& flag, int least, int most) {
  const int value = absl::GetFlag(flag);
  if (value >= least && value <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat("expected --%s to be from %d to %d, got %d",
                                                    absl::GetFlagReflectionHandle(flag).Name(),
                                                    least, most, value));
}

absl::Status CheckFlags(const std::vector<std::string>& arguments) {
  if (!arguments.empty()) {
    return absl::InvalidArgumentError("expected only flags, got " + arguments[0] + "; see --help");
  }
  if (absl::GetFlag(FLAGS_model).empty()) {
    return absl::InvalidArgumentError(
        "--model is required; try --model synthetic:glm-4.5, or --help");
  }
  RETURN_IF_ERROR(CheckRange(FLAGS_max_queue_mib, 1, 1 << 20));
  RETURN_IF_ERROR(CheckRange(FLAGS_max_request_mib, 1, 2047));  // Protobuf stops at 2 GiB.
  RETURN_IF_ERROR(CheckRange(FLAGS_max_region_mib, 0, 1 << 20));
  RETURN_IF_ERROR(CheckRange(FLAGS_max_batch_tokens, 0, 16384));
  RETURN_IF_ERROR(CheckRange(FLAGS_threads, 0, 1024));
  if (!IsLocalAddress(absl::GetFlag(FLAGS_listen)) &&
      absl::GetFlag(FLAGS_auth_token_file).empty() && !absl::GetFlag(FLAGS_allow_unauthenticated)) {
    return absl::InvalidArgumentError("--listen " + absl::GetFlag(FLAGS_listen) +
                                      " is not a loopback HOST:PORT or unix:PATH; add "
                                      "--auth_token_file, or --allow_unauthenticated");
  }
  return absl::OkStatus();
}

// Why the server should stop: OK for a signal, else the device's error. The first reason counts.
class StopReason {
 public:
  void Set(const absl::Status& reason) {
    std::call_once(once_, [&] { reason_.set_value(reason); });
  }
  absl::Status Await() { return reason_.get_future().get(); }

 private:
  std::once_flag once_;
  std::promise<absl::Status> reason_;
};

// Must run before any other thread starts, so that all inherit the blocked signals.
void WatchSignals(const ServerState& state, StopReason& stop) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  std::thread([signals, &state, &stop] {
    int signal = 0;
    sigwait(&signals, &signal);
    // While loading there is nothing to drain, and downloads are safe to interrupt.
    if (state.engine() == nullptr) std::_Exit(0);
    stop.Set(absl::OkStatus());
    sigwait(&signals, &signal);
    std::_Exit(128 + signal);
  }).detach();
}

absl::StatusOr<std::unique_ptr<Engine>> Load(Metrics& metrics, StopReason& stop) {
  const int threads =
      absl::GetFlag(FLAGS_threads) > 0 ? absl::GetFlag(FLAGS_threads) : AvailableCpus();
  ASSIGN_OR_RETURN(const Model model, OpenModel({.model = absl::GetFlag(FLAGS_model),
                                                 .layers = absl::GetFlag(FLAGS_layers),
                                                 .revision = absl::GetFlag(FLAGS_revision)}));
  ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend,
                   CreateBackend(absl::GetFlag(FLAGS_device), model,
                                 {.max_batch_rows = absl::GetFlag(FLAGS_max_batch_tokens),
                                  .threads = threads,
                                  .fp8_activations = absl::GetFlag(FLAGS_fp8_activations)}));
  return Engine::Create(
      model, std::move(backend),
      {.max_queue_bytes = absl::GetFlag(FLAGS_max_queue_mib) * kMiB,
       .max_request_bytes = absl::GetFlag(FLAGS_max_request_mib) * kMiB,
       .max_region_bytes = absl::GetFlag(FLAGS_max_region_mib) * kMiB,
       .threads = threads,
       .on_device_failure = [&stop](const absl::Status& error) { stop.Set(error); }},
      metrics);
}

absl::Status Serve(ServerState& state, Metrics& metrics, StopReason& stop,
                   std::unique_ptr<HttpServer>& http) {
  const absl::Time start = absl::Now();
  GrpcServer::Options options{.address = absl::GetFlag(FLAGS_listen),
                              .max_request_bytes = absl::GetFlag(FLAGS_max_request_mib) * kMiB};
  if (const std::string path = absl::GetFlag(FLAGS_auth_token_file); !path.empty()) {
    ASSIGN_OR_RETURN(options.token, ReadTokenFile(path));
  }
  ASSIGN_OR_RETURN(const auto grpc, GrpcServer::Start(options, state, metrics));
  ASSIGN_OR_RETURN(http, HttpServer::Start(absl::GetFlag(FLAGS_http_listen), state, metrics));
  spdlog::info("listening: gRPC on {} and HTTP on {}", grpc->address(), http->address());

  ASSIGN_OR_RETURN(std::unique_ptr<Engine> engine, Load(metrics, stop));
  const v1::ModelInfo& info = engine->info();
  state.StartServing(std::move(engine));
  grpc->SetServing(true);
  spdlog::info("ready in {:.1f} s: layers {} of {}{} on {} ({}), {} MiB in {}",
               absl::ToDoubleSeconds(absl::Now() - start), absl::StrJoin(info.served_layers(), ","),
               info.model(), info.synthetic() ? " (random weights)" : "", info.device(),
               info.device_name(), info.weight_bytes() / kMiB, info.weight_format());

  absl::Status reason = stop.Await();
  grpc->SetServing(false);
  spdlog::info("finishing accepted calls");
  if (!state.Drain(reason.ok() ? absl::UnavailableError("the server is shutting down") : reason,
                   kDrainTime)) {
    spdlog::warn("cancelling the calls that did not finish in {}",
                 absl::FormatDuration(kDrainTime));
  }
  return reason;
}

}  // namespace
}  // namespace glm_offload

int main(int argc, char** argv) {
  using namespace glm_offload;
  absl::Status status = CheckFlags(StartProgram(argc, argv, kUsage));
  Metrics metrics(Version());
  StopReason stop;
  ServerState state;
  std::unique_ptr<HttpServer> http;
  if (status.ok()) {
    WatchSignals(state, stop);
    status = Serve(state, metrics, stop, http);
  }
  if (!status.ok()) spdlog::error("{}", std::string(status.message()));
  // No destructors: the signal thread still refers to these objects, and CivetWeb takes 2 s to
  // stop.
  std::_Exit(status.ok() ? 0 : 1);
}
