#include "client/cpp/chunks.h"

#include <algorithm>

#include "base/status_macros.h"
#include "tensor/dtype.h"

namespace glm_offload {
namespace {

// Such a chunk stays in cache between its copies, and one computes while others are on their way.
// It holds at least a row of any model.
constexpr int64_t kChunkBytes = kMiB;

int64_t RowsPerChunk(const Chunk& whole, int64_t row_bytes, const v1::ModelInfo& info) {
  // Each batch of an expert layer reads nearly all its weights, so there a chunk is a whole batch.
  const bool has_experts =
      std::ranges::binary_search(info.expert_layers(), whole.request.layer_idx());
  int64_t wanted = has_experts ? info.max_expert_batch_tokens() * row_bytes : 0;
  if (whole.buffer != nullptr) wanted = whole.input.size();  // There are no copies to overlap.
  const int64_t allowed = std::min(info.max_request_bytes(), info.max_queue_bytes() / 4);
  return std::max(kChunkBytes, std::min(wanted, allowed)) / row_bytes;
}

// A helper that starts after the call has returned finds no chunk, and touches nothing but this.
class Transfer {
 public:
  Transfer(Target& target, const Chunk& whole, const v1::ModelInfo& info)
      : target_(target),
        whole_(whole),
        width_(info.hidden_size()),
        row_bytes_(width_ * SizeOf(static_cast<DType>(whole.request.tensor().dtype()))),
        rows_(whole.input.size() / row_bytes_),
        chunks_(CeilDiv(rows_, RowsPerChunk(whole, row_bytes_, info))) {}

  int64_t chunks() const { return chunks_; }

  void SendRemainingChunks(CallDeadline& deadline) {
    MutexLock lock(mutex_);
    while (next_ < chunks_ && status_.ok()) {
      Chunk chunk = ChunkAt(next_++);
      ++sending_;
      lock.Unlock();
      const absl::StatusOr<CallStats> stats = target_.Send(chunk, deadline);
      lock.Lock();
      if (--sending_ == 0) went_idle_.Signal();
      status_.Update(stats.status());
      if (!stats.ok()) return;
      stats_ = {std::max(stats_.queue_time, stats->queue_time),
                std::max(stats_.compute_time, stats->compute_time),
                std::max(stats_.batch_tokens, stats->batch_tokens),
                stats_.shared_memory || stats->shared_memory, stats_.direct || stats->direct};
    }
  }

  absl::Status status() {
    const MutexLock lock(mutex_);
    return status_;
  }

  absl::StatusOr<CallStats> AwaitHelpers(CallDeadline& deadline) {
    const absl::Status waited = deadline.Wait([&](absl::Time until) {
      const MutexLock lock(mutex_);
      if (sending_ > 0) went_idle_.WaitUntil(mutex_, until);
      return sending_ == 0;
    });
    const MutexLock lock(mutex_);
    if (absl::IsCancelled(waited)) status_.Update(waited);  // They see a timeout themselves.
    while (sending_ > 0) went_idle_.Wait(mutex_);
    RETURN_IF_ERROR(status_);
    return stats_;
  }

 private:
  Chunk ChunkAt(int64_t index) const {
    const int64_t first = rows_ * index / chunks_;
    const int64_t rows = rows_ * (index + 1) / chunks_ - first;
    Chunk chunk{whole_.request, whole_.input.subspan(first * row_bytes_, rows * row_bytes_),
                whole_.output.subspan(first * row_bytes_, rows * row_bytes_), whole_.buffer};
    v1::Tensor& tensor = *chunk.request.mutable_tensor();
    tensor.clear_shape();
    for (const int64_t size : {rows, width_}) tensor.add_shape(size);
    return chunk;
  }

  Target& target_;
  const Chunk& whole_;
  const int64_t width_;
  const int64_t row_bytes_;
  const int64_t rows_;
  const int64_t chunks_;
  Mutex mutex_;
  CondVar went_idle_;
  int64_t next_ ABSL_GUARDED_BY(mutex_) = 0;
  int sending_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  CallStats stats_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<CallStats> SendInChunks(Target& target, Chunk& whole, const v1::ModelInfo& info,
                                       CallDeadline& deadline, int max_at_once,
                                       TaskRunner& runner) {
  if (std::ssize(whole.input) <= kChunkBytes) return target.Send(whole, deadline);
  const auto transfer = std::make_shared<Transfer>(target, whole, info);
  // One call must not fill a small queue by itself.
  const int64_t fitting = info.max_queue_bytes() / 2 / (whole.input.size() / transfer->chunks());
  const int64_t at_once =
      std::min<int64_t>({whole.buffer ? 1 : max_at_once, fitting, transfer->chunks()});
  const auto help = [transfer, expiry = deadline.expiry()] {
    CallDeadline until_failed(expiry, [&] { return !transfer->status().ok(); });
    transfer->SendRemainingChunks(until_failed);
  };
  // Without helpers this thread sends every chunk.
  for (int64_t helper = 1; helper < at_once; ++helper) runner.Add(help).IgnoreError();
  transfer->SendRemainingChunks(deadline);
  return transfer->AwaitHelpers(deadline);
}

}  // namespace glm_offload
