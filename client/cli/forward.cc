#include <deque>

#include "base/status_macros.h"
#include "checkpoint/format/safetensors.h"
#include "client/cli/commands.h"

namespace glm_offload::cli {
namespace {

absl::Status ForwardInPlace(Client& client, const DenseCall& call, bool device_region,
                            absl::Span<std::byte> values) {
  if (!device_region || values.empty()) return client.ForwardDense(call, values, values).status();
  ASSIGN_OR_RETURN(const auto region, client.OpenDeviceRegion(values.size(), call.layer));
  RETURN_IF_ERROR(region->Write(0, values));
  RETURN_IF_ERROR(client.ForwardDense(call, *region, 0, 0).status());
  return region->Read(0, values);
}

}  // namespace

absl::Status Forward(Client& client, const CallOptions& options, const std::string& input_path,
                     const std::string& output_path) {
  if (!options.layer) return absl::InvalidArgumentError("forward needs --layer");
  ASSIGN_OR_RETURN(const std::vector<StoredTensor> inputs, ListTensors(input_path));
  if (inputs.empty()) return absl::InvalidArgumentError(input_path + " holds no tensors");
  std::deque<std::string> results;
  std::vector<TensorToWrite> outputs;
  for (const StoredTensor& tensor : inputs) {
    const std::optional<DType> dtype = ParseDType(tensor.dtype);
    if (!dtype) return absl::InvalidArgumentError(tensor.Describe("expected BF16, F16 or F32"));
    ASSIGN_OR_RETURN(results.emplace_back(), tensor.ReadAll());
    std::string& bytes = results.back();
    const absl::Status status = ForwardInPlace(
        client, {*options.layer, tensor.shape, *dtype, options.scope}, options.device_region,
        {reinterpret_cast<std::byte*>(bytes.data()), bytes.size()});
    if (!status.ok()) return {status.code(), tensor.Describe(status.message())};
    outputs.push_back({tensor.name, tensor.dtype, tensor.shape, bytes});
  }
  return WriteSafetensors(output_path, outputs);
}

}  // namespace glm_offload::cli
