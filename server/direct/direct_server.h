// Serves the connections that bypass gRPC, each on a thread of its own.
//
// That thread reads a request, runs its batch if the device is idle, and writes the reply, so a
// lone call wakes no other. One more thread watches for callers that hang up meanwhile.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <thread>

#include "server/direct/link.h"

namespace glm_offload {

// Thread-safe.
class DirectServer {
 public:
  static absl::StatusOr<std::unique_ptr<DirectServer>> Start(ServerState& state,
                                                             Reporter& reporter);
  // Cancels the running requests, and waits for them.
  ~DirectServer();

  // If there is no room or no thread for the link, this closes it, and its client uses gRPC.
  void Serve(std::unique_ptr<Link> link);

 private:
  struct Connection {
    std::unique_ptr<Link> link;
    std::shared_ptr<Session> session;  // Once it has shown its credentials.
  };

  DirectServer(ServerState& state, Reporter& reporter) : state_(state), reporter_(reporter) {}

  void RunConnection(uint64_t id, Link& link);
  void AnswerRequests(uint64_t id, Link& link, Session& session);
  // Notes a request, and says whether no other connection has sent one lately.
  bool IsAlone(uint64_t id, absl::Time now);
  void Remove(uint64_t id);
  void WatchForHangUps();

  ServerState& state_;
  Reporter& reporter_;
  FileDescriptor stop_;
  FileDescriptor hang_ups_;
  std::atomic<uint64_t> last_caller_ = 0;  // The connection that sent the last request.
  std::atomic<int64_t> shared_until_nanos_ = 0;

  Mutex mutex_;
  CondVar thread_ended_;
  uint64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;
  int threads_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, Connection> connections_ ABSL_GUARDED_BY(mutex_);
  std::deque<uint64_t> unauthenticated_ ABSL_GUARDED_BY(mutex_);  // Oldest first.

  std::jthread watcher_;
};

}  // namespace glm_offload
