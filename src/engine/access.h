// Who may call.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "engine/caller.h"

namespace glm_offload {

// 128 random bits.
absl::StatusOr<std::string> NewSecret();

// Takes a time that does not depend on how much of `given` is right.
bool SameSecret(absl::string_view given, absl::string_view secret);

absl::Status RequireLocal(const Caller& caller);

}  // namespace glm_offload
