#pragma once

#include <cstdint>
#include <string>

#include "absl/time/time.h"
#include "engine/keyring.h"

namespace glm_offload {

struct Caller {
  // The same for all who share one allowance of the queue: the calls of one gRPC connection, or
  // the direct connections of one client.
  uint64_t connection = 0;
  absl::Time deadline = absl::InfiniteFuture();
  bool local = false;  // On a Unix socket or loopback.
  // Its requests come on a thread that has nothing else to do until their replies.
  bool has_own_thread = false;
  Credential credential;
  // For the log.
  std::string peer;
  std::string process;  // Known only on a Unix socket of our own.
  std::string request_id;
  std::string traceparent;
};

}  // namespace glm_offload
