#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "client/cpp/grpc_call.h"
#include "client/cpp/lane.h"
#include "wire/grpc_transport.h"
#include "wire/methods.h"

namespace glm_offload {
namespace {

absl::StatusOr<v1::ForwardDenseResponse> CarryOn(GrpcCall& call, decltype(&GrpcCall::Exchange) send,
                                                 const Chunk& chunk) {
  const grpc::ByteBuffer request =
      wire::Assemble(wire::EncodePrefix(chunk.request, chunk.input.size()), chunk.input);
  ASSIGN_OR_RETURN(grpc::ByteBuffer reply, (call.*send)(request, chunk.patience, chunk.spin));
  const wire::Received received(reply);
  v1::ForwardDenseResponse response;
  ASSIGN_OR_RETURN(const wire::Pieces data, wire::Parse(received.pieces(), response));
  if (data.size() != std::ssize(chunk.output)) {
    return absl::InternalError(absl::StrFormat("expected %d bytes from the server, got %d",
                                               chunk.output.size(), data.size()));
  }
  data.CopyTo(chunk.output.data());
  return response;
}

class StreamLane final : public Lane {
 public:
  StreamLane(const Channels::Channel& channel, const std::string& token)
      : call_(channel, wire::kForwardDenseStream, token) {}

  absl::StatusOr<v1::ForwardDenseResponse> Carry(const Chunk& chunk) override {
    return CarryOn(call_, &GrpcCall::Exchange, chunk);
  }
  bool usable() const override { return !call_.ended(); }

 private:
  GrpcCall call_;
};

}  // namespace

absl::StatusOr<v1::ForwardDenseResponse> CarryAlone(const Channels::Channel& channel,
                                                    const std::string& token, const Chunk& chunk) {
  GrpcCall call(channel, wire::kForwardDense, token);
  return CarryOn(call, &GrpcCall::CallOnce, chunk);
}

std::unique_ptr<Lane> NewStreamLane(const Channels::Channel& channel, const std::string& token) {
  return std::make_unique<StreamLane>(channel, token);
}

}  // namespace glm_offload
