// glm-offload-server: listens, loads, serves, and drains on a signal.
#include <spdlog/spdlog.h>
#include <sys/resource.h>

#include <csignal>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "backend/create_backend.h"
#include "base/command_line.h"
#include "base/periodic_thread.h"
#include "base/status_macros.h"
#include "base/thread.h"
#include "checkpoint/watch_loading.h"
#include "engine/watchdog.h"
#include "server/flags.h"
#include "server/http/http_server.h"
#include "server/library_logs.h"

namespace glm_offload {
namespace {

// For replies to leave. A thread stuck in the GPU driver must not keep the process alive.
constexpr absl::Duration kLastMoments = absl::Seconds(2);
// Two readings revoke a token.
constexpr absl::Duration kTokenFilePeriod = absl::Milliseconds(400);

// No destructors: other threads still use everything.
[[noreturn]] void Exit(const absl::Status& status) {
  if (!status.ok()) spdlog::error("{}", std::string(status.message()));
  std::_Exit(status.ok() ? 0 : 1);
}

// Must run before any other thread starts, so that all inherit the blocked signals.
absl::Status WatchSignals(ServerState& state) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  return StartDetachedThread("signals", [signals, &state] {
    int signal = 0;
    sigwait(&signals, &signal);
    // While loading there is nothing to drain, and downloads are safe to interrupt.
    if (state.engine() == nullptr) std::_Exit(0);
    state.StartLeaving();
    sigwait(&signals, &signal);
    std::_Exit(128 + signal);
  });
}

// The usual soft limit would end at a thousand connections.
void AllowManyConnections() {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

absl::StatusOr<std::unique_ptr<Engine>> Load(const Settings& settings, ServerState& state,
                                             Reporter& reporter) {
  ASSIGN_OR_RETURN(Model model, OpenModel(settings.model));
  WatchLoading(model);
  ASSIGN_OR_RETURN(Backend backend, CreateBackend(settings.device, model, settings.backend));
  Engine::Options options = settings.engine;
  options.on_device_failure = [&state](const absl::Status& error) { state.Fail(error); };
  return Engine::Create(model, std::move(backend), options, reporter);
}

[[noreturn]] void Stop(const Settings& settings, ServerState& state,
                       std::unique_ptr<GrpcServer> grpc) {
  grpc->SetServing(false);
  if (settings.shutdown_delay > absl::ZeroDuration() && state.liveness().ok()) {
    spdlog::info("not ready; serving for {} more", absl::FormatDuration(settings.shutdown_delay));
    state.AwaitFailure(settings.shutdown_delay);
  }
  state.Drain(absl::ZeroDuration());
  spdlog::info("finishing accepted calls");
  if (!state.Drain(state.liveness().ok() ? settings.drain_timeout : kLastMoments)) {
    spdlog::warn("cancelling the calls that have not finished");
  }
  const absl::Status timer = StartDetachedThread("exit timer", [&state] {
    absl::SleepFor(kLastMoments);
    Exit(state.liveness());
  });
  if (timer.ok()) grpc.reset();
  Exit(state.liveness());
}

// Returns only if the server cannot start.
absl::Status Serve(const Settings& settings, ServerState& state, Reporter& reporter,
                   std::unique_ptr<HttpServer>& http) {
  const absl::Time start = absl::Now();
  ASSIGN_OR_RETURN(auto grpc, GrpcServer::Start(settings.grpc, state, reporter));
  const auto refresh = [&] { settings.grpc.keyring->Refresh(); };
  ASSIGN_OR_RETURN(const auto tokens, PeriodicThread::Start("tokens", kTokenFilePeriod, refresh));
  ASSIGN_OR_RETURN(http, HttpServer::Start(settings.http_address, state, reporter.metrics()));
  spdlog::info("listening: gRPC on {} and HTTP on {}", grpc->address(), http->address());

  ASSIGN_OR_RETURN(std::unique_ptr<Engine> engine, Load(settings, state, reporter));
  Watchdog watchdog(*engine, settings.batch_timeout);
  RETURN_IF_ERROR(watchdog.Start());
  const v1::ModelInfo& info = engine->info();
  if (settings.backend.int8_activations && !info.int8_activations()) {
    spdlog::warn("--int8_activations has no effect: it needs 4-bit or int8 weights on a CPU");
  }
  state.StartServing(std::move(engine));
  grpc->SetServing(true);
  spdlog::info("ready in {:.1f} s: layers {} of {}{} on {} ({}), {} MiB in {}",
               absl::ToDoubleSeconds(absl::Now() - start), absl::StrJoin(info.served_layers(), ","),
               info.model(), info.synthetic() ? " (random weights)" : "", info.device(),
               info.device_name(), info.weight_bytes() / kMiB, info.weight_format());
  state.AwaitEnd();
  Stop(settings, state, std::move(grpc));
}

}  // namespace
}  // namespace glm_offload

int main(int argc, char** argv) {
  using namespace glm_offload;
  const absl::StatusOr<Settings> settings = ReadSettings(argc, argv);
  if (!settings.ok()) Exit(settings.status());
  ServerState state;
  if (const absl::Status watching = WatchSignals(state); !watching.ok()) Exit(watching);
  CaptureLibraryLogs();
  AllowManyConnections();
  Metrics metrics(Version());
  Reporter reporter(metrics, settings->slow_call);
  std::unique_ptr<HttpServer> http;
  Exit(Serve(*settings, state, reporter, http));
}
