#pragma once

#include "client/cpp/target.h"

namespace glm_offload {

// A device region, and the connection to the one replica that has it.
class LeasedRegion : public DeviceRegion {
 public:
  static absl::StatusOr<std::unique_ptr<DeviceRegion>> Open(Target& target, int64_t bytes,
                                                            Patience& patience);

  // Thread-safe.
  virtual absl::StatusOr<CallStats> Send(Chunk chunk) const = 0;
};

}  // namespace glm_offload
