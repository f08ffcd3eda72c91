// How many threads this process can keep busy.
#pragma once

#include <filesystem>
#include <optional>

namespace glm_offload {

// The tightest CPU quota, in cores, on this process's cgroup (v1 or v2) or an ancestor of it.
// `root` is where /proc and /sys are found.
std::optional<double> CgroupCpuQuota(const std::filesystem::path& root = "/");

// The cores in the affinity mask, capped by the container's quota. At least 1.
int AvailableCpus();

}  // namespace glm_offload
