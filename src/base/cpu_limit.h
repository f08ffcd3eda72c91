// How many threads this process can keep busy.
#pragma once

#include <filesystem>
#include <optional>

#include "absl/time/time.h"

namespace glm_offload {

// The tightest CPU quota, in cores, on this process's cgroup (v1 or v2) or an ancestor of it.
// `root` is where /proc and /sys are found.
std::optional<double> CgroupCpuQuota(const std::filesystem::path& root = "/");

// The cores in the affinity mask, capped by the container's quota. At least 1.
int AvailableCpus();

// How long to wait busily for a small call. Waking a thread costs a fifth of one on a GPU, but
// spinning pays only with cores to spare.
absl::Duration SpinTime();

}  // namespace glm_offload
