#include "tensor/convert.h"

#include <cstddef>

namespace glm_offload {
namespace {

template <typename From, typename Convert>
void Map(const void* in, size_t count, void* out, Convert convert) {
  for (size_t i = 0; i < count; ++i) {
    From from;
    std::memcpy(&from, static_cast<const std::byte*>(in) + i * sizeof(from), sizeof(from));
    const auto to = convert(ToFloat(from));
    std::memcpy(static_cast<std::byte*>(out) + i * sizeof(to), &to, sizeof(to));
  }
}

template <typename Convert>
void MapFrom(DType dtype, const void* in, size_t count, void* out, Convert convert) {
  switch (dtype) {
    case DType::kBf16:
      return Map<Bf16>(in, count, out, convert);
    case DType::kF16:
      return Map<F16>(in, count, out, convert);
    case DType::kF32:
      return Map<float>(in, count, out, convert);
  }
}

}  // namespace

void ConvertToFloat(DType dtype, const void* in, absl::Span<float> out) {
  MapFrom(dtype, in, out.size(), out.data(), [](float value) { return value; });
}

void ConvertToBf16(DType dtype, const void* in, absl::Span<Bf16> out) {
  MapFrom(dtype, in, out.size(), out.data(), [](float value) { return ToBf16(value); });
}

void ConvertFromFloat(absl::Span<const float> in, DType dtype, void* out) {
  switch (dtype) {
    case DType::kBf16:
      return Map<float>(in.data(), in.size(), out, [](float value) { return ToBf16(value); });
    case DType::kF16:
      return Map<float>(in.data(), in.size(), out, [](float value) { return ToF16(value); });
    case DType::kF32:
      return Map<float>(in.data(), in.size(), out, [](float value) { return value; });
  }
}

}  // namespace glm_offload
