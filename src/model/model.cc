#include "model/model.h"

#include <algorithm>

#include "base/status_macros.h"
#include "base/thread_pool.h"

namespace glm_offload {

absl::Status ForEachRowBlock(const WeightMatrix& matrix, ThreadPool& pool,
                             absl::FunctionRef<void(int64_t, absl::Span<const Bf16>)> visit) {
  std::vector<std::vector<Bf16>> buffers(pool.size());
  return pool.TryForEach(CeilDiv(matrix.rows(), kRowsPerBlock), [&](int64_t block, int thread) {
    const int64_t first_row = block * kRowsPerBlock;
    std::vector<Bf16>& rows = buffers[thread];
    rows.resize(std::min(kRowsPerBlock, matrix.rows() - first_row) * matrix.cols());
    RETURN_IF_ERROR(matrix.ReadRows(first_row, absl::MakeSpan(rows)));
    visit(first_row, rows);
    return absl::OkStatus();
  });
}

bool CanStayFp8(const Model& model) {
  for (const LayerWeights& layer : model.layers) {
    for (const WeightMatrix* matrix : {layer.gate.get(), layer.up.get(), layer.down.get()}) {
      if (matrix->fp8() == nullptr) return false;
      const int64_t width = matrix->fp8()->cols_per_scale();
      if (width < matrix->cols() && width % kFp8ScaleCols != 0) return false;
    }
  }
  return true;
}

}  // namespace glm_offload
