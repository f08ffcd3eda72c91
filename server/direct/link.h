// How one connection that bypasses gRPC carries requests and replies.
#pragma once

#include "base/call_deadline.h"
#include "base/file_descriptor.h"
#include "engine/session.h"

namespace glm_offload {

// One thread uses a link. Shutting its socket down ends that thread's waits.
class Link {
 public:
  virtual ~Link() = default;

  virtual const FileDescriptor& socket() const = 0;

  // Reads the caller's first message, fills in what that shows, and answers it.
  virtual absl::Status Greet(Caller& caller, CallDeadline& deadline) = 0;
  virtual absl::StatusOr<TensorRequest> Receive(CallDeadline& deadline) = 0;
  virtual absl::Status Send(const v1::SharedMemoryReply& reply, absl::Span<const std::byte> data,
                            CallDeadline& deadline) = 0;
};

inline v1::SharedMemoryReply ReplyWith(const absl::Status& status) {
  v1::SharedMemoryReply reply;
  reply.set_code(status.raw_code());
  reply.set_message(std::string(status.message()));
  reply.set_interrupted(status.GetPayload(kInterrupted).has_value());
  return reply;
}

}  // namespace glm_offload
