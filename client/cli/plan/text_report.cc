#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/layer_ranges.h"
#include "client/cli/plan/deployment.h"
#include "client/cli/plan/report.h"

namespace glm_offload::cli {
namespace {

using Row = std::vector<std::string>;

std::string Table(const std::vector<Row>& rows) {
  std::vector<int> widths(rows[0].size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max<int>(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i)
      absl::StrAppendFormat(&text, "  %-*s", widths[i], row[i]);
    absl::StripTrailingAsciiWhitespace(&text);
    text += "\n";
  }
  return text;
}

// A paragraph, and then lines to copy.
std::string Section(absl::string_view heading, const std::vector<std::string>& lines) {
  return absl::StrCat("\n", heading, "\n\n    ", absl::StrJoin(lines, "\n    "), "\n");
}

const char* Describe(DeviceKind device) {
  if (device == DeviceKind::kCpu) return "a CPU";
  return device == DeviceKind::kHopper ? "a Hopper GPU" : "any GPU";
}

std::string Heading(const Plan& plan) {
  const Model& model = plan.outline.model;
  const std::vector<int>& expert_layers = model.spec.expert_layers;
  const auto planned_experts = std::ranges::count_if(
      model.layers, [](const LayerWeights& layer) { return !layer.experts.empty(); });
  std::string text = absl::StrFormat("%s, layers %s: %d dense and %d with experts\n",
                                     model.spec.name, plan.whole().layers,
                                     std::ssize(model.layers) - planned_experts, planned_experts);
  if (planned_experts == 0 && !expert_layers.empty()) {
    absl::StrAppendFormat(&text, "To plan for the expert layers (%s) too, add --layers all.\n",
                          FormatLayers(expert_layers));
  }
  return text;
}

std::string OneServer(const Plan& plan) {
  std::vector<Row> rows = {{"--device", "On", "Format", "Weights", "Buffers", "Host at most"}};
  for (const auto& [kind, on_device] : plan.devices) {
    const Needs& needs = on_device.needs;
    rows.push_back({NameOf(kind), Describe(kind), on_device.weight_format,
                    BinarySize(needs.device.weight_bytes), BinarySize(needs.device.buffer_bytes),
                    BinarySize(needs.host_bytes)});
  }
  return absl::StrCat("\nOne server needs:\n\n", Table(rows),
                      "\nA GPU also holds CUDA's context.\nThe host's bound is for full queues of "
                      "the default size.\n");
}

std::string Transfers(const Plan& plan) {
  const ModelOutline& outline = plan.outline;
  const absl::StatusOr<int64_t>& front_end = outline.front_end_bytes;
  const int64_t trips = plan.round_trips_per_token;
  const std::vector<Row> rows = {
      {outline.is_hub_id ? "Download" : "Checkpoint",
       outline.model.spec.synthetic
           ? "none: the server generates the weights"
           : BinarySize(plan.whole().download_bytes) + " for these layers"},
      {"Front end", front_end.ok() ? BinarySize(*front_end) + " of other weights, as stored"
                                   : absl::StrCat("unknown: ", front_end.status().message())},
      {"A token", absl::StrFormat("%d round trip%s, and %s in bf16 both ways together", trips,
                                  trips == 1 ? "" : "s", BinarySize(plan.bytes_per_token))}};
  return absl::StrCat("\n", Table(rows));
}

std::string Shards(const Plan& plan, const Deployment& deployment) {
  std::vector<Row> rows = {{"Host", "Layers", "Weights", "Buffers", "Host at most", "Checkpoint"}};
  for (size_t i = 0; i < plan.shards.size(); ++i) {
    const Needs& needs = plan.shards[i];
    rows.push_back({deployment.shards[i].host, needs.layers, BinarySize(needs.device.weight_bytes),
                    BinarySize(needs.device.buffer_bytes), BinarySize(needs.host_bytes),
                    plan.outline.model.spec.synthetic ? "none" : BinarySize(needs.download_bytes)});
  }
  return absl::StrFormat(
      "\n%d shard%s for %s%s.\nEach has at most %g GiB of weights and buffers.\n%s\n\n%s",
      plan.shards.size(), plan.shards.size() == 1 ? "" : "s", Describe(plan.device),
      plan.device_is_detected ? ", which a server here would use (--device chooses another)" : "",
      *plan.memory_gib,
      plan.device == DeviceKind::kCpu ? "Queues come on top, so size hosts by \"Host at most\"."
                                      : "A GPU must have that much free beside CUDA's context.",
      Table(rows));
}

std::string Commands(const Plan& plan, const Deployment& deployment) {
  std::vector<std::string> servers;
  std::vector<std::string> pulls;
  std::vector<std::string> targets;
  for (const Deployment::Shard& shard : deployment.shards) {
    servers.push_back(shard.server_command);
    if (shard.pull_command) pulls.push_back(*shard.pull_command);
    targets.push_back(shard.target);
  }
  std::string text = Section(
      "Run one of these on each host, with the same secret in $GLM_OFFLOAD_TOKEN everywhere:",
      servers);
  if (!pulls.empty()) {
    text += Section(
        "For a host that cannot reach the model, copy its layers to a folder and serve that:",
        pulls);
  }
  if (deployment.front_end_pull_command) {
    text += Section("The front end needs only the rest of the model:",
                    {*deployment.front_end_pull_command});
  }
  text +=
      Section("Its targets, for glm-offload and vLLM, with your hosts' names in place of these:",
              {absl::StrCat("export GLM_OFFLOAD_TARGET=\"", absl::StrJoin(targets, " "), "\"")});
  text += Section("The same as a list, for Python:",
                  {absl::StrCat("[\"", absl::StrJoin(targets, "\", \""), "\"]")});
  return text + Section(plan.device == DeviceKind::kCpu
                            ? "Or give the Helm chart values-cpu.yaml, and then these values:"
                            : "Or give the Helm chart these values:",
                        absl::StrSplit(deployment.helm_values, '\n', absl::SkipEmpty()));
}

}  // namespace

std::string PlanAsText(const Plan& plan) {
  const std::string text = Heading(plan) + OneServer(plan) + Transfers(plan);
  if (!plan.memory_gib) return text + "\nTo cut the layers into shards, add --memory_gib.\n";
  const Deployment deployment = DeploymentOf(plan);
  return text + Shards(plan, deployment) + Commands(plan, deployment);
}

}  // namespace glm_offload::cli
