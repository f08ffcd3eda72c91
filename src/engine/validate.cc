#include "engine/validate.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"

namespace glm_offload {
namespace {

// More than any framework allows, and few enough to quote in a status, which travels in a header.
constexpr int kMaxDimensions = 64;

template <typename... Args>
absl::Status Invalid(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

template <typename List>
bool Contains(const List& list, int value) {
  return std::find(list.begin(), list.end(), value) != list.end();
}

absl::StatusOr<Scope> ValidateScope(v1::Scope scope, const v1::ModelInfo& info) {
  if (scope == v1::SCOPE_UNSPECIFIED) return Scope::kMlp;
  if (!v1::Scope_IsValid(scope)) {
    return Invalid("expected scope to be SCOPE_MLP (1) or SCOPE_BLOCK (2), got %d", int{scope});
  }
  if (!Contains(info.scopes(), scope)) {
    return Invalid("expected SCOPE_MLP, got %s, which is not a step of a %s model",
                   v1::Scope_Name(scope), info.model_type());
  }
  return static_cast<Scope>(scope);
}

absl::StatusOr<int64_t> CountRows(const v1::Tensor& tensor, int64_t hidden) {
  const auto& shape = tensor.shape();
  if (shape.size() > kMaxDimensions) {
    return Invalid("expected at most %d dimensions, got %d", kMaxDimensions, shape.size());
  }
  const auto text = [&] { return absl::StrJoin(shape, ", "); };
  if (shape.empty() || *shape.rbegin() != hidden) {
    return Invalid("expected a shape that ends in the hidden size %d, got [%s]", hidden, text());
  }
  const int64_t smallest = *std::min_element(shape.begin(), shape.end());
  if (smallest < 0) return Invalid("expected no negative dimension, got [%s]", text());
  if (smallest == 0) return 0;
  int64_t bytes = sizeof(float);
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) {
      return Invalid("expected a shape whose size fits in 63 bits, got [%s]", text());
    }
  }
  return bytes / sizeof(float) / hidden;
}

}  // namespace

std::string Quote(absl::string_view text) {
  return absl::StrFormat("\"%s\"", absl::CHexEscape(text.substr(0, 64)));
}

absl::Status CheckFingerprint(const std::string& expected, const v1::ModelInfo& info) {
  if (expected.empty() || expected == info.weights_fingerprint()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrFormat("the caller expects the weights %s, and this server has \"%s\"",
                      Quote(expected), info.weights_fingerprint()));
}

absl::StatusOr<int> FindLayer(std::optional<int> number, const v1::ModelInfo& info) {
  const auto& served = info.served_layers();
  const auto names = [](const auto& layers) { return absl::StrJoin(layers, ", "); };
  if (!number) {
    return Invalid("expected layer_idx to be one of %s, got none", names(served));
  }
  const int layer = *number;
  if (const auto found = std::find(served.begin(), served.end(), layer); found != served.end()) {
    return found - served.begin();
  }
  if (layer >= 0 && layer < info.num_layers()) {
    return absl::NotFoundError(
        absl::StrFormat("this server loaded layers %s, and not the %s layer %d", names(served),
                        Contains(info.dense_layers(), layer) ? "dense" : "expert", layer));
  }
  return Invalid(
      "expected layer_idx to be one of %s, got %d, which is outside the model's %d layers",
      names(served), layer, info.num_layers());
}

absl::Status CheckOffsets(int64_t input, int64_t output, int64_t bytes, int64_t region_bytes) {
  for (const int64_t offset : {input, output}) {
    if (offset < 0 || offset > region_bytes - bytes || offset % wire::kOffsetAlignment != 0) {
      return Invalid(
          "expected an offset that is a multiple of %d and leaves %d bytes in a region of %d, got "
          "%d",
          wire::kOffsetAlignment, bytes, region_bytes, offset);
    }
  }
  const int64_t distance = std::abs(input - output);
  if (distance == 0 || distance >= bytes) return absl::OkStatus();
  return Invalid("expected the offsets to be equal or at least %d bytes apart, got %d", bytes,
                 distance);
}

absl::StatusOr<RowSpan> ValidateRows(const TensorRequest& whole, const v1::ModelInfo& info) {
  const v1::ForwardDenseRequest& request = whole.message;
  RETURN_IF_ERROR(CheckFingerprint(request.weights_fingerprint(), info));
  if (!request.has_tensor()) return Invalid("expected a tensor, got none");
  const v1::Tensor& tensor = request.tensor();
  if (tensor.dtype() == v1::DTYPE_UNSPECIFIED || !v1::DType_IsValid(tensor.dtype())) {
    return Invalid("expected dtype to be DTYPE_BF16 (1), DTYPE_F16 (2) or DTYPE_F32 (3), got %d",
                   int{tensor.dtype()});
  }
  RowSpan rows{.dtype = static_cast<DType>(tensor.dtype()),
               .on_device = request.has_device_location()};
  ASSIGN_OR_RETURN(rows.scope, ValidateScope(request.scope(), info));
  ASSIGN_OR_RETURN(rows.rows, CountRows(tensor, info.hidden_size()));

  const int64_t expected = rows.on_device ? 0 : rows.rows * info.hidden_size() * SizeOf(rows.dtype);
  int64_t sent = expected;
  if (const auto* data = std::get_if<InlinePayload>(&whole.payload)) sent = data->size();
  if (const auto* data = std::get_if<UnreadPayload>(&whole.payload)) sent = data->bytes;
  if (sent != expected) {
    return Invalid("expected %d bytes of data for %s [%s]%s, got %d", expected, NameOf(rows.dtype),
                   absl::StrJoin(tensor.shape(), ", "), rows.on_device ? " in a device region" : "",
                   sent);
  }
  if (expected > info.max_request_bytes()) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("expected at most %d bytes of data, got %d; split the tensor by rows",
                        info.max_request_bytes(), expected));
  }
  const auto* shared = std::get_if<SharedMemoryPayload>(&whole.payload);
  if (shared != nullptr && expected > shared->bytes) {
    return Invalid("expected a tensor that fits in the %d bytes of shared memory, got %d",
                   shared->bytes, expected);
  }
  if (shared != nullptr) {
    RETURN_IF_ERROR(CheckOffsets(request.shared_input_offset(), request.shared_output_offset(),
                                 expected, shared->bytes));
  }
  return rows;
}

}  // namespace glm_offload
