#include "server/flags.h"

#include "absl/flags/flag.h"
#include "absl/strings/str_format.h"
#include "base/command_line.h"
#include "base/cpu_limit.h"
#include "base/socket_address.h"
#include "base/status_macros.h"
#include "base/token_file.h"

ABSL_FLAG(std::string, model, "",
          "A checkpoint folder, a Hub id, or synthetic:glm-4.5, synthetic:glm-4.5-air or "
          "synthetic:glm-5. Required.");
ABSL_FLAG(std::string, revision, "main", "The branch, tag or commit of a Hub model.");
ABSL_FLAG(std::string, layers, "",
          "The layers to serve, such as 0,2 or 0-19, or all. By default every dense layer.");
ABSL_FLAG(std::string, device, "auto", "auto, cuda, cuda:N or cpu.");
ABSL_FLAG(int, threads, 0, "Threads for loading and for the CPU backend. 0 means the CPU limit.");
ABSL_FLAG(bool, fp8_activations, false,
          "With FP8 weights on Hopper, round activations to FP8 in batches over 256 tokens: "
          "faster, but ten times the error.");
ABSL_FLAG(bool, int8_activations, false,
          "With 4-bit or int8 weights on a CPU, round activations to 8 bits as llama.cpp does: "
          "faster on large batches, but eight times the error.");

ABSL_FLAG(std::string, listen, "127.0.0.1:50051", "The gRPC address: HOST:PORT or unix:PATH.");
ABSL_FLAG(std::string, http_listen, "127.0.0.1:9464",
          "The address of /metrics, /healthz and /readyz.");
ABSL_FLAG(std::string, auth_token_file, "",
          "A file with the bearer tokens that callers may send, one a line, each optionally after "
          "a name. It is read again when it changes. Without it, the token is $GLM_OFFLOAD_TOKEN.");
ABSL_FLAG(std::string, tls_cert_file, "", "Turns on TLS, with this PEM certificate chain.");
ABSL_FLAG(std::string, tls_key_file, "", "The certificate's PEM key.");
ABSL_FLAG(std::string, tls_client_ca_file, "",
          "Callers must present a certificate from one of these PEM authorities.");
ABSL_FLAG(bool, allow_unauthenticated, false, "Listen beyond loopback even with no credentials.");

ABSL_FLAG(bool, direct_connections, true,
          "Let our clients send tensors to the gRPC port without HTTP/2, which is faster.");

ABSL_FLAG(int, max_queue_mib, 1024, "The most that admitted requests and unsent replies may hold.");
ABSL_FLAG(int, max_request_mib, 256, "The most tensor data in one request.");
ABSL_FLAG(int, max_transport_mib, 0,
          "The most that gRPC's own buffers may hold. 0 means the largest of --max_queue_mib, four "
          "times --max_request_mib, and 64.");
ABSL_FLAG(int, max_shared_mib, 256, "The most host memory shared with local callers.");
ABSL_FLAG(int, max_region_mib, 1024, "The most GPU memory lent to local callers. 0 lends none.");
ABSL_FLAG(int, max_batch_tokens, 0,
          "Longer requests are sliced. 0 means 2048 on a GPU and 128 on a CPU, and more on an "
          "expert layer.");

ABSL_FLAG(absl::Duration, max_connection_age, absl::Minutes(5),
          "Callers are asked to reconnect after this, so that they find new replicas. Or inf.");
ABSL_FLAG(absl::Duration, batch_timeout, absl::ZeroDuration(),
          "A batch that takes longer counts as a failed device. 0 means 30s on a GPU and 10m on a "
          "CPU.");
ABSL_FLAG(absl::Duration, shutdown_delay, absl::ZeroDuration(),
          "After SIGTERM, how long to go on serving while not ready.");
ABSL_FLAG(absl::Duration, drain_timeout, absl::Seconds(25),
          "After --shutdown_delay, how long accepted calls have to finish.");

ABSL_FLAG(std::string, log_format, "text", "text or json.");
ABSL_FLAG(absl::Duration, slow_call, absl::Seconds(1), "Calls that take longer are logged.");

namespace glm_offload {
namespace {

constexpr char kUsage[] =
    "Serves the dense and expert MLP layers of a GLM checkpoint over gRPC.\n\n"
    "Usage: glm-offload-server --model MODEL [FLAG...]";

constexpr int kMostMib = 1 << 20;

template <typename Value>
absl::Status CheckRange(const absl::Flag<Value>& flag, Value least, Value most) {
  const Value value = absl::GetFlag(flag);
  if (value >= least && value <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("expected --%s to be from %s to %s, got %s",
                      absl::GetFlagReflectionHandle(flag).Name(), absl::UnparseFlag<Value>(least),
                      absl::UnparseFlag<Value>(most), absl::UnparseFlag<Value>(value)));
}

absl::Status CheckRanges() {
  RETURN_IF_ERROR(CheckRange(FLAGS_max_queue_mib, 1, kMostMib));
  RETURN_IF_ERROR(CheckRange(FLAGS_max_request_mib, 1, 2047));  // Protobuf stops at 2 GiB.
  if (absl::GetFlag(FLAGS_max_transport_mib) != 0) {
    RETURN_IF_ERROR(CheckRange(FLAGS_max_transport_mib,
                               std::max(2 * absl::GetFlag(FLAGS_max_request_mib), 16), kMostMib));
  }
  RETURN_IF_ERROR(CheckRange(FLAGS_max_shared_mib, 0, kMostMib));
  RETURN_IF_ERROR(CheckRange(FLAGS_max_region_mib, 0, kMostMib));
  RETURN_IF_ERROR(CheckRange(FLAGS_max_batch_tokens, 0, 16384));
  RETURN_IF_ERROR(CheckRange(FLAGS_threads, 0, 1024));
  RETURN_IF_ERROR(CheckRange(FLAGS_max_connection_age, absl::Seconds(1), absl::InfiniteDuration()));
  for (const auto* flag :
       {&FLAGS_batch_timeout, &FLAGS_shutdown_delay, &FLAGS_drain_timeout, &FLAGS_slow_call}) {
    RETURN_IF_ERROR(CheckRange(*flag, absl::ZeroDuration(), absl::InfiniteDuration()));
  }
  return absl::OkStatus();
}

int64_t Bytes(const absl::Flag<int>& mebibytes) { return absl::GetFlag(mebibytes) * kMiB; }

absl::StatusOr<std::string> TokenVariable() {
  const char* text = std::getenv(kTokenVariable);
  if (text == nullptr) return "";
  ASSIGN_OR_RETURN(std::string token, ParseToken(text, kTokenVariable));
  if (!token.empty()) return token;
  // A secret that was left empty by mistake must not open the server.
  return absl::InvalidArgumentError("expected GLM_OFFLOAD_TOKEN to hold one token, or to be unset");
}

absl::StatusOr<GrpcServer::Options> ReadGrpcOptions() {
  GrpcServer::Options options{.address = absl::GetFlag(FLAGS_listen),
                              .max_request_bytes = Bytes(FLAGS_max_request_mib),
                              .max_transport_bytes = Bytes(FLAGS_max_transport_mib),
                              .max_shared_bytes = Bytes(FLAGS_max_shared_mib),
                              .direct_connections = absl::GetFlag(FLAGS_direct_connections),
                              .max_connection_age = absl::GetFlag(FLAGS_max_connection_age)};
  if (options.max_transport_bytes == 0) {
    options.max_transport_bytes =
        std::max({Bytes(FLAGS_max_queue_mib), 4 * options.max_request_bytes, 64 * kMiB});
  }
  const std::string token_file = absl::GetFlag(FLAGS_auth_token_file);
  ASSIGN_OR_RETURN(const std::string token, token_file.empty() ? TokenVariable() : std::string());
  ASSIGN_OR_RETURN(options.keyring,
                   token_file.empty() ? Keyring::WithToken(token) : Keyring::FromFile(token_file));
  const wire::TlsFiles tls{absl::GetFlag(FLAGS_tls_cert_file), absl::GetFlag(FLAGS_tls_key_file),
                           absl::GetFlag(FLAGS_tls_client_ca_file)};
  if (!(tls.certificate + tls.key + tls.authorities).empty()) options.tls = tls;
  if (!IsLocalAddress(options.address) && (token_file + token + tls.authorities).empty() &&
      !absl::GetFlag(FLAGS_allow_unauthenticated)) {
    return absl::InvalidArgumentError(
        "--listen " + options.address +
        " is not a loopback HOST:PORT or unix:PATH; add --auth_token_file, $GLM_OFFLOAD_TOKEN or "
        "--tls_client_ca_file, or else --allow_unauthenticated");
  }
  return options;
}

}  // namespace

absl::StatusOr<Settings> ReadSettings(int argc, char** argv) {
  const std::vector<std::string> arguments = StartProgram(argc, argv, kUsage);
  if (const std::string format = absl::GetFlag(FLAGS_log_format); format == "json") {
    UseJsonLog();
  } else if (format != "text") {
    return absl::InvalidArgumentError("expected --log_format to be text or json, got " + format);
  }
  if (!arguments.empty()) {
    return absl::InvalidArgumentError("expected only flags, got " + arguments[0] + "; see --help");
  }
  if (absl::GetFlag(FLAGS_model).empty()) {
    return absl::InvalidArgumentError(
        "--model is required; try --model synthetic:glm-4.5, or --help");
  }
  RETURN_IF_ERROR(CheckRanges());
  ASSIGN_OR_RETURN(GrpcServer::Options grpc, ReadGrpcOptions());
  const int threads =
      absl::GetFlag(FLAGS_threads) > 0 ? absl::GetFlag(FLAGS_threads) : AvailableCpus();
  return Settings{.model = {.model = absl::GetFlag(FLAGS_model),
                            .layers = absl::GetFlag(FLAGS_layers),
                            .revision = absl::GetFlag(FLAGS_revision)},
                  .device = absl::GetFlag(FLAGS_device),
                  .backend = {.max_batch_rows = absl::GetFlag(FLAGS_max_batch_tokens),
                              .threads = threads,
                              .fp8_activations = absl::GetFlag(FLAGS_fp8_activations),
                              .int8_activations = absl::GetFlag(FLAGS_int8_activations)},
                  .engine = {.max_queue_bytes = Bytes(FLAGS_max_queue_mib),
                             .max_request_bytes = Bytes(FLAGS_max_request_mib),
                             .max_region_bytes = Bytes(FLAGS_max_region_mib),
                             .threads = threads},
                  .grpc = std::move(grpc),
                  .http_address = absl::GetFlag(FLAGS_http_listen),
                  .batch_timeout = absl::GetFlag(FLAGS_batch_timeout),
                  .slow_call = absl::GetFlag(FLAGS_slow_call),
                  .shutdown_delay = absl::GetFlag(FLAGS_shutdown_delay),
                  .drain_timeout = absl::GetFlag(FLAGS_drain_timeout)};
}

}  // namespace glm_offload
