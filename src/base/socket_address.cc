#include "base/socket_address.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <sys/un.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"

namespace glm_offload {
namespace {

struct HostAndPort {
  std::string host;
  std::string port;
};

HostAndPort SplitHostAndPort(absl::string_view text) {
  absl::string_view port = "443";
  const size_t colon = text.rfind(':');
  // The last colon of a bare IPv6 address does not start a port.
  if (colon != text.npos && (colon == text.find(':') || text[colon - 1] == ']')) {
    port = text.substr(colon + 1);
    text = text.substr(0, colon);
  }
  return {std::string(absl::StripSuffix(absl::StripPrefix(text, "["), "]")), std::string(port)};
}

}  // namespace

std::string SocketAddress::ToString() const {
  char host[NI_MAXHOST] = "";
  char port[NI_MAXSERV] = "";
  getnameinfo(get(), size, host, sizeof(host), port, sizeof(port), NI_NUMERICHOST | NI_NUMERICSERV);
  return family() == AF_INET6 ? absl::StrCat("[", host, "]:", port) : absl::StrCat(host, ":", port);
}

std::string SocketAddress::ToTarget() const {
  if (family() == AF_UNIX) return "unix:";
  const std::string text = ToString();
  // A socket that takes both families shows IPv4 peers so.
  if (absl::StartsWith(text, "[::ffff:") && absl::StrContains(text, '.')) {
    return "ipv4:" + absl::StrReplaceAll(text, {{"[::ffff:", ""}, {"]", ""}});
  }
  return (family() == AF_INET6 ? "ipv6:" : "ipv4:") + absl::StrReplaceAll(text, {{"%", "%25"}});
}

absl::StatusOr<SocketAddress> ParseTarget(absl::string_view target) {
  if (absl::ConsumePrefix(&target, "ipv4:") || absl::ConsumePrefix(&target, "ipv6:")) {
    const auto found =
        Resolve(absl::StrReplaceAll(target, {{"%25", "%"}}), HostSyntax::kNumberOnly);
    if (!found.ok()) return found.status();
    return found->front();
  }
  std::string name;
  if (absl::ConsumePrefix(&target, "unix://") || absl::ConsumePrefix(&target, "unix:")) {
    name = std::string(target);
  } else if (absl::ConsumePrefix(&target, "unix-abstract:")) {
    name = '\0' + std::string(target);
  }
  SocketAddress address{.size = static_cast<socklen_t>(sizeof(sa_family_t) + name.size())};
  auto& local = reinterpret_cast<sockaddr_un&>(address.storage);
  if (name.empty() || name.size() >= sizeof(local.sun_path)) {
    return absl::UnavailableError("expected a path of 1 to 107 bytes");
  }
  local.sun_family = AF_UNIX;
  name.copy(local.sun_path, name.size());
  return address;
}

std::string HostOf(absl::string_view host_and_port) { return SplitHostAndPort(host_and_port).host; }

absl::StatusOr<std::vector<SocketAddress>> Resolve(absl::string_view host_and_port,
                                                   HostSyntax syntax) {
  const auto failure = [&](absl::string_view reason) {
    return absl::UnavailableError(absl::StrCat("cannot resolve ", host_and_port, ": ", reason));
  };
  const HostAndPort name = SplitHostAndPort(host_and_port);
  // The C library would drop the high bits.
  if (int64_t port = 0; absl::SimpleAtoi(name.port, &port) && port > UINT16_MAX) {
    return failure("the port is over 65535");
  }
  const addrinfo hints{.ai_flags = syntax == HostSyntax::kNumberOnly ? AI_NUMERICHOST : 0,
                       .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  if (const int error = getaddrinfo(name.host.c_str(), name.port.c_str(), &hints, &list)) {
    return failure(error == EAI_SYSTEM ? std::strerror(errno) : gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(list, freeaddrinfo);
  std::vector<SocketAddress> addresses;
  for (; list != nullptr; list = list->ai_next) {
    SocketAddress address{.size = list->ai_addrlen};
    std::memcpy(address.get(), list->ai_addr, address.size);
    if (std::ranges::count(addresses, address.ToString(), &SocketAddress::ToString) == 0) {
      addresses.push_back(address);
    }
  }
  return addresses;
}

absl::StatusOr<FileDescriptor> ListenOn(const SocketAddress& address, int type) {
  FileDescriptor listener(socket(address.family(), type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const auto set = [&](int level, int option, int value) {
    return setsockopt(listener.get(), level, option, &value, sizeof(value)) == 0;
  };
  if (listener.valid() && set(SOL_SOCKET, SO_REUSEADDR, 1) &&
      (address.family() != AF_INET6 || set(IPPROTO_IPV6, IPV6_V6ONLY, 0)) &&
      bind(listener.get(), address.get(), address.size) == 0 &&
      listen(listener.get(), SOMAXCONN) == 0) {
    return listener;
  }
  if (errno == EADDRINUSE) return absl::AlreadyExistsError("it is in use");
  return absl::UnavailableError(errno == EADDRNOTAVAIL ? "it is not an address of this host"
                                                       : std::strerror(errno));
}

bool IsLocalAddress(absl::string_view address) {
  if (absl::StartsWith(address, "unix:") || absl::StartsWith(address, "unix-abstract:")) {
    return true;
  }
  const std::string host =
      SplitHostAndPort(
          absl::StrReplaceAll(address, {{"ipv4:", ""}, {"ipv6:", ""}, {"%5B", "["}, {"%5D", "]"}}))
          .host;
  in_addr v4;
  in6_addr v6;
  if (inet_pton(AF_INET, host.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET;
  if (inet_pton(AF_INET6, host.c_str(), &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
  return host == "localhost";
}

}  // namespace glm_offload
