#pragma once

#include <string>

#include "absl/time/time.h"

namespace glm_offload {

struct Caller {
  absl::Time deadline = absl::InfiniteFuture();
  bool local = false;  // On a Unix socket or loopback.
  // For the log.
  std::string peer;
  std::string request_id;
  std::string traceparent;
};

}  // namespace glm_offload
