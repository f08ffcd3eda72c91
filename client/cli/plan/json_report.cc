#include <nlohmann/json.hpp>

#include "client/cli/plan/deployment.h"
#include "client/cli/plan/report.h"

namespace glm_offload::cli {
namespace {

using Object = nlohmann::ordered_json;

void AddMemory(const Needs& needs, Object& object) {
  object["weight_bytes"] = needs.device.weight_bytes;
  object["buffer_bytes"] = needs.device.buffer_bytes;
  object["host_bytes"] = needs.host_bytes;
}

void AddNeeds(const Needs& needs, Object& object) {
  object["layers"] = needs.layers;
  AddMemory(needs, object);
  object["download_bytes"] = needs.download_bytes;
}

void AddShards(const Plan& plan, Object& root) {
  const Deployment deployment = DeploymentOf(plan);
  root["memory_gib"] = *plan.memory_gib;
  for (size_t i = 0; i < plan.shards.size(); ++i) {
    const Deployment::Shard& shard = deployment.shards[i];
    Object entry;
    AddNeeds(plan.shards[i], entry);
    entry["target"] = shard.target;
    entry["server_command"] = shard.server_command;
    if (shard.pull_command) entry["pull_command"] = *shard.pull_command;
    root["shards"].push_back(std::move(entry));
  }
  if (deployment.front_end_pull_command) {
    root["front_end_pull_command"] = *deployment.front_end_pull_command;
  }
  root["helm_values"] = deployment.helm_values;
}

}  // namespace

std::string PlanAsJson(const Plan& plan) {
  const ModelOutline& outline = plan.outline;
  Object root;
  root["model"] = outline.model.spec.name;
  if (!outline.commit.empty()) root["revision"] = outline.commit;
  root["device"] = NameOf(plan.device);
  AddNeeds(plan.whole(), root);
  if (outline.front_end_bytes.ok()) root["front_end_bytes"] = *outline.front_end_bytes;
  root["round_trips_per_token"] = plan.round_trips_per_token;
  root["bytes_per_token"] = plan.bytes_per_token;
  for (const auto& [kind, on_device] : plan.devices) {
    Object& entry = root["devices"][NameOf(kind)];
    entry["weight_format"] = on_device.weight_format;
    AddMemory(on_device.needs, entry);
  }
  if (plan.memory_gib) AddShards(plan, root);
  // A path need not be UTF-8.
  return root.dump(2, ' ', /*ensure_ascii=*/false, Object::error_handler_t::replace) + "\n";
}

}  // namespace glm_offload::cli
