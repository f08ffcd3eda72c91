// Accepts the connections to one address.
//
// gRPC's own listener stops for good at the first error, such as a moment at the limit on open
// files. This one leaves the connections waiting and tries again.
#pragma once

#include <sys/socket.h>

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/file_descriptor.h"

namespace glm_offload {

class Listener {
 public:
  // `address` is HOST:PORT, unix:PATH or unix-abstract:NAME. 0.0.0.0 and [::] both mean every
  // address of either family. A TCP connection ends when its peer has taken no data for
  // `send_timeout`. A Unix socket may have another `type`.
  static absl::StatusOr<std::unique_ptr<Listener>> Open(const std::string& address,
                                                        absl::Duration send_timeout,
                                                        int type = SOCK_STREAM);
  ~Listener();

  // With the port that the system chose, if it was asked to.
  const std::string& address() const { return address_; }

  // From now on a thread passes each connection, which does not block, to `on_connection`. It waits
  // a moment for the first bytes, which show the protocol.
  using OnConnection = std::function<void(int listening_socket, FileDescriptor connection)>;
  absl::Status Start(OnConnection on_connection);

 private:
  Listener() = default;

  absl::Status ListenOnUnixSocket(int type);
  absl::Status ListenOnTcp(absl::Duration send_timeout);
  void Run(const OnConnection& on_connection);

  std::string address_;
  std::string socket_file_;
  std::vector<FileDescriptor> sockets_;
  std::jthread thread_;
};

}  // namespace glm_offload
