// Sends each chunk on an idle transport to its server, or on a new one: shared memory if the
// address is local and the server lends it, else a direct connection, and else a stream.
#pragma once

#include <vector>

#include "base/task_runner.h"
#include "client/cpp/transport/transport.h"

namespace glm_offload {

// Thread-safe.
class TransportPool {
 public:
  // Shared memory is given back `lifetime` after its last use. Any other transport is closed
  // `lifetime` after it opened: the next may be of a faster kind, or reach a new replica behind the
  // same address.
  explicit TransportPool(absl::Duration lifetime = absl::Seconds(5));
  ~TransportPool();

  absl::StatusOr<CallStats> Send(const std::shared_ptr<Endpoint>& server, Chunk& chunk,
                                 CallDeadline& deadline);

 private:
  struct Member {
    std::shared_ptr<Endpoint> server;
    int64_t size_class = 0;  // A power of two, from 1 MiB.
    uint64_t buffer_id = 0;  // Of the shared buffer that it is for, if any.
    TokenSource::Secret token;
    absl::Time expiry;
    std::unique_ptr<Transport> transport;
    absl::Duration last_call;
  };

  absl::StatusOr<std::unique_ptr<Transport>> Open(const Member& member, const SharedBuffer* buffer,
                                                  CallDeadline& deadline) const;
  void CloseExpired();
  // The caller destroys the result without the mutex.
  std::vector<Member> TakeIdle(absl::FunctionRef<bool(const Member&)> wanted)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const absl::Duration lifetime_;
  const uint64_t client_id_;
  Mutex mutex_;
  CondVar stop_;
  std::vector<Member> idle_ ABSL_GUARDED_BY(mutex_);  // The most recently used last.
  int in_use_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closer_runs_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  TaskRunner closer_{"idle transports", 1, absl::ZeroDuration()};
};

}  // namespace glm_offload
