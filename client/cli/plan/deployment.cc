#include "client/cli/plan/deployment.h"

#include <filesystem>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "checkpoint/io/json.h"

namespace glm_offload::cli {
namespace {

namespace fs = std::filesystem;

constexpr int kPort = 50051;

std::string ShellWord(const std::string& text) {
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("_-./:@+,", c);
  };
  if (absl::c_all_of(text, is_plain)) return text;
  return absl::StrCat("'", absl::StrReplaceAll(text, {{"'", R"('\'')"}}), "'");
}

const char* ServerDevice(const Plan& plan) {
  return plan.device == DeviceKind::kCpu ? "cpu" : "cuda";
}

// A pod finds a folder on its volume.
std::string HelmModel(const ModelOutline& outline) {
  const ModelSpec& spec = outline.model.spec;
  if (spec.synthetic || outline.is_hub_id) return JsonString(spec.name);
  std::error_code ignored;
  fs::path folder = fs::absolute(spec.name, ignored).lexically_normal();
  if (!folder.has_filename() || !fs::is_directory(folder, ignored)) folder = folder.parent_path();
  if (!absl::StartsWith(folder.string() + "/", "/models/")) folder = "/models" / folder.filename();
  return JsonString(folder) + "  # weights.volume is mounted at /models.";
}

std::string HelmValues(const Plan& plan) {
  std::string values = absl::StrCat("model: ", HelmModel(plan.outline), "\n");
  if (!plan.outline.commit.empty()) {
    absl::StrAppend(&values, "revision: ", JsonString(plan.outline.commit), "\n");
  }
  absl::StrAppend(&values, "device: ", ServerDevice(plan), "\nshards:\n");
  for (const Needs& shard : plan.shards) {
    const std::string download =
        plan.outline.is_hub_id ? ", downloadGiB: " + GibRoundedUp(shard.download_bytes) : "";
    absl::StrAppendFormat(&values, "  - {layers: \"%s\", weightsGiB: %s%s}\n", shard.layers,
                          GibRoundedUp(shard.device.total_bytes()), download);
  }
  return values;
}

}  // namespace

Deployment DeploymentOf(const Plan& plan) {
  const ModelOutline& outline = plan.outline;
  const std::string model = ShellWord(outline.model.spec.name);
  // With the commit, hosts that are set up at different times still get the same weights.
  const std::string revision = outline.commit.empty() ? "" : " --revision " + outline.commit;
  Deployment deployment{.helm_values = HelmValues(plan)};
  for (const Needs& needs : plan.shards) {
    const std::string host = absl::StrCat("shard-", deployment.shards.size());
    Deployment::Shard shard{
        host, absl::StrCat(host, ":", kPort),
        absl::StrFormat(
            "glm-offload-server --model %s%s --layers %s --device %s --listen 0.0.0.0:%d", model,
            revision, needs.layers, ServerDevice(plan), kPort)};
    if (!outline.model.spec.synthetic) {
      shard.pull_command = absl::StrFormat("glm-offload pull %s %s%s --layers %s", model, host,
                                           revision, needs.layers);
    }
    deployment.shards.push_back(std::move(shard));
  }
  if (outline.front_end_bytes.ok()) {
    deployment.front_end_pull_command = absl::StrFormat(
        "glm-offload pull %s front-end%s --without %s", model, revision, plan.whole().layers);
  }
  return deployment;
}

}  // namespace glm_offload::cli
