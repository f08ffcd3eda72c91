// Calls of raw bytes, driven by whichever thread is calling.
//
// That thread polls the connection itself, so a call costs no hand-over between threads.
#pragma once

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "client/cpp/patience.h"

namespace glm_offload {

// Use it for one CallOnce or for any number of Exchanges. When they return, gRPC no longer reads
// the request's memory.
class GrpcCall {
 public:
  GrpcCall(std::shared_ptr<grpc::Channel> channel, const char* method, const std::string& token);
  ~GrpcCall();

  absl::StatusOr<grpc::ByteBuffer> CallOnce(const grpc::ByteBuffer& request, Patience& patience,
                                            absl::Duration spin = {});

  // Sends a request on the stream and reads one reply. An error ends the stream.
  absl::StatusOr<grpc::ByteBuffer> Exchange(const grpc::ByteBuffer& request, Patience& patience,
                                            absl::Duration spin = {});
  bool ended() const { return ended_; }

 private:
  // Waits for `operations`, and cancels the call if patience runs out. True if all succeeded.
  bool Await(int operations, Patience& patience, absl::Duration spin = {});
  absl::Status EndStream(Patience& patience);

  const std::shared_ptr<grpc::Channel> channel_;
  const char* const method_;
  grpc::CompletionQueue events_;
  std::optional<grpc::ClientContext> context_{std::in_place};
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  bool ended_ = false;
  absl::Status gave_up_;
};

}  // namespace glm_offload
