#include "backend/cuda/device_weights.h"

#include <algorithm>
#include <utility>

#include "base/thread_pool.h"

namespace glm_offload::cuda {
namespace {

static_assert(kColumnBlock == kFp8ScaleCols);

// Writes `count` rows of `source` to `out` as they lie on the device.
absl::Status StageBf16Rows(const WeightMatrix& source, int64_t first, int64_t count,
                           const MatrixView& view, std::byte* out) {
  std::vector<Bf16> rows(count * source.cols());
  RETURN_IF_ERROR(source.ReadRows(first, absl::MakeSpan(rows)));
  for (int64_t row = 0; row < count; ++row) {
    std::copy_n(&rows[row * source.cols()], source.cols(),
                reinterpret_cast<Bf16*>(out) + row * view.cols);
  }
  return absl::OkStatus();
}

absl::Status StageFp8Rows(const WeightMatrix& source, int64_t first, int64_t count,
                          const MatrixView& view, std::byte* out, float* scales) {
  std::vector<uint8_t> codes(view.cols);
  for (int64_t row = 0; row < count; ++row, out += view.cols) {
    RETURN_IF_ERROR(source.fp8()->ReadCodes(first + row, {codes.data(), size_t(source.cols())}));
    for (int col = 0; col < view.cols; col += 16) {
      GLM_UNROLL
      for (int i = 0; i < 16; ++i) out[col + i] = std::byte{codes[col + Fp8ColumnAt(i)]};
    }
    for (int col = 0; col < view.cols; col += kColumnBlock) {
      scales[col / kColumnBlock * view.rows + row] = source.fp8()->Scale(first + row, col);
    }
  }
  return absl::OkStatus();
}

// Keeps as few of the scales [column block][row] as say the same. Reading all of them would add 3%
// to the time of a small batch.
absl::Status UploadScales(const std::vector<float>& scales, DeviceMatrix& matrix) {
  MatrixView& view = matrix.view;
  bool same_along_rows = true;
  bool same_within_groups = true;
  for (size_t at = 0; at < scales.size(); ++at) {
    same_along_rows &= scales[at] == scales[at % view.rows];
    same_within_groups &= scales[at] == scales[at / kInterleave * kInterleave];
  }
  view.rows_per_scale = same_within_groups ? kInterleave : 1;
  view.scales_per_row = same_along_rows ? 1 : view.cols / kColumnBlock;
  std::vector<float> kept;
  for (int row = 0; row < view.rows; row += view.rows_per_scale) {
    for (int block = 0; block < view.scales_per_row; ++block)
      kept.push_back(scales[block * view.rows + row]);
  }
  ASSIGN_OR_RETURN(matrix.scales, UploadArray(kept));
  view.scales = matrix.scales.get();
  return absl::OkStatus();
}

// Puts the values at `place`, or if that is null in an allocation of their own.
absl::StatusOr<DeviceMatrix> Upload(const MatrixParts& source, std::byte* place,
                                    bool library_scales, int ordinal, ThreadPool& pool) {
  const bool fp8 = source.format == WeightFormat::kFp8;
  const int64_t row_bytes = RowBytesOf(source);
  DeviceMatrix matrix{.view = PaddedShapeOf(source)};
  MatrixView& view = matrix.view;
  if (place == nullptr) {
    ASSIGN_OR_RETURN(matrix.values, AllocateOnDevice<std::byte>(BytesOf(source)));
    place = matrix.values.get();
  }
  view.values = place;
  std::vector<float> scales(fp8 ? view.cols / kColumnBlock * view.rows : 0);

  constexpr int64_t kRowsPerCopy = 64;
  RETURN_IF_ERROR(pool.TryForEach(view.rows / kRowsPerCopy, [&](int64_t copy, int) {
    std::vector<std::byte> staged(kRowsPerCopy * row_bytes);
    for (int64_t offset = 0; offset < kRowsPerCopy; offset += kInterleave) {
      const int64_t row = copy * kRowsPerCopy + offset;
      const WeightMatrix& part = *source.parts[row / kInterleave % source.parts.size()];
      const int64_t first = row / kInterleave / std::ssize(source.parts) * kInterleave;
      const int64_t count = std::min<int64_t>(kInterleave, part.rows() - first);
      if (count <= 0) continue;
      std::byte* out = &staged[offset * row_bytes];
      RETURN_IF_ERROR(fp8 ? StageFp8Rows(part, first, count, view, out, &scales[row])
                          : StageBf16Rows(part, first, count, view, out));
    }
    RETURN_IF_CUDA_ERROR(cudaSetDevice(ordinal));
    return CopyToDevice(place + copy * staged.size(), staged.data(), staged.size());
  }));

  if (fp8) RETURN_IF_ERROR(UploadScales(scales, matrix));
  if (fp8 && library_scales) {
    ASSIGN_OR_RETURN(matrix.library_scales, UploadArray(scales));
    view.library_scales = matrix.library_scales.get();
  }
  return matrix;
}

}  // namespace

absl::StatusOr<DeviceSwiGlu> UploadSwiGlu(const FusedSwiGlu<MatrixParts>& source,
                                          bool library_scales, int ordinal, ThreadPool& pool) {
  DeviceSwiGlu unit;
  ASSIGN_OR_RETURN(unit.gate_up,
                   Upload(source.gate_up, /*place=*/nullptr, library_scales, ordinal, pool));
  ASSIGN_OR_RETURN(unit.down,
                   Upload(source.down, /*place=*/nullptr, library_scales, ordinal, pool));
  return unit;
}

absl::StatusOr<DeviceExperts> UploadExperts(absl::Span<const FusedSwiGlu<MatrixParts>> sources,
                                            bool library_scales, int ordinal, ThreadPool& pool) {
  DeviceExperts experts;
  if (sources.empty()) return experts;
  ASSIGN_OR_RETURN(experts.block, AllocateOnDevice<std::byte>(DeviceBytes(sources)));
  std::byte* next = experts.block.get();
  const auto upload = [&](const MatrixParts& source) {
    return Upload(source, std::exchange(next, next + BytesOf(source)), library_scales, ordinal,
                  pool);
  };
  for (const auto& [gate_up, down] : sources) {
    DeviceSwiGlu& unit = experts.units.emplace_back();
    ASSIGN_OR_RETURN(unit.gate_up, upload(gate_up));
    ASSIGN_OR_RETURN(unit.down, upload(down));
  }
  return experts;
}

}  // namespace glm_offload::cuda
