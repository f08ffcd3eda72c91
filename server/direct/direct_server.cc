#include "server/direct/direct_server.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <cerrno>
#include <fstream>
#include <future>

#include "absl/strings/str_format.h"
#include "base/busy_poll.h"
#include "base/status_macros.h"
#include "base/thread.h"

namespace glm_offload {
namespace {

constexpr uint64_t kStopId = 0;
constexpr size_t kMaxConnections = 1024;
// Anyone can connect, and must neither use up our threads nor keep others out.
constexpr size_t kMaxUnauthenticated = 256;
constexpr absl::Duration kGreetingTimeout = absl::Seconds(10);
// Only a lone caller's thread polls. With others about, the cores and the device are kept awake.
constexpr absl::Duration kAloneAfter = absl::Milliseconds(10);
// A front end's long pause after its last layer says nothing about the next few.
constexpr int kPollsAfterShortPause = 4;
// For the replies to the requests that have arrived.
constexpr absl::Duration kLastReplies = absl::Milliseconds(200);

// A request that has arrived still gets its answer, so its caller knows whether to repeat it.
void StopReading(const Link& link) { shutdown(link.socket().get(), SHUT_RD); }
void HangUp(const Link& link) { shutdown(link.socket().get(), SHUT_RDWR); }

// A process has a connection for each request in flight, and they share one allowance.
void IdentifyProcess(const FileDescriptor& socket, Caller& caller) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 ||
      peer.uid == static_cast<uid_t>(-1)) {
    return;
  }
  // In another PID namespace, as a sidecar is by default, the pid is 0 and there is no name.
  std::string name;
  std::getline(std::ifstream(absl::StrFormat("/proc/%d/comm", peer.pid)), name);
  caller.connection = peer.pid;
  caller.process =
      absl::StrFormat("%s%spid %d, uid %d", name, name.empty() ? "" : ", ", peer.pid, peer.uid);
}

struct Answer {
  absl::StatusOr<TensorReply> reply;
  ServerState::Pass pass;
};

Answer ForwardAndWait(Session& session, TensorRequest request) {
  if (auto* unread = std::get_if<UnreadPayload>(&request.payload)) {
    unread->read = [&session, read = std::move(unread->read)](std::byte* room) {
      return read(room).ok() ? absl::OkStatus() : session.Cancel();
    };
  }
  const auto promise = std::make_shared<std::promise<Answer>>();
  session.Forward(std::move(request),
                  [promise](absl::StatusOr<TensorReply> reply, ServerState::Pass pass) {
                    promise->set_value({std::move(reply), std::move(pass)});
                  });
  return promise->get_future().get();
}

}  // namespace

absl::StatusOr<std::unique_ptr<DirectServer>> DirectServer::Start(ServerState& state,
                                                                  Reporter& reporter) {
  std::unique_ptr<DirectServer> server(new DirectServer(state, reporter));
  server->stop_ = FileDescriptor(eventfd(0, EFD_CLOEXEC));
  if (server->stop_.valid()) server->hang_ups_ = FileDescriptor(epoll_create1(EPOLL_CLOEXEC));
  epoll_event stop{EPOLLIN, {.u64 = kStopId}};
  if (!server->hang_ups_.valid() ||
      epoll_ctl(server->hang_ups_.get(), EPOLL_CTL_ADD, server->stop_.get(), &stop) != 0) {
    return absl::ErrnoToStatus(errno, "cannot watch direct connections");
  }
  ASSIGN_OR_RETURN(server->watcher_,
                   StartThread("hang-ups", [&self = *server] { self.WatchForHangUps(); }));
  return server;
}

DirectServer::~DirectServer() {
  const MutexLock lock(mutex_);
  for (const auto& [id, connection] : connections_) StopReading(*connection.link);
  const absl::Time end = absl::Now() + kLastReplies;
  while (threads_ > 0 && thread_ended_.WaitUntil(mutex_, end)) {
  }
  for (const auto& [id, connection] : connections_) HangUp(*connection.link);
  while (threads_ > 0) thread_ended_.Wait(mutex_);
  eventfd_write(stop_.get(), 1);
}

void DirectServer::Serve(std::unique_ptr<Link> link) {
  const MutexLock lock(mutex_);
  if (connections_.size() - unauthenticated_.size() >= kMaxConnections) return;
  const uint64_t id = ++last_id_;
  const auto run = [this, id, &link = *link] {
    RunConnection(id, link);
    Remove(id);
  };
  if (!StartDetachedThread("connection", run).ok()) return;
  ++threads_;
  connections_[id].link = std::move(link);
  unauthenticated_.push_back(id);
  if (unauthenticated_.size() > kMaxUnauthenticated) {
    HangUp(*connections_.at(unauthenticated_.front()).link);
    unauthenticated_.pop_front();
  }
}

void DirectServer::RunConnection(uint64_t id, Link& link) {
  Caller caller{.has_own_thread = true};
  IdentifyProcess(link.socket(), caller);
  CallDeadline deadline(absl::Now() + kGreetingTimeout);
  if (const absl::Status greeted = link.Greet(caller, deadline); !greeted.ok()) {
    if (absl::IsUnauthenticated(greeted)) reporter_.RecordRequest(caller, greeted, {});
    return;
  }
  const auto session = std::make_shared<Session>(std::move(caller), state_, reporter_);
  MutexLock lock(mutex_);
  std::erase(unauthenticated_, id);
  connections_.at(id).session = session;
  lock.Unlock();
  epoll_event hang_up{EPOLLRDHUP | EPOLLONESHOT, {.u64 = id}};
  if (epoll_ctl(hang_ups_.get(), EPOLL_CTL_ADD, link.socket().get(), &hang_up) != 0) return;
  const std::stop_callback revocation(session->caller().credential.revoked, [&] {
    // A running request may finish, so that a rotation spoils no shared buffer.
    epoll_ctl(hang_ups_.get(), EPOLL_CTL_DEL, link.socket().get(), nullptr);
    StopReading(link);
  });
  AnswerRequests(id, link, *session);
}

void DirectServer::AnswerRequests(uint64_t id, Link& link, Session& session) {
  CallDeadline until_closed(absl::InfiniteFuture());
  int polls_left = 0;
  for (absl::Time replied = absl::InfinitePast();;) {
    absl::StatusOr<TensorRequest> request = link.Receive(until_closed);
    if (!request.ok()) {
      if (!absl::IsInvalidArgument(request.status())) return;
      session.Refuse(request.status(), "");
      return link.Send(ReplyWith(request.status()), {}, until_closed).IgnoreError();
    }
    const absl::Time received = absl::Now();
    polls_left = received - replied < kLongestPolledPause ? kPollsAfterShortPause
                                                          : std::max(polls_left - 1, 0);
    const bool alone = IsAlone(id, received);

    Answer answer = ForwardAndWait(session, *std::move(request));
    v1::SharedMemoryReply reply = ReplyWith(answer.reply.status());
    absl::Span<const std::byte> data;
    if (answer.reply.ok()) {
      *reply.mutable_response() = std::move(answer.reply->message);
      data = answer.reply->data;
    }
    if (!link.Send(reply, data, until_closed).ok() ||
        session.caller().credential.revoked.stop_requested())
      return;

    replied = absl::Now();
    const bool poll = alone && polls_left > 0 && BusyPollingPays(replied - received, replied);
    until_closed.BusyPollUntil(poll ? replied + kLongestPolledPause : absl::InfinitePast());
  }
}

bool DirectServer::IsAlone(uint64_t id, absl::Time now) {
  if (last_caller_.exchange(id) != id) shared_until_nanos_ = absl::ToUnixNanos(now + kAloneAfter);
  return absl::ToUnixNanos(now) >= shared_until_nanos_;
}

void DirectServer::Remove(uint64_t id) {
  MutexLock lock(mutex_);
  std::erase(unauthenticated_, id);
  auto connection = connections_.extract(id);
  lock.Unlock();
  connection = {};  // Giving pinned memory back waits for the GPU.
  lock.Lock();
  --threads_;
  thread_ended_.SignalAll();
}

void DirectServer::WatchForHangUps() {
  while (true) {
    epoll_event event{};
    if (epoll_wait(hang_ups_.get(), &event, 1, -1) != 1) continue;
    if (event.data.u64 == kStopId) return;
    MutexLock lock(mutex_);
    const auto found = connections_.find(event.data.u64);
    if (found == connections_.end()) continue;
    const std::shared_ptr<Session> session = found->second.session;
    lock.Unlock();
    session->Cancel().IgnoreError();
  }
}

}  // namespace glm_offload
