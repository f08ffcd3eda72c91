// Serves callers on this host through memory that both map, with no gRPC in a call's path.
//
// A caller that has the ticket connects to a local socket and receives memory of its own, which the
// server creates and seals. It writes a tensor there, sends the request without data, and finds the
// result in the same place. Closing the socket cancels the request and gives the memory back.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <thread>

#include "base/file_descriptor.h"
#include "engine/session.h"

namespace glm_offload {

class SharedMemoryServer {
 public:
  static absl::StatusOr<std::unique_ptr<SharedMemoryServer>> Start(int64_t max_bytes,
                                                                   Keyring& keyring,
                                                                   ServerState& state,
                                                                   Reporter& reporter);
  ~SharedMemoryServer();

  // Only for local callers with credentials.
  const v1::SharedMemoryTicket& ticket() const { return ticket_; }

 private:
  struct Connection;

  SharedMemoryServer(int64_t max_bytes, Keyring& keyring, ServerState& state, Reporter& reporter)
      : max_bytes_(max_bytes), keyring_(keyring), state_(state), reporter_(reporter) {}

  bool Watch(const FileDescriptor& file, uint64_t id, uint32_t events);
  void Run();
  // False if connections are still waiting, as at the limit on open files.
  bool AcceptAll();
  // These return false if the connection should close.
  bool Authenticate(Connection& connection);
  bool Forward(const std::shared_ptr<Connection>& connection);
  absl::StatusOr<FileDescriptor> AllocateSharedMemory(int64_t bytes, Connection& connection);
  void Close(uint64_t id);

  const int64_t max_bytes_;
  Keyring& keyring_;
  ServerState& state_;
  Reporter& reporter_;
  v1::SharedMemoryTicket ticket_;
  // Shared with the memory, which a running request may hold for longer than this server lasts.
  const std::shared_ptr<std::atomic<int64_t>> allocated_bytes_ =
      std::make_shared<std::atomic<int64_t>>();
  FileDescriptor listener_;
  FileDescriptor stop_;
  FileDescriptor events_;

  // Only thread_ uses these.
  uint64_t next_id_ = 0;
  std::map<uint64_t, std::shared_ptr<Connection>> connections_;
  std::deque<uint64_t> unauthenticated_;  // Oldest first.

  std::jthread thread_;
};

}  // namespace glm_offload
