// One open ForwardDenseStream, driven by whichever thread is calling.
//
// That thread polls the connection itself, so a call costs no hand-over between threads.
#pragma once

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace glm_offload {

class CallStream {
 public:
  CallStream(const std::shared_ptr<grpc::Channel>& channel,
             std::unique_ptr<grpc::ClientContext> context);
  ~CallStream();

  // Sends a request and waits for its reply, busily for the first `spin`. On return gRPC no longer
  // reads the request's memory. After an error the stream is of no more use.
  absl::StatusOr<grpc::ByteBuffer> Exchange(const grpc::ByteBuffer& request, absl::Time deadline,
                                            absl::Duration spin);

 private:
  // Waits for `operations`, and cancels the stream at the deadline. True if all succeeded.
  bool Await(int operations, absl::Time deadline, absl::Time spin_until = absl::InfinitePast());
  absl::Status Finish(absl::Time deadline);

  std::unique_ptr<grpc::ClientContext> context_;
  grpc::CompletionQueue events_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  bool started_ = false;
  bool finished_ = false;
  bool timed_out_ = false;
};

}  // namespace glm_offload
