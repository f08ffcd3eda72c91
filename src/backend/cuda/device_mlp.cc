#include "backend/cuda/device_mlp.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "backend/cuda/kernels.h"
#include "backend/cuda/tuner.h"
#include "base/thread_pool.h"
#include "model/synthetic.h"

namespace glm_offload::cuda {
namespace {

// An odd number, so that each probe row meets every position in a tile.
constexpr int kProbeRows = 3;
// E4M3 keeps three bits of mantissa, which costs about 4e-2 through the activation.
constexpr double kFp8ActivationErrorLimit = 0.1;

// Time is flat up to 128 tokens. Beyond, a bucket is at most an eighth larger than the one before,
// and closest where cuBLASLt's best tile changes most often.
std::vector<int> BucketsUpTo(int64_t max_rows) {
  const auto step_after = [](int rows) {
    if (rows < 128) return std::min(rows, 32);
    if (rows < 512) return 16;
    if (rows < 1024) return 32;
    return rows < 2048 ? 128 : 256;
  };
  std::vector<int> buckets = {8};
  while (buckets.back() < max_rows) buckets.push_back(buckets.back() + step_after(buckets.back()));
  return buckets;
}

bool IsHopper(const cudaDeviceProp& card) { return card.major == 9 && card.minor == 0; }

void RoundToBf16(ExactRows& rows) {
  for (std::vector<double>& row : rows) {
    for (double& value : row) value = ToFloat(ToBf16(static_cast<float>(value)));
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<DeviceMlp>> DeviceMlp::Create(const Model& model,
                                                             const BackendOptions& options,
                                                             int ordinal,
                                                             const cudaDeviceProp& card,
                                                             cudaStream_t stream) {
  const bool fp8 = IsHopper(card) && CanStayFp8(model);
  if (options.fp8_activations && !fp8) {
    return absl::InvalidArgumentError("FP8 activations need an FP8 checkpoint and a Hopper GPU");
  }
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  RETURN_IF_CUDA_ERROR(cudaMemGetInfo(&free_bytes, &total_bytes));
  if (const int64_t needed = DeviceWeightBytes(model, fp8); std::cmp_greater(needed, free_bytes)) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the weights of %d layers need %d MiB, but %s has %d MiB free of %d; serve fewer --layers",
        model.layers.size(), CeilDiv(needed, kMiB), card.name, free_bytes / kMiB,
        total_bytes / kMiB));
  }

  auto mlp = std::make_unique<DeviceMlp>();
  mlp->stream_ = stream;
  mlp->fp8_activations_ = options.fp8_activations;
  mlp->hidden_ = model.spec.hidden;
  mlp->epsilon_ = model.spec.norm_epsilon;
  mlp->swiglu_limit_ = model.spec.swiglu_limit;
  mlp->buckets_ = BucketsUpTo(options.max_batch_rows);
  ThreadPool pool(options.threads);
  const WeightFormat format = options.fp8_activations ? WeightFormat::kFp8ForLibrary
                              : fp8                   ? WeightFormat::kFp8
                                                      : WeightFormat::kBf16;
  ASSIGN_OR_RETURN(mlp->layers_, UploadLayers(model, format, ordinal, pool));

  const int64_t rows = mlp->buckets_.back();
  const MatrixView& down = mlp->layers_[0].down.view;
  ASSIGN_OR_RETURN(mlp->input_, AllocateOnDevice<Bf16>(rows * down.rows));
  ASSIGN_OR_RETURN(mlp->activations_, AllocateOnDevice<Bf16>(rows * down.cols));
  ASSIGN_OR_RETURN(mlp->output_, AllocateOnDevice<float>(kMaxParts * rows * down.rows));
  ASSIGN_OR_RETURN(mlp->cublas_, CublasLt::Create(mlp->layers_[0].gate_up.view, rows));
  RETURN_IF_ERROR(mlp->Tune(model, options, card, pool));
  return mlp;
}

Product DeviceMlp::MakeProduct(int layer, int tokens, Epilogue epilogue) const {
  const DeviceLayer& weights = layers_[layer];
  if (epilogue == Epilogue::kSwiGlu) {
    return {weights.gate_up.view, input_.get(), activations_.get(), tokens, epilogue,
            swiglu_limit_};
  }
  return {weights.down.view, activations_.get(), output_.get(), tokens, epilogue};
}

absl::Status DeviceMlp::Tune(const Model& model, const BackendOptions& options,
                             const cudaDeviceProp& card, ThreadPool& pool) {
  const auto tune = [&](Tuner& tuner, Epilogue epilogue, int bucket) -> absl::StatusOr<Gemm> {
    const Product product = MakeProduct(0, buckets_[bucket], epilogue);
    const bool small = product.tokens <= kSmallBatchRows;
    const bool fp8_input = options.fp8_activations && !small;
    const bool own = IsHopper(card) && !fp8_input;
    std::vector<Gemm> candidates;
    const auto add = [&](const std::vector<Gemm>& more) {
      candidates.insert(candidates.end(), more.begin(), more.end());
    };
    if (own) {
      // The down product has too few rows to keep every multiprocessor busy, unless its sums are
      // cut. To keep its bits it must then be cut at every size, which rules out cuBLASLt: worth it
      // only for FP8 weights, which cuBLASLt cannot take anyway.
      const int parts =
          epilogue == Epilogue::kF32 ? std::min(kMaxParts, product.weights.cols / kColumnBlock) : 1;
      const int count = small || fp8() ? 4 : 2;
      if (!fp8()) add(HopperCandidates(product, 1, card.multiProcessorCount, count));
      if (fp8() || !options.batch_invariant)
        add(HopperCandidates(product, parts, card.multiProcessorCount, count));
    }
    if (!fp8() || fp8_input) {
      ASSIGN_OR_RETURN(const std::vector<Gemm> library,
                       cublas_->Candidates(product, !options.batch_invariant, own ? 3 : 8));
      add(library);
    }
    return tuner.Choose(
        product, std::move(candidates),
        {fp8_input ? kFp8ActivationErrorLimit : kRowErrorLimit, options.batch_invariant});
  };

  ExactRows inputs;
  for (int row = 0; row < kProbeRows; ++row) {
    const std::vector<float> values = SyntheticActivations(hidden_, /*seed=*/row);
    inputs.emplace_back(values.begin(), values.end());
  }
  RoundToBf16(inputs);
  const LayerWeights& layer = model.layers[0];
  ASSIGN_OR_RETURN(ExactRows activations, ReferenceSwiGlu(model.spec, layer, inputs, pool));
  ASSIGN_OR_RETURN(Tuner first, Tuner::Create(MakeProduct(0, buckets_.back(), Epilogue::kSwiGlu),
                                              inputs, activations, stream_));
  for (int bucket = 0; bucket < std::ssize(buckets_); ++bucket) {
    ASSIGN_OR_RETURN(gate_up_.emplace_back(), tune(first, Epilogue::kSwiGlu, bucket));
  }

  RoundToBf16(activations);
  ASSIGN_OR_RETURN(const ExactRows outputs, ReferenceDown(layer, activations, pool));
  ASSIGN_OR_RETURN(Tuner second, Tuner::Create(MakeProduct(0, buckets_.back(), Epilogue::kF32),
                                               activations, outputs, stream_));

  for (int bucket = 0; bucket < std::ssize(buckets_); ++bucket) {
    ASSIGN_OR_RETURN(down_.emplace_back(), tune(second, Epilogue::kF32, bucket));
    if (fp8()) continue;
    ASSIGN_OR_RETURN(down_to_bf16_.emplace_back(), tune(second, Epilogue::kBf16, bucket));
  }
  batch_invariant_ = first.batch_invariant() && second.batch_invariant();
  return absl::OkStatus();
}

bool DeviceMlp::CanUseInPlace(const PlainRows& rows) const {
  // cuBLASLt's suggestions assume this alignment.
  const auto aligned = [](const void* at) { return reinterpret_cast<uintptr_t>(at) % 256 == 0; };
  const bool quantizes = fp8_activations_ && rows.count > kSmallBatchRows;
  return !quantizes && hidden_ % kColumnBlock == 0 && aligned(rows.input) && aligned(rows.output);
}

absl::Status DeviceMlp::Enqueue(int layer, int bucket, const RowTask* tasks, RowTask* results,
                                const std::optional<PlainRows>& plain) const {
  const DeviceLayer& weights = layers_[layer];
  const int tokens = buckets_[bucket];
  const BatchRows rows{tasks,
                       results,
                       tokens,
                       weights.down.view.rows,
                       {hidden_, epsilon_, weights.input_norm.get(), weights.output_norm.get()}};

  Product gate_up = MakeProduct(layer, tokens, Epilogue::kSwiGlu);
  if (plain) {
    gate_up.input = reinterpret_cast<const Bf16*>(plain->input);
    gate_up.tokens = plain->count;
  } else {
    RETURN_IF_CUDA_ERROR(LaunchPrepareRows(rows, input_.get(), stream_));
  }
  RETURN_IF_ERROR(gate_up_[bucket].run(gate_up, stream_));

  if (plain && !ReadsTasksOfPlainRows()) {
    Product down = MakeProduct(layer, plain->count, Epilogue::kBf16);
    down.output = plain->output;
    return down_to_bf16_[bucket].run(down, stream_);
  }
  RETURN_IF_ERROR(down_[bucket].run(MakeProduct(layer, tokens, Epilogue::kF32), stream_));
  const PartialSums sums{output_.get(), down_[bucket].parts, int64_t{tokens} * rows.stride};
  RETURN_IF_CUDA_ERROR(LaunchFinishRows(rows, sums, stream_));
  return absl::OkStatus();
}

}  // namespace glm_offload::cuda
