#include "wire/resolver.h"

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/socket_address.h"
#include "base/status_macros.h"
#include "base/thread.h"

namespace glm_offload::wire {
namespace {

absl::Status Append(absl::string_view name, HostSyntax syntax, Resolution& resolution) {
  ASSIGN_OR_RETURN(const std::vector<SocketAddress> addresses, Resolve(name, syntax));
  for (const SocketAddress& address : addresses) resolution.addresses.push_back(address.ToTarget());
  return absl::OkStatus();
}

// UNAVAILABLE if it takes a look-up that `syntax` forbids.
absl::StatusOr<Resolution> ResolveNow(const std::string& target, HostSyntax syntax) {
  Resolution resolution;
  absl::string_view rest = target;
  if (absl::ConsumePrefix(&rest, "ipv4:") || absl::ConsumePrefix(&rest, "ipv6:")) {
    for (const absl::string_view address : absl::StrSplit(absl::StripPrefix(rest, "///"), ',')) {
      RETURN_IF_ERROR(Append(address, HostSyntax::kNumberOnly, resolution));
    }
    return resolution;
  }
  if (!absl::ConsumePrefix(&rest, "dns:///")) absl::ConsumePrefix(&rest, "dns:");
  const absl::string_view scheme = rest.substr(0, rest.find(':'));
  if (scheme == "unix" || scheme == "unix-abstract" || scheme == "vsock" || scheme == "xds" ||
      absl::StrContains(rest, '/') || UsesProxy(rest)) {
    return Resolution{{target}};
  }
  if (syntax == HostSyntax::kNameOrNumber) resolution.authority = std::string(rest);
  RETURN_IF_ERROR(Append(rest, syntax, resolution));
  return resolution;
}

}  // namespace

std::shared_future<absl::StatusOr<Resolution>> ResolveTarget(const std::string& target) {
  const auto promise = std::make_shared<std::promise<absl::StatusOr<Resolution>>>();
  const auto look_up = [=] { promise->set_value(ResolveNow(target, HostSyntax::kNameOrNumber)); };
  std::shared_future<absl::StatusOr<Resolution>> future = promise->get_future();
  if (absl::StatusOr<Resolution> fixed = ResolveNow(target, HostSyntax::kNumberOnly); fixed.ok()) {
    promise->set_value(std::move(fixed));
  } else if (const absl::Status started = StartDetachedThread("resolver", look_up); !started.ok()) {
    promise->set_value(absl::UnavailableError(started.message()));
  }
  return future;
}

bool UsesProxy(absl::string_view address) {
  const char* proxy = std::getenv("grpc_proxy");
  return proxy != nullptr && *proxy != '\0' && !IsLocalAddress(address);
}

}  // namespace glm_offload::wire
