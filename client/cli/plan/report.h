// What `glm-offload plan` prints.
#pragma once

#include <string>

#include "client/cli/plan/plan.h"

namespace glm_offload::cli {

std::string PlanAsText(const Plan& plan);
// docs/sizing.md lists the keys.
std::string PlanAsJson(const Plan& plan);

}  // namespace glm_offload::cli
