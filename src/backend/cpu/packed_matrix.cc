#include "backend/cpu/packed_matrix.h"

#include <algorithm>

#include "base/host_memory.h"
#include "base/status_macros.h"
#include "base/thread_pool.h"

namespace glm_offload::cpu {

absl::StatusOr<PackedMatrix> PackedMatrix::Create(const std::vector<const WeightMatrix*>& sources,
                                                  int64_t group_rows, ThreadPool& pool) {
  const int64_t rows = sources[0]->rows();
  const int64_t cols = sources[0]->cols();
  const int64_t share = group_rows / std::ssize(sources);
  PackedMatrix matrix;
  matrix.groups_ = CeilDiv(rows, share);
  matrix.cols_ = RoundUp(cols, 2);
  matrix.group_size_ = group_rows * matrix.cols_;
  ASSIGN_OR_RETURN(matrix.memory_, MapHostMemory(matrix.bytes()));

  std::vector<std::vector<Bf16>> buffers(pool.size(), std::vector<Bf16>(share * cols));
  RETURN_IF_ERROR(pool.TryForEach(matrix.groups_, [&](int64_t index, int thread) {
    const int64_t count = std::min(share, rows - index * share);
    const absl::Span<Bf16> plain(buffers[thread].data(), count * cols);
    Bf16* out = matrix.group(index);
    for (const WeightMatrix* source : sources) {
      RETURN_IF_ERROR(source->ReadRows(index * share, plain));
      // A cache line of each row at a time: rows a power of two apart would evict each other.
      constexpr int64_t kLineCols = 32;
      for (int64_t start = 0; start < cols; start += kLineCols) {
        const int64_t end = std::min(cols, start + kLineCols);
        for (int64_t row = 0; row < count; ++row) {
          int64_t col = start;
          for (; col + 1 < end; col += 2) {
            std::memcpy(out + col * group_rows + 2 * row, &plain[row * cols + col],
                        2 * sizeof(Bf16));
          }
          if (col < end) out[col * group_rows + 2 * row] = plain[row * cols + col];
        }
      }
      out += 2 * share;
    }
    return absl::OkStatus();
  }));
  return matrix;
}

}  // namespace glm_offload::cpu
