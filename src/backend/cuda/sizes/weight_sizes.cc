#include "backend/cuda/sizes/weight_sizes.h"

namespace glm_offload::cuda {
namespace {

// As many as UploadScales keeps of the checkpoint's blocks.
int64_t ScaleBytesOf(const MatrixParts& source, bool library_scales) {
  if (source.format != WeightFormat::kFp8) return 0;
  const MatrixView view = PaddedShapeOf(source);
  const int64_t blocks = view.cols / kColumnBlock;
  int64_t rows = view.rows / kInterleave;
  int64_t scales_per_row = 1;
  for (const WeightMatrix* part : source.parts) {
    if (part->stored_format().block_rows % kInterleave != 0) rows = view.rows;
    if (part->fp8()->cols_per_scale() < part->cols()) scales_per_row = blocks;
  }
  return (rows * scales_per_row + (library_scales ? view.rows * blocks : 0)) * sizeof(float);
}

}  // namespace

std::set<WeightFormat> SupportedFormats(bool hopper) {
  if (hopper) return {WeightFormat::kBf16, WeightFormat::kFp8};
  return {WeightFormat::kBf16};
}

MatrixView PaddedShapeOf(const MatrixParts& source) {
  const WeightMatrix& part = *source.parts[0];
  return {.rows = static_cast<int>(RoundUp(part.rows(), kColumnBlock) * std::ssize(source.parts)),
          .cols = static_cast<int>(RoundUp(part.cols(), kColumnBlock))};
}

int64_t RowBytesOf(const MatrixParts& source) {
  return PaddedShapeOf(source).cols * (source.format == WeightFormat::kFp8 ? 1 : sizeof(Bf16));
}

int64_t BytesOf(const MatrixParts& source) {
  return PaddedShapeOf(source).rows * RowBytesOf(source);
}

int64_t DeviceBytes(absl::Span<const FusedSwiGlu<MatrixParts>> sources) {
  return SumOverMatrices(sources, BytesOf);
}

int64_t DeviceScaleBytes(absl::Span<const FusedSwiGlu<MatrixParts>> sources, bool library_scales) {
  return SumOverMatrices(
      sources, [&](const MatrixParts& source) { return ScaleBytesOf(source, library_scales); });
}

}  // namespace glm_offload::cuda
