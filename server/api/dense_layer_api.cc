#include "server/api/dense_layer_api.h"

#include "engine/access.h"
#include "engine/validate.h"
#include "wire/methods.h"

namespace glm_offload {
namespace {

class DenseLayerProtocol final : public TensorProtocol {
 public:
  absl::StatusOr<TensorRequest> Decode(const wire::Pieces& bytes) override {
    TensorRequest request;
    request_id_.clear();
    ASSIGN_OR_RETURN(request.payload, wire::Parse(bytes, request.message));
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

v1::WeightSample ToMessage(const LayerSample& sample) {
  v1::WeightSample message;
  for (const MatrixSample& matrix : sample) {
    v1::MatrixSample& out = *message.add_matrices();
    out.set_name(matrix.name);
    out.add_shape(matrix.rows);
    out.add_shape(matrix.cols);
    out.set_element_type(matrix.format.element_type);
    if (matrix.format.block_rows > 0) {
      out.add_scale_block(matrix.format.block_rows);
      out.add_scale_block(matrix.format.block_cols);
    }
    out.mutable_row_indices()->Add(matrix.row_indices.begin(), matrix.row_indices.end());
    v1::Tensor& rows = *out.mutable_rows();
    rows.set_dtype(static_cast<v1::DType>(matrix.dtype));
    rows.add_shape(std::ssize(matrix.row_indices));
    rows.add_shape(matrix.cols);
    rows.set_data(matrix.data);
  }
  return message;
}

}  // namespace

Api DenseLayerApi(ServerState& state, const v1::SharedMemoryTicket* ticket) {
  const auto new_protocol = [] { return std::make_unique<DenseLayerProtocol>(); };
  const auto get_info = [&state](const v1::GetModelInfoRequest& request,
                                 const Caller&) -> absl::StatusOr<v1::ModelInfo> {
    ASSIGN_OR_RETURN(const ServerState::Pass engine, state.Enter());
    RETURN_IF_ERROR(CheckFingerprint(request.weights_fingerprint(), engine->info()));
    return engine->info();
  };
  const auto get_sample = [&state](const v1::GetWeightSampleRequest& request,
                                   const Caller&) -> absl::StatusOr<v1::WeightSample> {
    ASSIGN_OR_RETURN(const ServerState::Pass engine, state.Enter());
    RETURN_IF_ERROR(CheckFingerprint(request.weights_fingerprint(), engine->info()));
    ASSIGN_OR_RETURN(const int layer, FindRequestedLayer(request, engine->info()));
    return ToMessage(engine->weight_sample(layer));
  };
  const auto open_region = [&state](const v1::OpenDeviceRegionRequest& request,
                                    const Caller& caller) -> absl::StatusOr<SmallReply> {
    ASSIGN_OR_RETURN(const ServerState::Pass engine, state.Enter());
    ASSIGN_OR_RETURN(const v1::DeviceRegion region,
                     engine->OpenRegion(request.size_bytes(), caller));
    const auto close = [id = region.id()](Engine* owner) { owner->CloseRegion(id); };
    return SmallReply{region.SerializeAsString(), {engine.get(), close}};
  };
  const auto get_ticket = [ticket](const v1::GetSharedMemoryTicketRequest&,
                                   const Caller& caller) -> absl::StatusOr<v1::SharedMemoryTicket> {
    RETURN_IF_ERROR(RequireLocal(caller));
    if (ticket == nullptr) {
      return absl::PermissionDeniedError("this server shares no memory; see --max_shared_mib");
    }
    v1::SharedMemoryTicket own = *ticket;
    own.set_caller_secret(caller.credential.ticket_secret);
    return own;
  };
  return {
      {.path = wire::kForwardDense, .new_protocol = new_protocol},
      {.path = wire::kForwardDenseStream, .new_protocol = new_protocol, .many_requests = true},
      SmallMethod<v1::GetModelInfoRequest>(wire::kGetModelInfo, get_info),
      SmallMethod<v1::GetWeightSampleRequest>(wire::kGetWeightSample, get_sample),
      SmallMethod<v1::OpenDeviceRegionRequest>(wire::kOpenDeviceRegion, open_region),
      SmallMethod<v1::GetSharedMemoryTicketRequest>(wire::kGetSharedMemoryTicket, get_ticket),
  };
}

}  // namespace glm_offload
