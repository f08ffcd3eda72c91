#include "server/grpc/listener.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/un.h>

#include <cerrno>
#include <cstring>
#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "base/socket_address.h"
#include "base/status_macros.h"
#include "base/thread.h"

namespace glm_offload {
namespace {

constexpr absl::Duration kPauseAfterError = absl::Milliseconds(100);
// Past either limit, a connection that has sent nothing is passed on as it is.
constexpr absl::Duration kWaitForFirstBytes = absl::Seconds(2);
constexpr size_t kMaxSilent = 256;

void SetTcpOption(const FileDescriptor& socket, int name, int value) {
  setsockopt(socket.get(), IPPROTO_TCP, name, &value, sizeof(value));
}

bool RefusesConnections(const SocketAddress& address) {
  const FileDescriptor probe(socket(address.family(), SOCK_STREAM | SOCK_NONBLOCK, 0));
  return connect(probe.get(), address.get(), address.size) != 0 && errno == ECONNREFUSED;
}

// At the same place in both families.
in_port_t& PortOf(SocketAddress& address) {
  return reinterpret_cast<sockaddr_in*>(address.get())->sin_port;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Open(const std::string& address,
                                                         absl::Duration send_timeout, int type) {
  std::unique_ptr<Listener> listener(new Listener);
  listener->address_ = address;
  const bool is_unix =
      absl::StartsWith(address, "unix:") || absl::StartsWith(address, "unix-abstract:");
  const absl::Status status =
      is_unix ? listener->ListenOnUnixSocket(type) : listener->ListenOnTcp(send_timeout);
  if (status.ok()) return listener;
  return absl::UnavailableError(
      absl::StrCat("cannot listen for gRPC on ", address, ": ", status.message()));
}

Listener::~Listener() {
  for (const FileDescriptor& socket : sockets_) shutdown(socket.get(), SHUT_RDWR);
  if (!socket_file_.empty()) unlink(socket_file_.c_str());
}

absl::Status Listener::ListenOnUnixSocket(int type) {
  ASSIGN_OR_RETURN(const SocketAddress address, ParseTarget(address_));
  // Empty for an abstract socket.
  const std::string file = reinterpret_cast<const sockaddr_un&>(address.storage).sun_path;
  // A server that was killed leaves its socket file behind.
  std::error_code ignored;
  if (std::filesystem::is_socket(file, ignored) && RefusesConnections(address))
    unlink(file.c_str());
  ASSIGN_OR_RETURN(sockets_.emplace_back(), ListenOn(address, type));
  socket_file_ = file;
  return absl::OkStatus();
}

absl::Status Listener::ListenOnTcp(absl::Duration send_timeout) {
  ASSIGN_OR_RETURN(std::vector<SocketAddress> addresses,
                   Resolve(absl::StripPrefix(address_, "dns:///")));
  const std::string first = addresses[0].ToString();
  const bool wildcard = absl::StartsWith(first, "0.0.0.0:") || absl::StartsWith(first, "[::]:");
  in_port_t port = PortOf(addresses[0]);
  // The first takes both families, and the second is for a host without IPv6.
  if (wildcard) addresses = {Resolve("[::]:0").value()[0], Resolve("0.0.0.0:0").value()[0]};

  absl::Status failure;
  for (SocketAddress& address : addresses) {
    PortOf(address) = port;
    absl::StatusOr<FileDescriptor> socket = ListenOn(address);
    if (absl::IsAlreadyExists(socket.status())) return socket.status();
    failure = socket.status();
    if (!socket.ok()) continue;  // Such as localhost's ::1 on a host without IPv6.
    // Connections inherit these.
    SetTcpOption(*socket, TCP_NODELAY, 1);
    SetTcpOption(*socket, TCP_USER_TIMEOUT, absl::ToInt64Milliseconds(send_timeout));
    getsockname(socket->get(), address.get(), &address.size);
    port = PortOf(address);
    sockets_.push_back(*std::move(socket));
    if (wildcard) break;
  }
  if (sockets_.empty()) return failure;
  if (absl::EndsWith(address_, ":0")) {
    address_.replace(address_.size() - 1, 1, absl::StrCat(ntohs(port)));
  }
  return absl::OkStatus();
}

absl::Status Listener::Start(OnConnection on_connection) {
  ASSIGN_OR_RETURN(thread_,
                   StartThread("listener", [this, pass = std::move(on_connection)] { Run(pass); }));
  return absl::OkStatus();
}

void Listener::Run(const OnConnection& on_connection) {
  struct Silent {
    int listening_socket;
    FileDescriptor connection;
    absl::Time passed_on_at;
  };
  std::vector<Silent> silent;  // Oldest first.
  std::vector<pollfd> watched;
  bool failing = false;
  while (true) {
    watched.clear();
    for (const Silent& each : silent) watched.push_back({each.connection.get(), POLLIN});
    for (const FileDescriptor& socket : sockets_) watched.push_back({socket.get(), POLLIN});
    const int timeout = silent.empty() ? -1 : absl::ToInt64Milliseconds(kWaitForFirstBytes / 4);
    if (poll(watched.data(), watched.size(), timeout) < 0) absl::SleepFor(kPauseAfterError);

    const pollfd* event = watched.data();
    size_t count = silent.size();
    for (Silent& each : std::exchange(silent, {})) {
      const bool spoke = event++->revents != 0;
      if (spoke || count > kMaxSilent || absl::Now() >= each.passed_on_at) {
        --count;
        on_connection(each.listening_socket, std::move(each.connection));
      } else {
        silent.push_back(std::move(each));
      }
    }
    for (; event != watched.data() + watched.size(); ++event) {
      if ((event->revents & POLLHUP) != 0) return;  // The destructor has shut it down.
      if ((event->revents & POLLIN) == 0) continue;
      FileDescriptor connection(accept4(event->fd, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
      if (connection.valid()) {
        failing = false;
        silent.push_back({event->fd, std::move(connection), absl::Now() + kWaitForFirstBytes});
      } else if (errno != EAGAIN && errno != ECONNABORTED && errno != EINVAL) {
        if (!std::exchange(failing, true)) {
          spdlog::warn("new connections must wait: {}", std::strerror(errno));
        }
        absl::SleepFor(kPauseAfterError);
      }
    }
  }
}

}  // namespace glm_offload
