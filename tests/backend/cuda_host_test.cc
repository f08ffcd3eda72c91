// The CUDA backend's host logic, against faults that only the stand-in can produce at will.
#include <sys/sysinfo.h>

#include "backend/cuda/module.h"
#include "backend/footprint.h"
#include "tests/backend/backend_fixture.h"
#include "tests/backend/cuda_stand_in.h"
#include "tests/status_matchers.h"

namespace glm_offload {
namespace {

using absl::StatusCode;
using stand_in::switches;

constexpr RoutingSpec kRouting = {.experts = 6, .experts_per_token = 2, .scaling_factor = 2.5};

class CudaHost : public testing::Test {
 protected:
  CudaHost() { switches = {}; }

  absl::StatusOr<Backend> Create(int ordinal = 0) {
    absl::StatusOr<Backend> backend;
    GlmOffloadCreateCudaBackend(ordinal, model_, options_, backend);
    return backend;
  }

  double ErrorOf(const Backend& backend, int64_t rows, int layer = 0) {
    const std::vector<Call> calls = {RandomCall(model_.spec, rows, 1)};
    return WorstError(model_, layer, calls, RunCalls(backend, model_.spec, layer, calls).value())
        .value();
  }

  void UseFp8() {
    model_ = MakeSyntheticModel(SmallPreset(128, 128, SyntheticFormat::kBlockFp8), {0});
  }

  // A dense layer, and an expert layer.
  void UseExperts() { model_ = MakeSyntheticModel(SmallExpertPreset(128, 42, kRouting), {0, 2}); }

  Model model_ = MakeSyntheticModel(SmallPreset(128, 128), {0});
  BackendOptions options_ = {.max_batch_rows = 320};
};

TEST_F(CudaHost, SaysWhyThereIsNoGpu) {
  EXPECT_THAT(Create(1), FailsWith(StatusCode::kNotFound, "no cuda:1 among 1 GPUs"));
  switches.major = 7;
  EXPECT_THAT(Create(), FailsWith(StatusCode::kNotFound, "compute capability 7.0"));
  switches.devices = 0;
  EXPECT_THAT(Create(), FailsWith(StatusCode::kNotFound, "no GPU answers"));
}

TEST_F(CudaHost, RefusesOnlyTheCardsThatAnOldCublasMiscomputesOn) {
  options_.max_batch_rows = 8;
  for (const auto& [major, minor, bug] :
       {std::tuple(10, 0, "5807900"), {10, 3, "5807900"}, {11, 0, "5807900"}, {12, 1, "5846563"}}) {
    switches = {.major = major, .minor = minor, .cublas_version = 13'02'01};
    EXPECT_THAT(Create(), FailsWith(StatusCode::kFailedPrecondition, bug));
    EXPECT_THAT(Create(), FailsWith(StatusCode::kFailedPrecondition, "cuBLAS 13.2.1"));
    switches.cublas_version = 13'03'00;
    EXPECT_OK(Create());
  }
  for (const int major : {8, 9, 12}) {
    switches = {.major = major, .cublas_version = 12'09'01};
    EXPECT_OK(Create());
  }
}

TEST_F(CudaHost, GivesTheSizesOfWeightsThatDoNotFit) {
  model_ = MakeSyntheticModel(FindSyntheticPreset("synthetic:glm-5").value(), {0, 1, 2});
  switches.free_bytes = 1000 * kMiB;
  EXPECT_THAT(Create(), FailsWith(StatusCode::kResourceExhausted,
                                  "need 1296 MiB and the buffers 104 MiB, but Stand-in GPU has "
                                  "1000 MiB free; --layers 0-1 would fit"));
}

TEST_F(CudaHost, AsksForAsMuchMemoryAsItAllocates) {
  options_ = {.max_batch_rows = 8, .fp8_activations = true};
  switches.major = 9;
  model_ =
      MakeSyntheticModel(SmallExpertPreset(256, 256, kRouting, SyntheticFormat::kBlockFp8), {0, 2});
  const int64_t before = stand_in::device_bytes;
  ASSERT_OK(Create());
  switches.free_bytes = stand_in::device_bytes - before;
  EXPECT_OK(Create());
  // It leaves out only the norms' weights.
  switches.free_bytes -= 2 * 256 * sizeof(float) + 1;
  EXPECT_THAT(Create(), FailsWith(StatusCode::kResourceExhausted, "--layers 0 would fit"));
}

TEST_F(CudaHost, AllocatesWhatItsFootprintSays) {
  for (const auto& [device, format, layers, rows] :
       {std::tuple(DeviceKind::kOtherGpu, SyntheticFormat::kBlockFp8, std::vector{0}, 0),
        {DeviceKind::kHopper, SyntheticFormat::kBlockFp8, {2}, 20},
        {DeviceKind::kHopper, SyntheticFormat::kInt4, {0, 3}, 20}}) {
    options_.max_batch_rows = rows;
    switches.major = device == DeviceKind::kHopper ? 9 : 8;
    model_ = MakeSyntheticModel(SmallExpertPreset(96, 32, kRouting, format), layers);
    ASSERT_OK_AND_ASSIGN(const Footprints footprints, Footprints::Create(model_, device, options_));
    const Footprint footprint = footprints.Of(0, std::ssize(layers));
    const int64_t before = stand_in::device_bytes;
    ASSERT_OK_AND_ASSIGN(const auto backend, Create());
    const int64_t norm_bytes = std::ssize(layers) * 96 * sizeof(float);
    EXPECT_EQ(footprint.total_bytes() + norm_bytes, stand_in::device_bytes - before);
    EXPECT_EQ(footprint.weight_bytes, backend.executor->info().weight_bytes);
    EXPECT_EQ(footprints.weight_format(), backend.executor->info().weight_format);
  }
}

TEST_F(CudaHost, TellsHopperFromOtherCards) {
  absl::StatusOr<bool> hopper;
  for (const int major : {8, 9, 10}) {
    switches.major = major;
    GlmOffloadIsHopper(0, hopper);
    EXPECT_EQ(hopper.value(), major == 9);
  }
  switches.devices = 0;
  GlmOffloadIsHopper(0, hopper);
  EXPECT_THAT(hopper, FailsWith(StatusCode::kNotFound, "no GPU answers"));
}

TEST_F(CudaHost, TakesAnIntegratedGpusFreeMemoryFromTheHost) {
  struct sysinfo host {};
  ASSERT_EQ(sysinfo(&host), 0);
  const int64_t host_bytes = host.totalram * host.mem_unit;
  switches = {.free_bytes = 1024, .total_bytes = 2 * host_bytes};
  EXPECT_THAT(Create(), FailsWith(StatusCode::kResourceExhausted, "has 0 MiB free"));

  switches.integrated = true;
  ASSERT_OK_AND_ASSIGN(const auto backend, Create());
  ASSERT_OK_AND_ASSIGN(const DeviceMemory memory, backend.allocator->QueryMemory());
  EXPECT_THAT(memory.total_bytes - memory.used_bytes,
              testing::AllOf(testing::Gt(32 * kMiB), testing::Lt(host_bytes)));

  switches.total_bytes = 2048;
  EXPECT_THAT(Create(), FailsWith(StatusCode::kResourceExhausted, "has 0 MiB free"));
}

TEST_F(CudaHost, PassesOverAnAlgorithmThatDropsTheEndOfTheSum) {
  switches.first_algorithm_drops_end_of_sum = true;
  ASSERT_OK_AND_ASSIGN(const auto backend, Create());
  EXPECT_LT(ErrorOf(backend, 20), 7e-3);
}

TEST_F(CudaHost, RefusesToStartWhenNoAlgorithmIsRight) {
  switches.all_algorithms_drop_end_of_sum = true;
  EXPECT_THAT(Create(), FailsWith(StatusCode::kInternal, "agrees with the fp64 reference"));
}

TEST_F(CudaHost, ReportsBitsThatDependOnTheBatch) {
  switches.reverse_sums_above_tokens = 64;
  ASSERT_OK_AND_ASSIGN(const auto backend, Create());
  EXPECT_FALSE(backend.executor->info().batch_invariant);
}

TEST_F(CudaHost, StaysInvariantWhereAnyCandidateIs) {
  switches = {.major = 9, .reverse_sums_above_tokens = 64};
  ASSERT_OK_AND_ASSIGN(const auto backend, Create());
  EXPECT_TRUE(backend.executor->info().batch_invariant);
}

TEST_F(CudaHost, PadsOnlyTheBatchesWhoseSizeAnAlgorithmRefuses) {
  switches = {.unsupported_tokens = 101, .tokens_that_need_workspace = 102};
  ASSERT_OK_AND_ASSIGN(const auto backend, Create());
  for (const auto& [rows, multiplied] : {std::pair(97, 97), {101, 128}, {102, 128}, {103, 103}}) {
    EXPECT_LT(ErrorOf(backend, rows), 7e-3);
    EXPECT_EQ(stand_in::last_matmul_tokens, multiplied);
  }
}

TEST_F(CudaHost, NeitherAllocatesNorPlansDuringABatch) {
  UseExperts();
  ASSERT_OK_AND_ASSIGN(const auto backend, Create());
  for (const auto& [layer, rows] : {std::pair(0, 1), {0, 100}, {0, 1000}, {1, 1}, {1, 400}}) {
    const int64_t before = stand_in::setup_calls;
    ASSERT_OK(
        RunCalls(backend, model_.spec, layer, {RandomCall(model_.spec, rows, 1, DType::kF16)}));
    EXPECT_EQ(stand_in::setup_calls - before, 1) << "only the test's own buffer";
  }
}

TEST_F(CudaHost, ReportsAFailedDevice) {
  ASSERT_OK_AND_ASSIGN(const auto backend, Create());
  switches.synchronize_error = cudaErrorIllegalAddress;
  EXPECT_THAT(RunCalls(backend, model_.spec, 0, {RandomCall(model_.spec, 1, 1)}),
              FailsWith(StatusCode::kInternal, "CUDA error 700"));
}

TEST_F(CudaHost, KeepsFp8WeightsOnlyOnHopper) {
  UseFp8();
  EXPECT_EQ(Create().value().executor->info().weight_format, "bf16");
  switches.major = 9;
  EXPECT_EQ(Create().value().executor->info().weight_format, "fp8");
}

TEST_F(CudaHost, RoundsActivationsToFp8OnlyInLargeBatchesAndOnRequest) {
  options_.fp8_activations = true;
  switches.major = 9;
  EXPECT_THAT(Create(), FailsWith(StatusCode::kInvalidArgument, "need an FP8 checkpoint"));
  UseFp8();
  ASSERT_OK_AND_ASSIGN(const auto backend, Create());
  EXPECT_FALSE(backend.executor->info().batch_invariant);
  EXPECT_LT(ErrorOf(backend, 256), 7e-3);
  EXPECT_THAT(ErrorOf(backend, 257), testing::AllOf(testing::Gt(2e-2), testing::Lt(8e-2)));
}

TEST_F(CudaHost, RoundsActivationsToFp8OnlyForFp8Matrices) {
  options_.fp8_activations = true;
  switches.major = 9;
  model_ = MixedModel();
  ASSERT_OK_AND_ASSIGN(const auto backend, Create());
  EXPECT_LT(ErrorOf(backend, 300, /*layer=*/0), 7e-3);
  for (const int layer : {1, 2, 3}) {
    EXPECT_THAT(ErrorOf(backend, 300, layer),
                testing::AllOf(testing::Gt(1.5e-2), testing::Lt(8e-2)));
  }
}

TEST_F(CudaHost, TunesSwiGlusOfOneWidthAndFormatOnce) {
  const auto queries_for = [&](const std::vector<int>& layers) {
    model_ = MakeSyntheticModel(SmallPreset(128, 128), layers);
    const int64_t before = stand_in::heuristic_queries;
    EXPECT_OK(Create());
    return stand_in::heuristic_queries - before;
  };
  const int64_t for_one = queries_for({0});
  EXPECT_GT(for_one, 0);
  EXPECT_EQ(queries_for({0, 1, 2}), for_one);
}

TEST_F(CudaHost, TunesAllExpertsOfOneWidthAndFormatOnce) {
  const int64_t start = stand_in::heuristic_queries;
  ASSERT_OK(Create());
  const int64_t for_one = stand_in::heuristic_queries - start;
  UseExperts();
  ASSERT_OK(Create());
  EXPECT_EQ(stand_in::heuristic_queries - start, 2 * for_one);
}

TEST_F(CudaHost, KeepsTheRoutesOfBatchesInFlightApart) {
  UseExperts();
  ASSERT_OK_AND_ASSIGN(const auto backend, Create());
  constexpr int64_t kBytes = 80 * 128 * sizeof(float);
  ASSERT_OK_AND_ASSIGN(const auto memory, backend.allocator->AllocateHostMemory(3 * kBytes));
  const auto run = [&](bool together) {
    const std::vector<float> values = SyntheticActivations(3 * kBytes / sizeof(float), /*seed=*/1);
    std::memcpy(memory.get(), values.data(), 3 * kBytes);
    std::vector<Batch> batches;
    for (const auto& [layer, rows] : {std::pair(1, 80), {0, 5}, {1, 9}}) {
      std::byte* data = memory.get() + batches.size() * kBytes;
      batches.push_back({layer, {{data, data, rows, DType::kF32}}});
      EXPECT_OK(backend.executor->Start(batches.back()));
      if (together) continue;
      EXPECT_OK(backend.executor->Finish(batches.back()));
    }
    std::vector<std::vector<int32_t>> counts;
    for (Batch& batch : batches) {
      EXPECT_OK(together ? backend.executor->Finish(batch) : absl::OkStatus());
      counts.push_back(batch.rows_by_expert);
    }
    return std::pair(counts, std::vector(memory.get(), memory.get() + 3 * kBytes));
  };
  EXPECT_TRUE(run(/*together=*/true) == run(/*together=*/false));
}

TEST_F(CudaHost, ComputesDeviceRowsBesideHostRowsAndTouchesNothingElse) {
  UseExperts();
  ASSERT_OK_AND_ASSIGN(const auto backend, Create());
  for (const auto& [layer, device_rows, host_rows] : {std::tuple(0, 3, 2),
                                                      {0, 3, 0},
                                                      {0, 300, 0},
                                                      {0, 320, 0},
                                                      {0, 200, 100},
                                                      {1, 3, 2},
                                                      {1, 320, 0},
                                                      {1, 200, 100}}) {
    const int64_t bytes = device_rows * 256;
    const Call call = RandomCall(model_.spec, device_rows, /*seed=*/device_rows);
    ASSERT_OK_AND_ASSIGN(const auto expected, RunCalls(backend, model_.spec, layer, {call}));
    ASSERT_OK_AND_ASSIGN(const auto region,
                         backend.allocator->AllocateSharedDeviceMemory(3 * bytes));
    ASSERT_OK_AND_ASSIGN(const auto host, backend.allocator->AllocateHostMemory(bytes));
    std::byte* input = region.memory.get();
    std::byte* output = input + bytes;
    for (std::byte* to : {input, host.get()}) {
      std::transform(call.values.begin(), call.values.end(), reinterpret_cast<Bf16*>(to), ToBf16);
    }
    Batch batch{layer,
                {{.input = input, .output = output, .rows = device_rows, .on_device = true}}};
    if (host_rows > 0) batch.spans.push_back({host.get(), host.get(), host_rows});
    ASSERT_OK(backend.executor->Start(batch));
    ASSERT_OK(backend.executor->Finish(batch));
    EXPECT_TRUE(std::equal(output, output + bytes, expected[0].bytes.begin()));
    EXPECT_TRUE(std::equal(host.get(), host.get() + host_rows * 256, expected[0].bytes.begin()));
    EXPECT_EQ(std::count(output + bytes, output + 2 * bytes, std::byte{0}), bytes);
  }
}

}  // namespace
}  // namespace glm_offload
