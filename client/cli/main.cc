// glm-offload: the command-line client.
#include <google/protobuf/text_format.h>
#include <google/protobuf/util/json_util.h>

#include <iostream>

#include "absl/flags/flag.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/command_line.h"
#include "base/status_macros.h"
#include "base/token_file.h"
#include "checkpoint/format/safetensors.h"
#include "checkpoint/pull.h"
#include "client/cli/commands.h"
#include "client/cli/plan/report.h"

using StringList = std::vector<std::string>;

namespace {

// Tells an empty value, as from an unset shell variable, from an absent flag.
struct GivenText {
  std::optional<std::string> text;
  std::string fallback;  // For --help.
};

bool AbslParseFlag(absl::string_view text, GivenText* flag, std::string* /*error*/) {
  flag->text = std::string(text);
  return true;
}

std::string AbslUnparseFlag(const GivenText& flag) { return flag.text.value_or(flag.fallback); }

// Abseil itself keeps only the last value of a repeated flag.
StringList& GivenTargets() {
  static StringList targets;
  return targets;
}

}  // namespace

ABSL_FLAG(GivenText, target, GivenText({.fallback = glm_offload::ClientOptions().target}),
          "The server: HOST:PORT, unix:PATH or any other gRPC target. For shards, repeat it or put "
          "spaces between them. $GLM_OFFLOAD_TARGET replaces the default.")
    .OnUpdate([] {
      if (const auto text = absl::GetFlag(FLAGS_target).text) GivenTargets().push_back(*text);
    });
ABSL_FLAG(std::string, auth_token_file, "",
          "A file with the server's bearer token, by default $GLM_OFFLOAD_TOKEN_FILE. Without one, "
          "the token is $GLM_OFFLOAD_TOKEN.");
ABSL_FLAG(bool, tls, false, "Use TLS. Any other TLS flag implies it.");
ABSL_FLAG(std::string, tls_ca_file, "", "The PEM authorities to trust, in place of the system's.");
ABSL_FLAG(std::string, tls_cert_file, "", "A PEM certificate for mutual TLS.");
ABSL_FLAG(std::string, tls_key_file, "", "The certificate's PEM key.");
ABSL_FLAG(std::string, tls_server_name, "", "The name in the server's certificate.");
ABSL_FLAG(bool, shared_memory, true, "Use shared memory with servers on this host.");
ABSL_FLAG(absl::Duration, timeout, absl::Minutes(2), "For each call.");
ABSL_FLAG(std::string, fingerprint, "",
          "Fail unless the server has these weights. For shards, one each with commas between.");
ABSL_FLAG(std::string, layer, "", "forward, bench: the layer. bench takes all in turn by default.");
ABSL_FLAG(std::string, scope, "mlp", "forward, bench: mlp or block.");
ABSL_FLAG(bool, device_region, false,
          "forward, bench: pass the values in GPU memory, to a server on this host.");
ABSL_FLAG(StringList, tokens, StringList({"1", "64"}), "bench, verify: the sizes of the calls.");
ABSL_FLAG(StringList, concurrency, {"1"}, "bench: the numbers of callers.");
ABSL_FLAG(absl::Duration, duration, absl::Seconds(2), "bench: the time for each case.");
ABSL_FLAG(StringList, pause, {"0"},
          "bench: how long a caller sleeps after each call, or a range such as 200us,2ms.");
ABSL_FLAG(bool, shared_buffer, false,
          "bench: keep the tensors in memory that a server on this host computes in.");
ABSL_FLAG(std::string, dtype, "bf16", "bench: bf16, f16 or f32.");
ABSL_FLAG(bool, json, false, "bench: print a JSON object for each case. info, plan: print JSON.");
ABSL_FLAG(std::string, layers, "", "plan, pull, verify: a subset such as 0,2 or 0-19.");
ABSL_FLAG(GivenText, without, {},
          "pull: write a front end's checkpoint, without the MLPs of these layers, or of all.");
ABSL_FLAG(std::string, revision, "main",
          "plan, pull, verify: the branch, tag or commit of a Hub model.");
ABSL_FLAG(GivenText, memory_gib, {},
          "plan: cut the layers into shards whose weights and buffers fit in this many GiB.");
ABSL_FLAG(std::string, device, "auto",
          "plan: cpu, cuda for any GPU, hopper, or auto for what a server here would use.");

namespace glm_offload::cli {
namespace {

constexpr char kUsage[] = R"(Usage: glm-offload COMMAND [FLAG...]

  info                 Show what the server holds.
  health [HOST:PORT]   Ask this HTTP address, or 127.0.0.1:9464, if it is ready.
  forward IN OUT       Run each tensor of a safetensors file through --layer.
  bench                Measure latency and throughput.
  verify MODEL         Check the server's answers against fp64 on MODEL's weights.
  plan MODEL           Show the memory that --layers need. With --memory_gib, cut them into shards.
  pull MODEL DIR       Copy a model's dense layers from the Hub or a folder.
                       With --without=LIST, copy all but those layers' MLPs, for a front end.)";

absl::Status BadFlag(const char* name, absl::string_view expected, absl::string_view given) {
  return absl::InvalidArgumentError(
      absl::StrFormat("expected --%s to be %s, got \"%s\"", name, expected, given));
}

absl::StatusOr<std::vector<int64_t>> ParseNumbers(const char* name, const StringList& texts,
                                                  int64_t least, int64_t most) {
  std::vector<int64_t> numbers;
  for (const std::string& text : texts.empty() ? StringList{""} : texts) {
    int64_t& number = numbers.emplace_back();
    if (!absl::SimpleAtoi(text, &number) || number < least || number > most) {
      return BadFlag(name, absl::StrFormat("from %d to %d", least, most), text);
    }
  }
  return numbers;
}

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

absl::StatusOr<ClientOptions> ParseClientOptions() {
  ClientOptions options{.timeout = absl::GetFlag(FLAGS_timeout),
                        .weights_fingerprint = absl::GetFlag(FLAGS_fingerprint),
                        .shared_memory = absl::GetFlag(FLAGS_shared_memory),
                        .token_file = absl::GetFlag(FLAGS_auth_token_file),
                        .targets = GivenTargets(),
                        .traceparent = Variable("TRACEPARENT")};
  if (const std::string list = Variable("GLM_OFFLOAD_TARGET"); !list.empty()) options.target = list;
  if (options.token_file.empty()) options.token_file = Variable("GLM_OFFLOAD_TOKEN_FILE");
  if (const char* token = std::getenv(kTokenVariable); token && options.token_file.empty()) {
    ASSIGN_OR_RETURN(options.token, ParseToken(token, kTokenVariable));
  }
  const TlsOptions tls{absl::GetFlag(FLAGS_tls_ca_file), absl::GetFlag(FLAGS_tls_cert_file),
                       absl::GetFlag(FLAGS_tls_key_file), absl::GetFlag(FLAGS_tls_server_name)};
  if (absl::GetFlag(FLAGS_tls) ||
      !(tls.ca_file + tls.cert_file + tls.key_file + tls.server_name).empty()) {
    options.tls = tls;
  }
  return options;
}

absl::StatusOr<CallOptions> ParseCallOptions() {
  CallOptions options{.device_region = absl::GetFlag(FLAGS_device_region)};
  if (const std::string layer = absl::GetFlag(FLAGS_layer); !layer.empty()) {
    if (!absl::SimpleAtoi(layer, &options.layer.emplace()))
      return BadFlag("layer", "a number", layer);
  }
  const std::string scope = absl::GetFlag(FLAGS_scope);
  if (scope != "mlp" && scope != "block") return BadFlag("scope", "mlp or block", scope);
  options.scope = scope == "mlp" ? Scope::kMlp : Scope::kBlock;
  return options;
}

absl::StatusOr<BenchOptions> ParseBenchOptions() {
  BenchOptions options{.duration = absl::GetFlag(FLAGS_duration),
                       .json = absl::GetFlag(FLAGS_json),
                       .shared_buffer = absl::GetFlag(FLAGS_shared_buffer)};
  ASSIGN_OR_RETURN(options.tokens, ParseNumbers("tokens", absl::GetFlag(FLAGS_tokens), 0, 1 << 17));
  ASSIGN_OR_RETURN(options.concurrency,
                   ParseNumbers("concurrency", absl::GetFlag(FLAGS_concurrency), 1, 1024));
  const std::optional<DType> dtype = ParseDType(absl::AsciiStrToUpper(absl::GetFlag(FLAGS_dtype)));
  if (!dtype) return BadFlag("dtype", "bf16, f16 or f32", absl::GetFlag(FLAGS_dtype));
  options.dtype = *dtype;
  const StringList pause = absl::GetFlag(FLAGS_pause);
  if (pause.empty() || pause.size() > 2 ||
      !absl::ParseDuration(pause.front(), &options.shortest_pause) ||
      !absl::ParseDuration(pause.back(), &options.longest_pause) ||
      options.shortest_pause > options.longest_pause) {
    return BadFlag("pause", "a time or an ascending range, such as 200us,2ms",
                   absl::StrJoin(pause, ","));
  }
  return options;
}

absl::Status PrintInfo(Client& client) {
  ASSIGN_OR_RETURN(const v1::ModelInfo info, client.GetModelInfo());
  std::string text;
  if (absl::GetFlag(FLAGS_json)) {
    google::protobuf::util::JsonPrintOptions options;
    options.preserve_proto_field_names = true;
    options.add_whitespace = true;
    if (!google::protobuf::util::MessageToJsonString(info, &text, options).ok()) {
      return absl::InternalError("cannot print the reply as JSON");
    }
  } else {
    google::protobuf::TextFormat::Printer printer;
    printer.SetUseShortRepeatedPrimitives(true);
    printer.SetUseUtf8StringEscaping(true);
    if (!printer.PrintToString(info, &text)) return absl::InternalError("cannot print the reply");
  }
  std::cout << text;
  return absl::OkStatus();
}

absl::Status Pull(ModelSource source, const std::string& directory) {
  const std::optional<std::string> without = absl::GetFlag(FLAGS_without).text;
  if (!without) return PullModel(source, directory);
  if (!source.layers.empty()) {
    return absl::InvalidArgumentError(
        "--layers is for a server's folder and --without for a front end's; give only one");
  }
  if (without->empty()) return BadFlag("without", "a list such as 0,2 or 0-19, or all", "");
  source.layers = *without;
  return PullFrontEnd(source, directory);
}

absl::Status PrintPlan(const ModelSource& source) {
  ASSIGN_OR_RETURN(const Plan plan, MakePlan(source, absl::GetFlag(FLAGS_device),
                                             absl::GetFlag(FLAGS_memory_gib).text));
  std::cout << (absl::GetFlag(FLAGS_json) ? PlanAsJson(plan) : PlanAsText(plan));
  return absl::OkStatus();
}

absl::Status Run(const StringList& arguments) {
  const auto is = [&](const char* command, size_t operands) {
    return arguments.size() == operands + 1 && arguments[0] == command;
  };
  const auto source = [&] {
    return ModelSource{arguments[1], absl::GetFlag(FLAGS_layers), absl::GetFlag(FLAGS_revision)};
  };
  if (is("plan", 1)) return PrintPlan(source());
  if (is("pull", 2)) return Pull(source(), arguments[2]);

  if (is("health", 0)) return Health("127.0.0.1:9464", absl::GetFlag(FLAGS_timeout));
  if (is("health", 1)) return Health(arguments[1], absl::GetFlag(FLAGS_timeout));

  ASSIGN_OR_RETURN(const ClientOptions options, ParseClientOptions());
  ASSIGN_OR_RETURN(const CallOptions call, ParseCallOptions());
  ASSIGN_OR_RETURN(const BenchOptions bench, ParseBenchOptions());
  Client client(options);
  if (is("info", 0)) return PrintInfo(client);
  if (is("forward", 2)) return Forward(client, call, arguments[1], arguments[2]);
  if (is("bench", 0)) return Bench(client, call, bench);
  if (is("verify", 1)) return Verify(client, source(), bench.tokens);
  std::cerr << kUsage << "\n\n";
  return absl::InvalidArgumentError("expected one of these commands; --help lists the flags");
}

}  // namespace
}  // namespace glm_offload::cli

int main(int argc, char** argv) {
  namespace cli = glm_offload::cli;
  const absl::Status status = cli::Run(glm_offload::StartProgram(argc, argv, cli::kUsage));
  if (!status.ok()) std::cerr << "glm-offload: " << status << "\n";
  return status.ok() ? 0 : 1;
}
