#include "backend/cuda/swiglu_runner.h"

#include <algorithm>
#include <utility>

#include "backend/cuda/tuner.h"
#include "model/synthetic.h"

namespace glm_offload::cuda {
namespace {

// An odd number, so that each probe row meets every position in a tile.
constexpr int kProbeRows = 3;
// E4M3 keeps three bits of mantissa, which costs about 4e-2 through the activation.
constexpr double kFp8ActivationErrorLimit = 0.1;

void RoundToBf16(ExactRows& rows) {
  for (std::vector<double>& row : rows) {
    for (double& value : row) value = ToFloat(ToBf16(static_cast<float>(value)));
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<SwiGluRunner>> SwiGluRunner::Create(const Options& options,
                                                                   const cudaDeviceProp& card,
                                                                   cudaStream_t stream) {
  auto runner = std::make_unique<SwiGluRunner>();
  runner->options_ = options;
  runner->card_ = card;
  runner->stream_ = stream;
  runner->buckets_ = BucketsUpTo(options.max_rows);
  const auto [rows, hidden, width, fp8_inputs] = PaddedScratchShape(
      options.max_rows, options.hidden, options.max_width, options.fp8_activations);
  ASSIGN_OR_RETURN(runner->input_, AllocateOnDevice<Bf16>(rows * hidden));
  ASSIGN_OR_RETURN(runner->activations_, AllocateOnDevice<Bf16>(rows * width));
  ASSIGN_OR_RETURN(runner->output_, AllocateOnDevice<float>(kMaxParts * rows * hidden));
  ASSIGN_OR_RETURN(runner->cublas_, CublasLt::Create({rows, hidden, width, fp8_inputs}));
  return runner;
}

int SwiGluRunner::BucketOf(int64_t rows) const {
  return std::lower_bound(buckets_.begin(), buckets_.end(), rows) - buckets_.begin();
}

SwiGluRunner::PlanKey SwiGluRunner::KeyOf(const DeviceSwiGlu& unit) {
  return {unit.down.view.cols, unit.gate_up.view.fp8(), unit.down.view.fp8()};
}

Product SwiGluRunner::MakeProduct(const DeviceSwiGlu& unit, int tokens, Epilogue epilogue) const {
  if (epilogue == Epilogue::kSwiGlu) {
    return {unit.gate_up.view, input_.get(),         activations_.get(), tokens,
            epilogue,          options_.swiglu_limit};
  }
  return {unit.down.view, activations_.get(), output_.get(), tokens, epilogue};
}

absl::StatusOr<Gemm> SwiGluRunner::ChooseGemm(Tuner& tuner, const Product& product) const {
  const bool fp8 = product.weights.fp8();
  const bool small = product.tokens <= kSmallBatchRows;
  const bool fp8_input = fp8 && options_.fp8_activations && !small;
  const bool own = IsHopper(card_) && !fp8_input;
  std::vector<Gemm> candidates;
  const auto add = [&](const std::vector<Gemm>& more) {
    candidates.insert(candidates.end(), more.begin(), more.end());
  };
  if (own) {
    // The down product has too few rows to keep every multiprocessor busy, unless its sums are
    // cut. To keep its bits it must then be cut at every size, which rules out cuBLASLt: worth it
    // only for FP8 weights, which cuBLASLt cannot take anyway.
    const int parts = product.epilogue == Epilogue::kF32
                          ? std::min(kMaxParts, product.weights.cols / kColumnBlock)
                          : 1;
    const int count = small || fp8 ? 4 : 2;
    if (!fp8) add(HopperCandidates(product, 1, card_.multiProcessorCount, count));
    if (fp8 || !options_.batch_invariant) {
      add(HopperCandidates(product, parts, card_.multiProcessorCount, count));
    }
  }
  if (!fp8 || fp8_input) {
    ASSIGN_OR_RETURN(const std::vector<Gemm> library,
                     cublas_->Candidates(product, !options_.batch_invariant, own ? 3 : 8));
    add(library);
  }
  return tuner.Choose(
      product, std::move(candidates),
      {fp8_input ? kFp8ActivationErrorLimit : kRowErrorLimit, options_.batch_invariant});
}

// The tuner ran each product only at the bucket's own size. A size that cuBLASLt refuses must be
// known now, since an error during a batch ends the server. Such a batch is padded instead.
std::set<int> SwiGluRunner::FindPlainCounts(const DeviceSwiGlu& unit, const Plan& plan,
                                            size_t bucket) const {
  const bool quantizes =
      unit.gate_up.view.fp8() && options_.fp8_activations && buckets_[bucket] > kSmallBatchRows;
  if (quantizes || options_.hidden != stride()) return {};
  std::set<int> counts;
  for (int count = bucket == 0 ? 1 : buckets_[bucket - 1] + 1; count <= buckets_[bucket]; ++count) {
    if (plan.gate_up.accepts(count) &&
        (!WritesPlainOutput(unit) || plan.down_to_bf16.accepts(count))) {
      counts.insert(count);
    }
  }
  return counts;
}

absl::Status SwiGluRunner::Tune(const SwiGluWeights& source, const DeviceSwiGlu& unit,
                                ThreadPool& pool) {
  if (plans_.contains(KeyOf(unit))) return absl::OkStatus();
  std::vector<Plan> plans(buckets_.size());
  const auto choose = [&](Tuner& tuner, size_t bucket, Epilogue epilogue) {
    return ChooseGemm(tuner, MakeProduct(unit, buckets_[bucket], epilogue));
  };

  ExactRows inputs;
  for (int row = 0; row < kProbeRows; ++row) {
    const std::vector<float> values = SyntheticActivations(options_.hidden, /*seed=*/row);
    inputs.emplace_back(values.begin(), values.end());
  }
  RoundToBf16(inputs);
  ASSIGN_OR_RETURN(ExactRows activations,
                   ReferenceActivations(source, options_.swiglu_limit, inputs, pool));
  ASSIGN_OR_RETURN(Tuner first, Tuner::Create(MakeProduct(unit, buckets_.back(), Epilogue::kSwiGlu),
                                              inputs, activations, stream_));
  for (size_t bucket = 0; bucket < plans.size(); ++bucket) {
    ASSIGN_OR_RETURN(plans[bucket].gate_up, choose(first, bucket, Epilogue::kSwiGlu));
  }

  RoundToBf16(activations);
  ASSIGN_OR_RETURN(const ExactRows outputs, ReferenceDown(source, activations, pool));
  ASSIGN_OR_RETURN(Tuner second, Tuner::Create(MakeProduct(unit, buckets_.back(), Epilogue::kF32),
                                               activations, outputs, stream_));
  for (size_t bucket = 0; bucket < plans.size(); ++bucket) {
    ASSIGN_OR_RETURN(plans[bucket].down, choose(second, bucket, Epilogue::kF32));
    if (WritesPlainOutput(unit)) {
      ASSIGN_OR_RETURN(plans[bucket].down_to_bf16, choose(second, bucket, Epilogue::kBf16));
    }
    plans[bucket].plain_counts = FindPlainCounts(unit, plans[bucket], bucket);
  }
  batch_invariant_ &= first.batch_invariant() && second.batch_invariant();
  plans_[KeyOf(unit)] = std::move(plans);
  return absl::OkStatus();
}

bool SwiGluRunner::CanUseInPlace(const DeviceSwiGlu& unit, int bucket,
                                 const PlainRows& rows) const {
  // cuBLASLt's suggestions assume this alignment.
  const auto aligned = [](const void* at) { return reinterpret_cast<uintptr_t>(at) % 256 == 0; };
  return aligned(rows.input) && aligned(rows.output) &&
         plans_.at(KeyOf(unit))[bucket].plain_counts.contains(rows.count);
}

absl::StatusOr<std::optional<PartialSums>> SwiGluRunner::Enqueue(
    const DeviceSwiGlu& unit, int bucket, const std::optional<PlainRows>& plain) const {
  const Plan& plan = plans_.at(KeyOf(unit))[bucket];
  const int tokens = buckets_[bucket];
  Product gate_up = MakeProduct(unit, plain ? plain->count : tokens, Epilogue::kSwiGlu);
  if (plain) gate_up.input = reinterpret_cast<const Bf16*>(plain->input);
  RETURN_IF_ERROR(plan.gate_up.run(gate_up, stream_));

  if (plain && WritesPlainOutput(unit)) {
    Product down = MakeProduct(unit, plain->count, Epilogue::kBf16);
    down.output = plain->output;
    RETURN_IF_ERROR(plan.down_to_bf16.run(down, stream_));
    return std::nullopt;
  }
  RETURN_IF_ERROR(plan.down.run(MakeProduct(unit, tokens, Epilogue::kF32), stream_));
  return PartialSums{output_.get(), plan.down.parts, int64_t{tokens} * stride()};
}

}  // namespace glm_offload::cuda
