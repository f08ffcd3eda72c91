// Round trips with no protocol at all.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cstring>
#include <thread>

#include "base/file_descriptor.h"
#include "bench/plain_calls.h"

namespace glm_offload::bench {
namespace {

class Socket {
 public:
  explicit Socket(int fd = socket(AF_INET, SOCK_STREAM, 0)) : fd_(fd) {
    const int on = 1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  }

  int fd() const { return fd_.get(); }
  bool Send(std::string_view data) const {
    return send(fd(), data.data(), data.size(), MSG_NOSIGNAL) == std::ssize(data);
  }
  bool Receive(std::string& data) const {
    return recv(fd(), data.data(), data.size(), MSG_WAITALL) == std::ssize(data);
  }

 private:
  FileDescriptor fd_;
};

absl::Status SocketError() {
  return absl::UnavailableError(std::string("TCP echo: ") + std::strerror(errno));
}

}  // namespace

absl::StatusOr<RoundTrip> TcpEcho(const Bf16Rows& rows) {
  const Socket listener;
  const auto caller = std::make_shared<Socket>();
  sockaddr_in loopback{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* address = reinterpret_cast<sockaddr*>(&loopback);
  socklen_t size = sizeof(loopback);
  if (bind(listener.fd(), address, size) != 0 || listen(listener.fd(), 1) != 0 ||
      getsockname(listener.fd(), address, &size) != 0 ||
      connect(caller->fd(), address, size) != 0) {
    return SocketError();
  }
  // It ends when the caller's socket closes.
  std::thread([fd = accept(listener.fd(), nullptr, nullptr), buffer = rows.data]() mutable {
    const Socket server(fd);
    while (server.Receive(buffer) && server.Send(buffer)) {
    }
  }).detach();
  return [&rows, caller,
          answer = std::string(rows.data.size(), 0)]() mutable -> absl::StatusOr<std::string_view> {
    if (!caller->Send(rows.data) || !caller->Receive(answer)) return SocketError();
    return answer;
  };
}

}  // namespace glm_offload::bench
