// Chooses a device and puts the weights on it.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "backend/backend.h"
#include "backend/footprint.h"
#include "model/model.h"

namespace glm_offload {

// `device` is "auto", "cpu", "cuda" or "cuda:N". NOT_FOUND means that there is no such GPU; "auto"
// then logs the reason and uses the CPU. The backend does not refer to `model` afterwards.
absl::StatusOr<Backend> CreateBackend(const std::string& device, const Model& model,
                                      const BackendOptions& options);

// What "auto" would choose on this machine.
DeviceKind FindDeviceKind();

}  // namespace glm_offload
