#include "tests/server/replica_fixture.h"
#include "tests/status_matchers.h"

namespace glm_offload {
namespace {

using absl::StatusCode;
using testing::HasSubstr;

class Service : public testing::Test, protected Replica {
 protected:
  auto ForwardAsync(const Bytes& bytes) {
    return std::async(std::launch::async, [this, bytes] { return Forward(client_, bytes); });
  }

  // Starts a call, and holds its batch on the device.
  auto Occupy(const Bytes& bytes) {
    backend->Allow(0);
    auto running = ForwardAsync(bytes);
    AwaitBatches(1);
    return running;
  }

  absl::Status ForwardInRegion(const std::string& id, int64_t rows, int64_t input, int64_t output,
                               bool local = true) {
    v1::ForwardDenseRequest request;
    request.set_layer_idx(0);
    request.mutable_tensor()->set_dtype(v1::DTYPE_F32);
    for (const int64_t size : {rows, kHidden}) request.mutable_tensor()->add_shape(size);
    request.mutable_device_location()->set_region_id(id);
    request.mutable_device_location()->set_input_offset(input);
    request.mutable_device_location()->set_output_offset(output);
    const Caller caller{.local = local};
    std::promise<absl::Status> done;
    state.engine()->Forward({request}, caller,
                            [&](const auto& reply) { done.set_value(reply.status()); });
    return done.get_future().get();
  }

  Client client_{{.target = address}};
};

TEST_F(Service, IsUnavailableUntilLoaded) {
  const auto [input, expected] = Example(3);
  EXPECT_THAT(Forward(client_, input), FailsWith(StatusCode::kUnavailable, "still loading"));
  EXPECT_THAT(client_.GetModelInfo(), FailsWith(StatusCode::kUnavailable, "still loading"));
  Load();
  EXPECT_TRUE(Forward(client_, input).value() == expected);
}

TEST_F(Service, RefusesBuffersThatDoNotMatchTheShapeBeforeSending) {
  Bytes row(kRowBytes);
  EXPECT_THAT(
      client_.ForwardDense({0, {2, kHidden}, DType::kF32}, row, absl::MakeSpan(row)),
      FailsWith(StatusCode::kInvalidArgument, "expected 512 bytes for F32 [2, 64], got 256"));
}

TEST_F(Service, ShedsWhatExceedsTheQueueAndThenRecovers) {
  Load();
  const auto [input, expected] = Example(kMiB / kRowBytes);
  std::vector<std::future<absl::StatusOr<Bytes>>> calls(4);
  backend->Allow(0);
  for (auto& call : calls) call = ForwardAsync(input);
  AwaitQueueBytes(kLimit);
  EXPECT_THAT(Forward(client_, Example(1).first),
              FailsWith(StatusCode::kResourceExhausted, "queue is full"));
  backend->AllowAll();
  for (auto& call : calls) EXPECT_TRUE(call.get().value() == expected);
  AwaitQueueBytes(0);
  EXPECT_OK(Forward(client_, input));
}

TEST_F(Service, ForgetsACallThatTimesOutWhileABatchStillRuns) {
  Load();
  auto running = Occupy(Example(1).first);
  Client impatient({.target = address, .timeout = absl::Milliseconds(500)});
  auto late = std::async(std::launch::async, [&] { return Forward(impatient, Bytes(kRowBytes)); });
  EXPECT_THAT(late.get(), FailsWith(StatusCode::kDeadlineExceeded, "timeout"));
  AwaitQueueBytes(BufferPool::kGranularity);
  backend->AllowAll();
  EXPECT_OK(running.get());
  EXPECT_THAT(metrics.Render({}), HasSubstr("tokens_total{layer=\"0\"} 1\n"));
}

TEST_F(Service, FinishesAcceptedCallsWhileDraining) {
  Load();
  const auto [input, expected] = Example(1);
  auto running = Occupy(input);
  EXPECT_FALSE(state.Drain(absl::ZeroDuration()));
  EXPECT_THAT(Forward(client_, input), FailsWith(StatusCode::kUnavailable, "shutting down"));
  backend->AllowAll();
  EXPECT_TRUE(running.get().value() == expected);
  EXPECT_TRUE(state.Drain(absl::InfiniteDuration()));
}

TEST_F(Service, ReportsADeviceFailureToCallersAndToMain) {
  Load();
  auto running = Occupy(Example(1).first);
  backend->FailWith(absl::InternalError("CUDA error 700"));
  EXPECT_THAT(running.get(), FailsWith(StatusCode::kUnavailable, "CUDA error 700"));
  EXPECT_THAT(failure.get_future().get(), FailsWith(StatusCode::kUnavailable, "CUDA error 700"));
}

TEST_F(Service, ComputesWithinARegionAndNowhereElse) {
  Load();
  ASSERT_OK_AND_ASSIGN(const auto region,
                       state.engine()->OpenRegion(4 * kRowBytes, {.local = true}));
  const auto [input, expected] = Example(2);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): this backend's handle is an address.
  auto* memory = reinterpret_cast<std::byte*>(std::stoull(region.ipc_handle()));
  std::copy(input.begin(), input.end(), memory);
  ASSERT_OK(ForwardInRegion(region.id(), 2, 0, 2 * kRowBytes));
  EXPECT_TRUE(std::equal(expected.begin(), expected.end(), memory + 2 * kRowBytes));

  for (const int64_t offset : {int64_t{-16}, int64_t{8}, 2 * kRowBytes + 16, INT64_MAX - 15}) {
    EXPECT_THAT(ForwardInRegion(region.id(), 2, 0, offset),
                FailsWith(StatusCode::kInvalidArgument, "expected an offset"));
    EXPECT_THAT(ForwardInRegion(region.id(), 2, offset, 0),
                FailsWith(StatusCode::kInvalidArgument, "expected an offset"));
  }
  EXPECT_THAT(ForwardInRegion(region.id(), 5, 0, 0),
              FailsWith(StatusCode::kInvalidArgument, "region of 1024"));
  EXPECT_THAT(ForwardInRegion(region.id(), 2, 0, 16),
              FailsWith(StatusCode::kInvalidArgument, "bytes apart"));
  EXPECT_THAT(ForwardInRegion("a guess", 2, 0, 0),
              FailsWith(StatusCode::kInvalidArgument, "that is open"));
  EXPECT_THAT(ForwardInRegion(region.id(), 2, 0, 0, /*local=*/false),
              FailsWith(StatusCode::kPermissionDenied, "loopback"));
}

TEST_F(Service, LendsLimitedMemoryAndOnlyToLocalCallers) {
  Load();
  Engine& engine = *state.engine();
  EXPECT_THAT(engine.OpenRegion(1, {}), FailsWith(StatusCode::kPermissionDenied, "loopback"));
  EXPECT_THAT(engine.OpenRegion(0, {.local = true}),
              FailsWith(StatusCode::kInvalidArgument, "positive"));
  EXPECT_THAT(engine.OpenRegion(INT64_MAX, {.local = true}),
              FailsWith(StatusCode::kResourceExhausted, "no room"));
  ASSERT_OK_AND_ASSIGN(const auto region, engine.OpenRegion(kLimit, {.local = true}));

  // A region that closes under a running call stays valid, and counted, until the call ends.
  backend->Allow(0);
  auto running =
      std::async(std::launch::async, [&] { return ForwardInRegion(region.id(), 1, 0, 0); });
  AwaitBatches(1);
  engine.CloseRegion(region.id());
  EXPECT_THAT(engine.OpenRegion(1, {.local = true}),
              FailsWith(StatusCode::kResourceExhausted, "no room"));
  backend->AllowAll();
  EXPECT_OK(running.get());
  EXPECT_OK(engine.OpenRegion(kLimit, {.local = true}));
}

}  // namespace
}  // namespace glm_offload
