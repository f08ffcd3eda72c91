#include "model/model.h"

namespace glm_offload {

const char* NameOf(WeightFormat format) {
  switch (format) {
    case WeightFormat::kBf16:
      return "bf16";
    case WeightFormat::kFp8:
      return "fp8";
    case WeightFormat::kInt8:
      return "int8";
    case WeightFormat::kInt4:
      return "int4";
    case WeightFormat::kNvfp4:
      return "nvfp4";
  }
  return "";
}

WeightFormat CompactFormatOf(const WeightMatrix& matrix) {
  const auto scales_fit = [&](int64_t cols_per_scale, int64_t multiple) {
    return cols_per_scale >= matrix.cols() || cols_per_scale % multiple == 0;
  };
  if (const Fp8Matrix* fp8 = matrix.fp8()) {
    if (scales_fit(fp8->cols_per_scale(), kFp8ScaleCols)) return WeightFormat::kFp8;
  } else if (const GroupedMatrix* grouped = matrix.grouped()) {
    const GroupedLayout& layout = grouped->layout();
    if (layout.code_type == CodeType::kNvfp4) return WeightFormat::kNvfp4;
    if (scales_fit(layout.group_cols, kMinGroupCols)) {
      return layout.code_type == CodeType::kInt4 ? WeightFormat::kInt4 : WeightFormat::kInt8;
    }
  }
  return WeightFormat::kBf16;
}

}  // namespace glm_offload
