#include "backend/cpu/swiglu_runner.h"

#include <algorithm>

#include "base/host_memory.h"
#include "base/status_macros.h"

namespace glm_offload::cpu {
namespace {

// The position of the last element whose `start` is at most `value`.
template <typename Element>
int64_t FindOwner(const std::vector<Element>& elements, int64_t Element::*start, int64_t value) {
  return std::partition_point(elements.begin(), elements.end(),
                              [&](const Element& element) { return element.*start <= value; }) -
         elements.begin() - 1;
}

int64_t PackedRowBytes(int64_t cols) { return CeilDiv(cols, kChunkCols) * kInputChunkBytes; }

// With a cache line to spare, since rows a power of two apart would evict each other.
int64_t ResultStride(int64_t cols) { return RoundUp(cols, kPanelRows) + 16; }

}  // namespace

void SwiGluRunner::Capacity::Allow(int64_t total_rows, int64_t rows_of_a_job, int64_t cols) {
  job_rows = std::max(job_rows, rows_of_a_job);
  input_bytes = std::max(input_bytes, total_rows * PackedRowBytes(cols));
  results = std::max(results, total_rows * ResultStride(cols));
}

SwiGluRunner::SwiGluRunner(const Options& options, Kernel kernel, ThreadPool& pool)
    : options_(options),
      kernel_(std::move(kernel)),
      pool_(pool),
      loop_(pool),
      output_stride_(ResultStride(options.hidden)),
      input_rows_(pool.size(), std::vector<float>(options.hidden)) {}

int64_t SwiGluRunner::ScratchBytes(const Capacity& capacity, int threads) {
  return capacity.input_bytes +
         (capacity.results + threads * capacity.job_rows * kPanelRows) * int64_t{sizeof(float)};
}

// One mapping, which keeps vectors within cache lines and large batches within a few pages.
absl::Status SwiGluRunner::AllocateScratch() {
  ASSIGN_OR_RETURN(scratch_, MapHostMemory(ScratchBytes(options_.capacity, pool_.size())));
  results_ = reinterpret_cast<float*>(scratch_.get() + options_.capacity.input_bytes);
  sums_ = results_ + options_.capacity.results;
  return absl::OkStatus();
}

void SwiGluRunner::Run(absl::Span<const Job> jobs,
                       absl::FunctionRef<void(int64_t, float*)> write_input) {
  Plan(jobs, &PackedSwiGlu::gate_up, gate_ups_);
  Plan(jobs, &PackedSwiGlu::down, downs_);
  const auto width_stride = [&](int64_t job) { return ResultStride(downs_[job].matrix->inputs); };
  activations_.assign(1, results_);
  for (int64_t job = 0; job + 1 < std::ssize(jobs); ++job) {
    activations_.push_back(activations_.back() + jobs[job].rows * width_stride(job));
  }

  Pack(gate_ups_, [&](int64_t job, int64_t token, int thread) {
    write_input(gate_ups_[job].first_row + token, input_rows_[thread].data());
    return input_rows_[thread].data();
  });
  Multiply(gate_ups_, [&](int64_t job, int64_t panel, const float* sums) {
    kernel_.activate(sums, jobs[job].rows, options_.swiglu_limit,
                     activations_[job] + panel * kPanelRows / 2, width_stride(job));
  });
  Pack(downs_, [&](int64_t job, int64_t token, int) {
    return activations_[job] + token * width_stride(job);
  });
  Multiply(downs_, [&](int64_t job, int64_t panel, const float* sums) {
    float* output = results_ + downs_[job].first_row * output_stride_ + panel * kPanelRows;
    for (int64_t row = 0; row < jobs[job].rows; ++row) {
      std::copy_n(sums + row * kPanelRows, kPanelRows, output + row * output_stride_);
    }
  });
}

void SwiGluRunner::Plan(absl::Span<const Job> jobs, PackedMatrix PackedSwiGlu::*which,
                        std::vector<Product>& products) const {
  products.clear();
  std::byte* input = scratch_.get();
  int64_t row = 0;
  int64_t task = 0;
  for (const Job& job : jobs) {
    const PackedMatrix& matrix = job.unit->*which;
    products.push_back({&matrix, {input, job.rows}, row, task});
    input += job.rows * PackedRowBytes(matrix.inputs);
    row += job.rows;
    task += matrix.panels;
  }
}

void SwiGluRunner::Pack(const std::vector<Product>& products,
                        absl::FunctionRef<const float*(int64_t, int64_t, int)> values) {
  const int64_t rows = products.back().first_row + products.back().input.tokens;
  loop_.ForEach(rows, [&](int64_t row, int thread) {
    const int64_t job = FindOwner(products, &Product::first_row, row);
    const auto& [matrix, input, first_row, first_task] = products[job];
    const int64_t token = row - first_row;
    matrix->multiplier.pack(absl::MakeConstSpan(values(job, token, thread), matrix->inputs),
                            matrix->layout, input, token);
  });
}

void SwiGluRunner::Multiply(const std::vector<Product>& products,
                            absl::FunctionRef<void(int64_t, int64_t, const float*)> use) {
  // A thread's next panel is the one that it has begun to prefetch, and has the same input.
  const int64_t tasks = products.back().first_task + products.back().matrix->panels;
  loop_.ForEach(tasks, [&](int64_t task, int thread) {
    const int64_t job = FindOwner(products, &Product::first_task, task);
    const auto& [matrix, input, first_row, first_task] = products[job];
    const int64_t panel = task - first_task;
    float* sums = sums_ + thread * sums_stride();
    matrix->multiplier.multiply(matrix->panel(panel), matrix->layout, input, sums);
    use(job, panel, sums);
  });
}

}  // namespace glm_offload::cpu
