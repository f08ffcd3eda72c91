#include "client/python/process.h"

#include <Python.h>
#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <utility>

#include "absl/time/clock.h"
#include "base/arithmetic.h"

namespace glm_offload::python {
namespace {

constexpr absl::Duration kExitTimeout = absl::Seconds(2);

std::atomic<bool> forked = false;
std::atomic<bool> exiting = false;
std::atomic<int> running_calls = 0;

void EndCalls() {
  if (forked) return;
  exiting = true;
  const absl::Time deadline = absl::Now() + kExitTimeout;
  while (running_calls > 0 && absl::Now() < deadline) absl::SleepFor(absl::Milliseconds(1));
}

// gRPC allocates every read afresh, and glibc trims those blocks until it has seen a large one
// freed. Showing it one has the effect of any freed tensor, and unlike mallopt it overrides no
// setting of the program's.
void RaiseMallocThresholds() {
  void* volatile block = std::malloc(31 * kMiB);
  std::free(block);
}

}  // namespace

void PrepareProcess() {
  static bool prepared = false;
  if (std::exchange(prepared, true)) return;
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  Py_AtExit(EndCalls);
  RaiseMallocThresholds();
}

bool Forked() { return forked; }
bool Exiting() { return exiting; }

RunningCall::RunningCall() { ++running_calls; }
RunningCall::~RunningCall() { --running_calls; }

}  // namespace glm_offload::python
