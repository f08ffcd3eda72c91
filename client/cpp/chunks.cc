#include "client/cpp/chunks.h"

#include <algorithm>
#include <condition_variable>

#include "base/status_macros.h"

namespace glm_offload {
namespace {

// A helper that starts after the call has returned finds no chunk, and touches nothing but this.
class Transfer {
 public:
  Transfer(Target& target, const Chunk& whole)
      : target_(target),
        whole_(whole),
        width_(*whole.request.tensor().shape().rbegin()),
        row_bytes_(width_ * SizeOf(static_cast<DType>(whole.request.tensor().dtype()))),
        rows_(whole.input.size() / row_bytes_),
        chunks_(CeilDiv(rows_, std::max<int64_t>(1, kChunkBytes / row_bytes_))) {}

  int64_t chunks() const { return chunks_; }

  void Work(Patience& patience) {
    std::unique_lock lock(mutex_);
    while (next_ < chunks_ && status_.ok()) {
      const int64_t index = next_++;
      ++sending_;
      lock.unlock();
      const absl::StatusOr<CallStats> stats = Send(index, patience);
      lock.lock();
      if (--sending_ == 0) went_idle_.notify_one();
      status_.Update(stats.status());
      if (!stats.ok()) return;
      stats_ = {std::max(stats_.queue_time, stats->queue_time),
                std::max(stats_.compute_time, stats->compute_time),
                std::max(stats_.batch_tokens, stats->batch_tokens),
                stats_.shared_memory || stats->shared_memory};
    }
  }

  bool failed() {
    const std::lock_guard lock(mutex_);
    return !status_.ok();
  }

  absl::StatusOr<CallStats> Finish(Patience& patience) {
    const auto idle = [this] { return sending_ == 0; };
    const absl::Status waited = patience.Await([&](absl::Time until) {
      std::unique_lock lock(mutex_);
      return went_idle_.wait_until(lock, absl::ToChronoTime(until), idle);
    });
    std::unique_lock lock(mutex_);
    status_.Update(waited);
    went_idle_.wait(lock, idle);
    RETURN_IF_ERROR(status_);
    return stats_;
  }

 private:
  absl::StatusOr<CallStats> Send(int64_t index, Patience& patience) const {
    const int64_t first = rows_ * index / chunks_;
    const int64_t rows = rows_ * (index + 1) / chunks_ - first;
    Chunk chunk{whole_.request, whole_.input.subspan(first * row_bytes_, rows * row_bytes_),
                whole_.output.subspan(first * row_bytes_, rows * row_bytes_), patience};
    v1::Tensor& tensor = *chunk.request.mutable_tensor();
    tensor.clear_shape();
    tensor.add_shape(rows);
    tensor.add_shape(width_);
    return target_.Send(std::move(chunk));
  }

  Target& target_;
  const Chunk& whole_;
  const int64_t width_;
  const int64_t row_bytes_;
  const int64_t rows_;
  const int64_t chunks_;
  std::mutex mutex_;  // Guards all below.
  std::condition_variable went_idle_;
  int64_t next_ = 0;
  int sending_ = 0;
  absl::Status status_;
  CallStats stats_;
};

}  // namespace

absl::StatusOr<CallStats> SendInChunks(Target& target, const Chunk& whole, int64_t helpers,
                                       TaskRunner& runner) {
  const auto transfer = std::make_shared<Transfer>(target, whole);
  for (int64_t helper = std::min(helpers, transfer->chunks() - 1); helper > 0; --helper) {
    runner.Add([transfer, deadline = whole.patience.deadline()] {
      Patience patience(deadline, [&] { return transfer->failed(); });
      transfer->Work(patience);
    });
  }
  transfer->Work(whole.patience);
  return transfer->Finish(whole.patience);
}

}  // namespace glm_offload
