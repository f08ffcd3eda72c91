// The commands and settings that carry out a plan.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/cli/plan/plan.h"

namespace glm_offload::cli {

struct Deployment {
  struct Shard {
    std::string host;  // A placeholder.
    std::string target;
    std::string server_command;
    std::optional<std::string> pull_command;  // Absent for a synthetic model.
  };

  std::vector<Shard> shards;
  std::optional<std::string> front_end_pull_command;  // Absent without the whole model.
  std::string helm_values;
};

Deployment DeploymentOf(const Plan& plan);

}  // namespace glm_offload::cli
