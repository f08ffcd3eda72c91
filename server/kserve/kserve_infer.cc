#include "server/kserve/kserve_infer.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "engine/validate.h"
#include "kserve/inference.pb.h"

namespace glm_offload::kserve {
namespace {

using inference::ModelInferRequest;
using inference::ModelInferResponse;

constexpr char kModelPrefix[] = "layer-";
constexpr std::pair<absl::string_view, v1::DType> kDatatypes[] = {
    {"BF16", v1::DTYPE_BF16}, {"FP16", v1::DTYPE_F16}, {"FP32", v1::DTYPE_F32}};

// Packed floats are the same bytes as raw ones.
constexpr int kRawPath[] = {ModelInferRequest::kRawInputContentsFieldNumber};
constexpr int kFloatsPath[] = {ModelInferRequest::kInputsFieldNumber,
                               inference::Tensor::kContentsFieldNumber,
                               inference::Tensor::Contents::kFp32ContentsFieldNumber};

absl::Status Unexpected(absl::string_view expected, absl::string_view given) {
  return absl::InvalidArgumentError(absl::StrFormat("expected %s, got %s", expected, given));
}

class InferProtocol final : public TensorProtocol {
 public:
  absl::StatusOr<TensorRequest> Decode(const wire::Pieces& bytes) override {
    ASSIGN_OR_RETURN(wire::SplitData data, wire::Split(bytes, {kRawPath, kFloatsPath}, request_));
    ASSIGN_OR_RETURN(const int layer, LayerOf(request_.model_name(), request_.model_version()));
    if (request_.inputs_size() != 1) {
      return Unexpected("one input", absl::StrCat(request_.inputs_size()));
    }
    const inference::Tensor& input = request_.inputs(0);
    if (input.name() != kInput) return Unexpected("the input hidden_states", Quote(input.name()));
    if (data.fields > 1 || input.contents().fp32_contents_size() > 0) {
      return Unexpected("the values in one raw_input_contents or packed fp32_contents", "more");
    }
    for (const ModelInferRequest::Output& output : request_.outputs()) {
      if (output.name() != kOutput) return Unexpected("the output output", Quote(output.name()));
      for (const char* extension : {"classification", "shared_memory_region"}) {
        if (output.parameters().count(extension) > 0)
          return Unexpected("a plain output", extension);
      }
    }
    const auto* datatype =
        std::find_if(std::begin(kDatatypes), std::end(kDatatypes),
                     [&](const auto& at) { return at.first == input.datatype(); });
    if (datatype == std::end(kDatatypes)) {
      return Unexpected("the datatype BF16, FP16 or FP32", Quote(input.datatype()));
    }
    if (input.has_contents() && data.path == 1 && datatype->second != v1::DTYPE_F32) {
      return Unexpected("FP32 with fp32_contents", input.datatype());
    }
    TensorRequest request{.payload = std::move(data.last)};
    request.message.set_layer_idx(layer);
    request.message.set_request_id(request_.id());
    request.message.mutable_tensor()->set_dtype(datatype->second);
    *request.message.mutable_tensor()->mutable_shape() = input.shape();
    return request;
  }

  absl::string_view request_id() const override { return request_.id(); }

  std::string EncodePrefix(v1::ForwardDenseResponse reply, int64_t data_bytes) override {
    ModelInferResponse response;
    response.set_model_name(request_.model_name());
    response.set_model_version(kVersion);
    response.set_id(request_.id());
    inference::Tensor& output = *response.add_outputs();
    output.set_name(kOutput);
    output.set_datatype(request_.inputs(0).datatype());
    *output.mutable_shape() = reply.tensor().shape();
    std::string prefix = response.SerializeAsString();
    wire::AppendFieldHeader(ModelInferResponse::kRawOutputContentsFieldNumber, data_bytes, prefix);
    return prefix;
  }

 private:
  ModelInferRequest request_;
};

}  // namespace

std::string ModelName(int layer) { return absl::StrCat(kModelPrefix, layer); }

absl::StatusOr<int> LayerOf(const std::string& name, const std::string& version) {
  int layer = 0;
  if (!absl::SimpleAtoi(absl::StripPrefix(name, kModelPrefix), &layer) ||
      name != ModelName(layer)) {
    return absl::NotFoundError(absl::StrCat("expected a model named layer-N, got ", Quote(name)));
  }
  if (!version.empty() && version != kVersion) {
    return absl::NotFoundError("expected version 1, got " + Quote(version));
  }
  return layer;
}

std::unique_ptr<TensorProtocol> NewInferProtocol() { return std::make_unique<InferProtocol>(); }

}  // namespace glm_offload::kserve
