#include "backend/cuda/tuner.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "absl/strings/str_format.h"
#include "tensor/convert.h"

namespace glm_offload::cuda {
namespace {

// The first candidate is the likeliest best, so another must beat it by more than timing noise.
constexpr float kNoiseMargin = 1.01F;
// Rows checked in a batch, spread from its first to its last.
constexpr int kSampledRows = 8;

}  // namespace

absl::StatusOr<Tuner> Tuner::Create(const Product& product, const ExactRows& inputs,
                                    ExactRows expected, cudaStream_t stream) {
  const int64_t cols = product.weights.cols;
  std::vector<Bf16> rows(product.tokens * cols);
  for (int token = 0; token < product.tokens; ++token) {
    const std::vector<double>& input = inputs[token % inputs.size()];
    std::transform(input.begin(), input.end(), &rows[token * cols],
                   [](double value) { return ToBf16(static_cast<float>(value)); });
  }
  RETURN_IF_ERROR(
      CopyToDevice(const_cast<Bf16*>(product.input), rows.data(), rows.size() * sizeof(Bf16)));

  Tuner tuner;
  tuner.expected_ = std::move(expected);
  tuner.stream_ = stream;
  for (Event& lap : tuner.laps_) {
    RETURN_IF_CUDA_ERROR(CreateInto(lap, cudaEventCreateWithFlags, cudaEventDefault));
  }
  return tuner;
}

absl::StatusOr<Gemm> Tuner::Choose(const Product& product, std::vector<Gemm> candidates,
                                   const Rules& rules) {
  const int tokens = product.tokens;
  struct Entry {
    Gemm* gemm;
    bool same_bits;
    float milliseconds;
  };
  std::vector<Entry> entries;
  std::string report;
  for (Gemm& gemm : candidates) {
    ASSIGN_OR_RETURN(const Verdict verdict, Check(gemm, product, rules.error_limit));
    if (verdict == Verdict::kWrong) {
      spdlog::warn("not using {} at {} tokens: it disagrees with the reference", gemm.name, tokens);
      continue;
    }
    ASSIGN_OR_RETURN(const float milliseconds, Milliseconds(gemm, product));
    entries.push_back({&gemm, verdict == Verdict::kSameBits,
                       milliseconds * (entries.empty() ? 1 : kNoiseMargin)});
    absl::StrAppendFormat(&report, "; %s %.1f us%s", gemm.name, milliseconds * 1000,
                          verdict == Verdict::kSameBits ? "" : " (other bits)");
  }
  if (entries.empty()) {
    return absl::InternalError(absl::StrFormat(
        "none of %d ways to multiply %d tokens by a %d x %d matrix agrees with the fp64 reference",
        candidates.size(), tokens, product.weights.rows, product.weights.cols));
  }
  const auto rank = [&](const Entry& entry) {
    return std::pair(rules.prefer_same_bits && !entry.same_bits, entry.milliseconds);
  };
  const Entry& best =
      *std::min_element(entries.begin(), entries.end(),
                        [&](const Entry& a, const Entry& b) { return rank(a) < rank(b); });
  spdlog::debug("{} x {} at {} tokens: chose {}{}", product.weights.rows, product.weights.cols,
                tokens, best.gemm->name, report);
  batch_invariant_ &= best.same_bits;
  return std::move(*best.gemm);
}

absl::StatusOr<Tuner::Verdict> Tuner::Check(const Gemm& gemm, const Product& product,
                                            double error_limit) {
  const DType dtype = product.epilogue == Epilogue::kF32 ? DType::kF32 : DType::kBf16;
  const int width = OutputWidth(product.epilogue, product.weights.rows);
  const int64_t row_bytes = width * SizeOf(dtype);
  // NaN first, so that a candidate cannot pass on its predecessor's result.
  RETURN_IF_CUDA_ERROR(
      cudaMemsetAsync(product.output, 0xff, gemm.parts * product.tokens * row_bytes, stream_));
  RETURN_IF_ERROR(gemm.run(product, stream_));
  RETURN_IF_CUDA_ERROR(cudaStreamSynchronize(stream_));

  std::vector<std::vector<float>> result = first_result_;
  result.resize(expected_.size());
  Verdict verdict = Verdict::kSameBits;
  std::vector<std::byte> bytes(row_bytes);
  std::vector<float> part_of_row(width);
  for (int sample = 0; sample < kSampledRows; ++sample) {
    const int token = sample * (product.tokens - 1) / (kSampledRows - 1);
    std::vector<float> row(width);
    for (int part = 0; part < gemm.parts; ++part) {
      const std::byte* source =
          static_cast<std::byte*>(product.output) + (part * product.tokens + token) * row_bytes;
      RETURN_IF_CUDA_ERROR(cudaMemcpy(bytes.data(), source, row_bytes, cudaMemcpyDeviceToHost));
      ConvertToFloat(dtype, bytes.data(), absl::MakeSpan(part_of_row));
      std::transform(row.begin(), row.end(), part_of_row.begin(), row.begin(), std::plus());
    }
    const size_t probe = token % expected_.size();
    const auto same = [&](float value, float first) {
      return value == (dtype == DType::kBf16 ? ToFloat(ToBf16(first)) : first);
    };
    if (std::equal(row.begin(), row.end(), result[probe].begin(), result[probe].end(), same))
      continue;
    if (RelativeError(row, expected_[probe]) > error_limit) return Verdict::kWrong;
    if (result[probe].empty()) {
      result[probe] = row;
    } else {
      verdict = Verdict::kClose;
    }
  }
  first_result_ = std::move(result);
  return verdict;
}

absl::StatusOr<float> Tuner::Milliseconds(const Gemm& gemm, const Product& product) {
  // The first run is not timed: it hides the time that the host takes to launch the others.
  for (const Event& lap : laps_) {
    RETURN_IF_ERROR(gemm.run(product, stream_));
    RETURN_IF_CUDA_ERROR(cudaEventRecord(lap.get(), stream_));
  }
  RETURN_IF_CUDA_ERROR(cudaEventSynchronize(laps_.back().get()));
  float fastest = INFINITY;
  for (size_t lap = 1; lap < laps_.size(); ++lap) {
    float milliseconds = 0;
    RETURN_IF_CUDA_ERROR(
        cudaEventElapsedTime(&milliseconds, laps_[lap - 1].get(), laps_[lap].get()));
    fastest = std::min(fastest, milliseconds);
  }
  return fastest;
}

}  // namespace glm_offload::cuda
