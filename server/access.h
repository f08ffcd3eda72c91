// Who may call.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace glm_offload {

// Checks an `authorization` header, in a time that does not depend on how much of it is right. An
// empty `token` admits everyone.
absl::Status CheckBearerToken(absl::string_view token, absl::string_view header);

// True for a Unix socket or a loopback address, as --listen or gRPC's name for a peer spells it.
bool IsLocalAddress(absl::string_view address);

}  // namespace glm_offload
