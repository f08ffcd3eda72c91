// Runs any of a model's SwiGLUs on rows, several at once, with all threads of a pool.
#pragma once

#include <memory>

#include "backend/cpu/packed_matrix.h"
#include "backend/cpu/work_stealing.h"

namespace glm_offload::cpu {

// It owns the scratch memory that all units share, so it takes one call at a time.
class SwiGluRunner {
 public:
  struct Job {
    const PackedSwiGlu* unit = nullptr;
    int64_t rows = 0;
  };

  // The most that one call to Run needs.
  struct Capacity {
    // Makes room for `total_rows` in jobs of up to `rows_of_a_job`, on units whose matrices have up
    // to `cols` columns.
    void Allow(int64_t total_rows, int64_t rows_of_a_job, int64_t cols);

    int64_t job_rows = 0;
    int64_t input_bytes = 0;
    int64_t results = 0;
  };

  struct Options {
    int64_t hidden = 0;
    float swiglu_limit = 0;
    Capacity capacity;
  };
  // `pool` must outlive the runner.
  SwiGluRunner(const Options& options, Kernel kernel, ThreadPool& pool);

  // What AllocateScratch takes.
  static int64_t ScratchBytes(const Capacity& capacity, int threads);
  // Must precede Run.
  absl::Status AllocateScratch();

  // Rows are numbered through all the jobs. Calls write_input(row, values) for each, from several
  // threads at once, to get its `hidden` inputs. It takes four barriers for any number of jobs.
  void Run(absl::Span<const Job> jobs, absl::FunctionRef<void(int64_t, float*)> write_input);

  // A row's results from the last Run.
  const float* output(int64_t row) const { return results_ + row * output_stride_; }

 private:
  // One of a job's two products.
  struct Product {
    const PackedMatrix* matrix;
    PackedInput input;
    int64_t first_row;
    int64_t first_task;  // Among the panels of all the jobs' matrices.
  };

  void Plan(absl::Span<const Job> jobs, PackedMatrix PackedSwiGlu::*which,
            std::vector<Product>& products) const;
  // Fills the products' inputs from values(job, token, thread).
  void Pack(const std::vector<Product>& products,
            absl::FunctionRef<const float*(int64_t, int64_t, int)> values);
  // Calls use(job, panel, sums) with the product of each panel of each matrix and its input.
  void Multiply(const std::vector<Product>& products,
                absl::FunctionRef<void(int64_t, int64_t, const float*)> use);
  int64_t sums_stride() const { return options_.capacity.job_rows * kPanelRows; }

  const Options options_;
  const Kernel kernel_;
  ThreadPool& pool_;
  WorkStealingLoop loop_;
  const int64_t output_stride_;
  std::vector<Product> gate_ups_;  // By job, as are the next two.
  std::vector<Product> downs_;
  std::vector<float*> activations_;
  std::vector<std::vector<float>> input_rows_;  // One a thread.
  // The two products use the same memory for their inputs, and for their results.
  std::shared_ptr<std::byte> scratch_;
  float* results_ = nullptr;
  float* sums_ = nullptr;
};

}  // namespace glm_offload::cpu
