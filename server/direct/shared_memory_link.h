// Serves callers on this host through memory that both map.
//
// A caller that has a ticket connects to a local socket, and either receives sealed memory or
// brings its own. It writes a tensor there, sends the request without data, and finds the result in
// the same memory. Closing the socket cancels the request and gives the memory back.
#pragma once

#include <atomic>

#include "server/direct/link.h"

namespace glm_offload {

// What all such links share. It must outlast them. Thread-safe.
class SharedMemoryHost {
 public:
  static absl::StatusOr<std::unique_ptr<SharedMemoryHost>> Create(int64_t max_bytes,
                                                                  Keyring& keyring,
                                                                  ServerState& state);

  // Without the caller's secret, which belongs to its credential.
  const v1::SharedMemoryTicket& ticket() const { return ticket_; }

  // For a connection to the ticket's socket.
  std::unique_ptr<Link> NewLink(FileDescriptor socket);

 private:
  class MemoryLink;

  SharedMemoryHost(int64_t max_bytes, Keyring& keyring, ServerState& state)
      : max_bytes_(max_bytes), keyring_(keyring), state_(state) {}

  // Creates `file` unless the caller has brought it.
  absl::StatusOr<SharedMemoryPayload> Map(int64_t bytes, FileDescriptor& file);

  const int64_t max_bytes_;
  Keyring& keyring_;
  ServerState& state_;
  v1::SharedMemoryTicket ticket_;
  // Shared with the memory, which a hung batch may hold for longer than this object lasts.
  const std::shared_ptr<std::atomic<int64_t>> mapped_bytes_ =
      std::make_shared<std::atomic<int64_t>>();
};

}  // namespace glm_offload
