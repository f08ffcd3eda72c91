#include "server/local/shared_memory_server.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <cerrno>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/cpu_limit.h"
#include "base/status_macros.h"
#include "base/thread.h"
#include "engine/access.h"
#include "wire/local_socket.h"

namespace glm_offload {
namespace {

constexpr uint64_t kListenerId = ~uint64_t{0};
constexpr uint64_t kStopId = kListenerId - 1;
// Any local process can connect, and must not use up our file descriptors.
constexpr size_t kMaxUnauthenticated = 256;
constexpr int kAcceptRetryMilliseconds = 100;

v1::SharedMemoryReply ReplyWith(const absl::Status& status) {
  v1::SharedMemoryReply reply;
  reply.set_code(status.raw_code());
  reply.set_message(std::string(status.message()));
  return reply;
}

// A process has a connection for each request in flight, and they share one allowance.
uint64_t ProcessOf(const FileDescriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer.pid;
}

}  // namespace

struct SharedMemoryServer::Connection {
  FileDescriptor socket;
  std::shared_ptr<Session> session;  // Once it has shown the ticket.
  SharedMemoryPayload memory;
  std::atomic<bool> busy = false;
  std::optional<std::stop_callback<std::function<void()>>> revocation;
};

absl::StatusOr<std::unique_ptr<SharedMemoryServer>> SharedMemoryServer::Start(int64_t max_bytes,
                                                                              Keyring& keyring,
                                                                              ServerState& state,
                                                                              Reporter& reporter) {
  std::unique_ptr<SharedMemoryServer> server(
      new SharedMemoryServer(max_bytes, keyring, state, reporter));
  v1::SharedMemoryTicket& ticket = server->ticket_;
  ASSIGN_OR_RETURN(const std::string name, NewSecret());
  ticket.set_socket_name(absl::BytesToHexString(name));
  ASSIGN_OR_RETURN(*ticket.mutable_server_secret(), NewSecret());
  ASSIGN_OR_RETURN(server->listener_, wire::ListenLocally(ticket.socket_name()));
  server->stop_ = FileDescriptor(eventfd(0, EFD_CLOEXEC));
  server->events_ = FileDescriptor(epoll_create1(EPOLL_CLOEXEC));
  // Edge-triggered, or a connection that cannot be accepted would keep the thread spinning.
  if (!server->Watch(server->listener_, kListenerId, EPOLLIN | EPOLLET) ||
      !server->Watch(server->stop_, kStopId, EPOLLIN)) {
    return absl::ErrnoToStatus(errno, "cannot wait for callers of shared memory");
  }
  ASSIGN_OR_RETURN(server->thread_,
                   StartThread("shared memory", [&self = *server] { self.Run(); }));
  return server;
}

SharedMemoryServer::~SharedMemoryServer() { eventfd_write(stop_.get(), 1); }

bool SharedMemoryServer::Watch(const FileDescriptor& file, uint64_t id, uint32_t events) {
  epoll_event event{events, {.u64 = id}};
  return epoll_ctl(events_.get(), EPOLL_CTL_ADD, file.get(), &event) == 0;
}

void SharedMemoryServer::Run() {
  const absl::Duration spin = SpinTime();
  absl::Time spin_until = absl::InfinitePast();
  bool accepted_all = true;
  while (true) {
    epoll_event ready[64];
    const int timeout = accepted_all ? -1 : kAcceptRetryMilliseconds;
    const int count =
        epoll_wait(events_.get(), ready, std::size(ready), absl::Now() < spin_until ? 0 : timeout);
    if (!accepted_all) accepted_all = AcceptAll();
    for (int i = 0; i < count; ++i) {
      const uint64_t id = ready[i].data.u64;
      if (id == kStopId) {
        while (!connections_.empty()) Close(connections_.begin()->first);
        return;
      }
      if (id == kListenerId) accepted_all = AcceptAll();
      const auto found = connections_.find(id);
      if (found == connections_.end()) continue;
      const bool authenticated = found->second->session != nullptr;
      if (!authenticated) std::erase(unauthenticated_, id);
      if (!(authenticated ? Forward(found->second) : Authenticate(*found->second))) Close(id);
    }
    // A caller's next layer follows soon. On a CPU, spinning would take a core from this one.
    const Engine* engine = count > 0 ? state_.engine() : nullptr;
    if (engine != nullptr && !engine->capabilities().uses_host_cores)
      spin_until = absl::Now() + spin;
  }
}

bool SharedMemoryServer::AcceptAll() {
  while (true) {
    FileDescriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!socket.valid()) return errno == EAGAIN;
    const uint64_t id = next_id_++;
    if (!Watch(socket, id, EPOLLIN)) continue;
    (connections_[id] = std::make_shared<Connection>())->socket = std::move(socket);
    unauthenticated_.push_back(id);
    if (unauthenticated_.size() > kMaxUnauthenticated) {
      Close(unauthenticated_.front());
      unauthenticated_.pop_front();
    }
  }
}

bool SharedMemoryServer::Authenticate(Connection& connection) {
  v1::SharedMemoryHello hello;
  if (!wire::ReceivePacket(connection.socket, hello)) return false;
  const absl::StatusOr<Credential> credential = keyring_.CheckTicket(hello.caller_secret());
  if (!credential.ok()) return false;
  connection.revocation.emplace(credential->revoked,
                                [&] { shutdown(connection.socket.get(), SHUT_RDWR); });
  const Caller caller{.connection = ProcessOf(connection.socket),
                      .local = true,
                      .credential = *credential,
                      .peer = "shared memory"};
  connection.session = std::make_shared<Session>(caller, state_, reporter_);
  const absl::StatusOr<FileDescriptor> file = AllocateSharedMemory(hello.size_bytes(), connection);
  v1::SharedMemoryReply reply = ReplyWith(file.status());
  reply.set_server_secret(ticket_.server_secret());
  return wire::SendPacket(connection.socket, reply, file.ok() ? &*file : nullptr) && file.ok();
}

absl::StatusOr<FileDescriptor> SharedMemoryServer::AllocateSharedMemory(int64_t bytes,
                                                                        Connection& connection) {
  ASSIGN_OR_RETURN(const ServerState::Pass engine, state_.Enter());
  if (bytes <= 0 || bytes % kMiB != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("expected a positive multiple of 1 MiB, got %d", bytes));
  }
  if (bytes > max_bytes_ - *allocated_bytes_) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "no room for %d bytes of shared memory with %d of %d in use; see --max_shared_mib", bytes,
        allocated_bytes_->load(), max_bytes_));
  }
  ASSIGN_OR_RETURN(FileDescriptor file, wire::CreateSealedMemory(bytes));
  ASSIGN_OR_RETURN(std::shared_ptr<std::byte> memory, wire::MapSealedMemory(file, bytes));
  ASSIGN_OR_RETURN(memory, engine->allocator().PinHostMemory(memory, bytes));
  *allocated_bytes_ += bytes;
  const auto release = [memory, bytes, allocated = allocated_bytes_](std::byte*) mutable {
    memory.reset();
    *allocated -= bytes;
  };
  connection.memory = {{memory.get(), release}, bytes};
  return file;
}

bool SharedMemoryServer::Forward(const std::shared_ptr<Connection>& connection) {
  TensorRequest request{.payload = connection->memory};
  if (!wire::ReceivePacket(connection->socket, request.message) ||
      connection->busy.exchange(true)) {
    return false;
  }
  const auto send = [connection](absl::StatusOr<TensorReply> result, ServerState::Pass /*pass*/) {
    v1::SharedMemoryReply reply = ReplyWith(result.status());
    if (result.ok()) *reply.mutable_response() = std::move(result->message);
    connection->busy = false;
    if (!wire::SendPacket(connection->socket, reply)) shutdown(connection->socket.get(), SHUT_RDWR);
  };
  connection->session->Forward(std::move(request), send);
  return true;
}

void SharedMemoryServer::Close(uint64_t id) {
  const std::shared_ptr<Connection> connection = connections_.extract(id).mapped();
  // A running request keeps the socket open.
  epoll_ctl(events_.get(), EPOLL_CTL_DEL, connection->socket.get(), nullptr);
  shutdown(connection->socket.get(), SHUT_RDWR);
  if (connection->session != nullptr) connection->session->Cancel().IgnoreError();
}

}  // namespace glm_offload
