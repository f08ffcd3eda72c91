#include "base/cpu_limit.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <thread>

#include "base/cgroup.h"

namespace glm_offload {
namespace {

std::optional<double> QuotaOfGroup(const std::filesystem::path& group) {
  double quota = 0;
  double period = 0;
  // "max" (v2) and -1 (v1) both mean no limit, and both leave no positive quota.
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return quota / period;
}

}  // namespace

std::optional<double> CgroupCpuQuota(const std::filesystem::path& root) {
  std::optional<double> tightest;
  for (const std::filesystem::path& group : CgroupFolders(root)) {
    const std::optional<double> quota = QuotaOfGroup(group);
    if (quota && (!tightest || *quota < *tightest)) tightest = quota;
  }
  return tightest;
}

int AvailableCpus() {
  cpu_set_t mask;
  int cpus = sched_getaffinity(0, sizeof(mask), &mask) == 0
                 ? CPU_COUNT(&mask)
                 : static_cast<int>(std::thread::hardware_concurrency());
  // Rounding down: a thread that the kernel throttles holds up all the others.
  if (const std::optional<double> quota = CgroupCpuQuota()) {
    cpus = std::min(cpus, static_cast<int>(*quota));
  }
  return std::max(cpus, 1);
}

}  // namespace glm_offload
