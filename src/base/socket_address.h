// Network addresses as people write them: HOST:PORT, with an IPv6 host in brackets.
#pragma once

#include <sys/socket.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/file_descriptor.h"

namespace glm_offload {

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t size = sizeof(storage);

  int family() const { return storage.ss_family; }
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  // Such as "10.0.0.1:80" or "[::1]:80".
  std::string ToString() const;
  // As gRPC spells it, such as "ipv4:10.0.0.1:80". A Unix socket's is only "unix:".
  std::string ToTarget() const;
};

enum class HostSyntax { kNameOrNumber, kNumberOnly };

// The TCP addresses of HOST:PORT, each once. Without a port it is 443, as in gRPC. Looking up a
// name may block for many seconds. UNAVAILABLE if there is no address.
absl::StatusOr<std::vector<SocketAddress>> Resolve(absl::string_view host_and_port,
                                                   HostSyntax syntax = HostSyntax::kNameOrNumber);

// The one address that a gRPC target names with ipv4:, ipv6:, unix: or unix-abstract:.
absl::StatusOr<SocketAddress> ParseTarget(absl::string_view target);

// HOST:PORT without the port and the brackets.
std::string HostOf(absl::string_view host_and_port);

// A listening socket that does not block, and that takes both families on [::]. The error is
// ALREADY_EXISTS if the address is in use, and its message does not repeat the address.
absl::StatusOr<FileDescriptor> ListenOn(const SocketAddress& address, int type = SOCK_STREAM);

// True for a Unix socket or a loopback address, as --listen or gRPC spells it.
bool IsLocalAddress(absl::string_view address);

}  // namespace glm_offload
