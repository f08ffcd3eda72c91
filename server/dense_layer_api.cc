#include "server/dense_layer_api.h"

#include "server/access.h"
#include "server/validate.h"
#include "wire/methods.h"

namespace glm_offload {
namespace {

class DenseLayerProtocol final : public TensorProtocol {
 public:
  absl::StatusOr<Engine::Request> Decode(const wire::Pieces& bytes) override {
    Engine::Request request;
    request_id_.clear();
    ASSIGN_OR_RETURN(request.data, wire::Parse(bytes, request.message));
    request_id_ = request.message.request_id();
    return request;
  }

  absl::string_view request_id() const override { return request_id_; }

  std::string EncodePrefix(v1::ForwardDenseResponse reply, int64_t data_bytes) override {
    return wire::EncodePrefix(std::move(reply), data_bytes);
  }

 private:
  std::string request_id_;
};

}  // namespace

Api DenseLayerApi(ServerState& state, const SharedMemoryServer* shared_memory) {
  const auto new_protocol = [] { return std::make_unique<DenseLayerProtocol>(); };
  const auto get_info = [&state](const v1::GetModelInfoRequest& request,
                                 const Caller&) -> absl::StatusOr<v1::ModelInfo> {
    ASSIGN_OR_RETURN(const ServerState::Pass engine, state.Enter());
    RETURN_IF_ERROR(CheckFingerprint(request.weights_fingerprint(), engine->info()));
    return engine->info();
  };
  const auto open_region = [&state](const v1::OpenDeviceRegionRequest& request,
                                    const Caller& caller) -> absl::StatusOr<SmallReply> {
    ASSIGN_OR_RETURN(const ServerState::Pass engine, state.Enter());
    ASSIGN_OR_RETURN(const v1::DeviceRegion region,
                     engine->OpenRegion(request.size_bytes(), caller));
    const auto close = [id = region.id()](Engine* owner) { owner->CloseRegion(id); };
    return SmallReply{region.SerializeAsString(), {engine.get(), close}};
  };
  const auto get_ticket = [shared_memory](
                              const v1::GetSharedMemoryTicketRequest&,
                              const Caller& caller) -> absl::StatusOr<v1::SharedMemoryTicket> {
    RETURN_IF_ERROR(RequireLocal(caller));
    if (shared_memory == nullptr) {
      return absl::PermissionDeniedError("this server shares no memory; see --max_shared_mib");
    }
    return shared_memory->ticket();
  };
  return {
      {.path = wire::kForwardDense, .new_protocol = new_protocol},
      {.path = wire::kForwardDenseStream, .new_protocol = new_protocol, .many_requests = true},
      SmallMethod<v1::GetModelInfoRequest>(wire::kGetModelInfo, get_info),
      SmallMethod<v1::OpenDeviceRegionRequest>(wire::kOpenDeviceRegion, open_region),
      SmallMethod<v1::GetSharedMemoryTicketRequest>(wire::kGetSharedMemoryTicket, get_ticket),
  };
}

}  // namespace glm_offload
