#include "server/grpc/shed_calls.h"

#include <atomic>

#include "absl/strings/match.h"

namespace glm_offload {
namespace {

std::atomic<int> shed_calls = 0;

}  // namespace

void NoteTraceLine(absl::string_view line) {
  if (absl::StrContains(line, " - abandon stream id ")) ++shed_calls;
}

absl::Status TakeShedCall() {
  int count = shed_calls;
  while (count > 0 && !shed_calls.compare_exchange_weak(count, count - 1)) {
  }
  if (count == 0) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      "gRPC shed a call to free its buffers; see --max_transport_mib");
}

}  // namespace glm_offload
