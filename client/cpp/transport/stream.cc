#include "base/status_macros.h"
#include "client/cpp/transport/transport.h"
#include "wire/grpc_call.h"
#include "wire/grpc_transport.h"
#include "wire/methods.h"

namespace glm_offload {
namespace {

class Stream final : public Transport {
 public:
  explicit Stream(Endpoint& server) : call_(server.NewCall(wire::kForwardDenseStream)) {}

  absl::StatusOr<v1::ForwardDenseResponse> Send(const Chunk& chunk,
                                                CallDeadline& deadline) override {
    // gRPC cannot take back a write that a frozen peer holds up, so it gets a copy.
    input_->assign(chunk.input.begin(), chunk.input.end());
    const grpc::ByteBuffer request =
        wire::Assemble(wire::EncodePrefix(chunk.request, input_->size()), *input_, input_);
    ASSIGN_OR_RETURN(grpc::ByteBuffer reply, call_->Exchange(request, deadline));
    const wire::Received received(reply);
    v1::ForwardDenseResponse response;
    ASSIGN_OR_RETURN(const wire::Pieces data, wire::Parse(received.pieces(), response));
    RETURN_IF_ERROR(CheckReplySize(chunk.output.size(), data.size()));
    data.CopyTo(chunk.output.data());
    return response;
  }

  Kind kind() const override { return Kind::kStream; }

 private:
  const std::unique_ptr<wire::GrpcCall> call_;
  const std::shared_ptr<std::vector<std::byte>> input_ = std::make_shared<std::vector<std::byte>>();
};

}  // namespace

std::unique_ptr<Transport> OpenStream(Endpoint& server) { return std::make_unique<Stream>(server); }

}  // namespace glm_offload
