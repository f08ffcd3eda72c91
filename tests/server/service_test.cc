// The C++ client against the service on a real socket, with batches held so that nothing is timed.
#include <future>
#include <thread>

#include "backend/create_backend.h"
#include "client/cpp/client.h"
#include "server/grpc_server.h"
#include "tests/backend/backend_fixture.h"
#include "tests/batching/held_backend.h"
#include "tests/status_matchers.h"

namespace glm_offload {
namespace {

using absl::StatusCode;
using testing::HasSubstr;
using Bytes = std::vector<std::byte>;

constexpr int64_t kHidden = 64;
constexpr int64_t kRowBytes = kHidden * sizeof(float);
constexpr int64_t kLimit = 4 * kMiB;

class Service : public testing::Test {
 protected:
  void SetUp() override {
    Listen("127.0.0.1:0");
    client_.emplace(ClientOptions{.target = server_->address()});
  }
  void TearDown() override {
    if (backend_ != nullptr) backend_->AllowAll();
  }

  void Listen(const std::string& address) {
    server_ = GrpcServer::Start({address, "", kLimit}, state_, metrics_).value();
  }

  void Load() {
    auto held =
        std::make_unique<HeldBackend>(direct_->info(), CreateBackend("cpu", model_, {}).value());
    backend_ = held.get();
    backend_->AllowAll();
    const Engine::Options options{kLimit, kLimit, kLimit, 1,
                                  [this](const absl::Status& error) { failure_.set_value(error); }};
    state_.StartServing(Engine::Create(model_, std::move(held), options, metrics_).value());
    self_check_batches_ = backend_->AwaitStarted(0).size();
  }

  // The input and the expected output of a call.
  std::pair<Bytes, Bytes> Example(int64_t rows, uint32_t seed = 1) {
    const Call call = RandomCall(model_.spec, rows, seed, DType::kF32);
    const auto* values = reinterpret_cast<const std::byte*>(call.values.data());
    return {{values, values + rows * kRowBytes},
            RunCalls(*direct_, model_.spec, 0, {call}).value()[0].bytes};
  }

  static absl::StatusOr<Bytes> Forward(Client& client, Bytes bytes) {
    const DenseCall call{0, {std::ssize(bytes) / kRowBytes, kHidden}, DType::kF32};
    RETURN_IF_ERROR(client.ForwardDense(call, bytes, absl::MakeSpan(bytes)).status());
    return bytes;
  }
  auto ForwardAsync(const Bytes& bytes) {
    return std::async(std::launch::async, [this, bytes] { return Forward(*client_, bytes); });
  }

  // Starts a call, and holds its batch on the device.
  auto Occupy(const Bytes& bytes) {
    backend_->Allow(0);
    auto running = ForwardAsync(bytes);
    backend_->AwaitStarted(self_check_batches_ + 1);
    return running;
  }

  void AwaitQueueBytes(int64_t bytes) {
    while (state_.engine()->MeasureLevels().queue_bytes != bytes) std::this_thread::yield();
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
    const std::string bytes = request.SerializeAsString();
    std::promise<absl::Status> done;
    state_.engine()->Forward({{{reinterpret_cast<const std::byte*>(bytes.data()), bytes.size()}}},
                             {.key = &done, .local = local},
                             [&](const auto& reply) { done.set_value(reply.status()); });
    return done.get_future().get();
  }

  Model model_ = MakeSyntheticModel(SmallPreset(kHidden, 32), {0});
  std::unique_ptr<Backend> direct_ = CreateBackend("cpu", model_, {}).value();
  HeldBackend* backend_ = nullptr;
  size_t self_check_batches_ = 0;
  std::promise<absl::Status> failure_;
  Metrics metrics_{"test"};
  ServerState state_;
  std::unique_ptr<GrpcServer> server_;
  std::optional<Client> client_;
};

TEST_F(Service, IsUnavailableUntilLoaded) {
  const auto [input, expected] = Example(3);
  EXPECT_THAT(Forward(*client_, input), FailsWith(StatusCode::kUnavailable, "still loading"));
  EXPECT_THAT(client_->GetModelInfo(), FailsWith(StatusCode::kUnavailable, "still loading"));
  Load();
  EXPECT_TRUE(Forward(*client_, input).value() == expected);
}

TEST_F(Service, CarriesATensorLargerThanTheServersLimitInChunks) {
  Load();
  Client client({.target = server_->address(), .connections = 2});
  const auto [input, expected] = Example(kLimit / kRowBytes + 4097);
  EXPECT_TRUE(Forward(client, input).value() == expected);
}

TEST_F(Service, RefusesBuffersThatDoNotMatchTheShapeBeforeSending) {
  Bytes row(kRowBytes);
  EXPECT_THAT(
      client_->ForwardDense({0, {2, kHidden}, DType::kF32}, row, absl::MakeSpan(row)),
      FailsWith(StatusCode::kInvalidArgument, "expected 512 bytes for F32 [2, 64], got 256"));
}

TEST_F(Service, ShedsWhatExceedsTheQueueAndThenRecovers) {
  Load();
  const auto [input, expected] = Example(kMiB / kRowBytes);
  std::vector<std::future<absl::StatusOr<Bytes>>> calls(4);
  backend_->Allow(0);
  for (auto& call : calls) call = ForwardAsync(input);
  AwaitQueueBytes(kLimit);
  EXPECT_THAT(Forward(*client_, Example(1).first),
              FailsWith(StatusCode::kResourceExhausted, "queue is full"));
  backend_->AllowAll();
  for (auto& call : calls) EXPECT_TRUE(call.get().value() == expected);
  AwaitQueueBytes(0);
  EXPECT_OK(Forward(*client_, input));
}

TEST_F(Service, ForgetsACallThatTimesOutWhileABatchStillRuns) {
  Load();
  auto running = Occupy(Example(1).first);
  Client impatient({.target = server_->address(), .timeout = absl::Milliseconds(500)});
  auto late = std::async(std::launch::async, [&] { return Forward(impatient, Bytes(kRowBytes)); });
  EXPECT_THAT(late.get(), FailsWith(StatusCode::kDeadlineExceeded, "timeout"));
  AwaitQueueBytes(BufferPool::kGranularity);
  backend_->AllowAll();
  EXPECT_OK(running.get());
  EXPECT_THAT(metrics_.Render({}), HasSubstr("tokens_total{layer=\"0\"} 1\n"));
}

TEST_F(Service, FinishesAcceptedCallsWhileDraining) {
  Load();
  const auto [input, expected] = Example(1);
  auto running = Occupy(input);
  EXPECT_FALSE(state_.Drain(absl::UnavailableError("going"), absl::ZeroDuration()));
  EXPECT_THAT(Forward(*client_, input), FailsWith(StatusCode::kUnavailable, "going"));
  backend_->AllowAll();
  EXPECT_TRUE(running.get().value() == expected);
  EXPECT_TRUE(state_.Drain(absl::UnavailableError("going"), absl::InfiniteDuration()));
}

TEST_F(Service, ReportsADeviceFailureToCallersAndToMain) {
  Load();
  auto running = Occupy(Example(1).first);
  backend_->FailWith(absl::InternalError("CUDA error 700"));
  EXPECT_THAT(running.get(), FailsWith(StatusCode::kUnavailable, "CUDA error 700"));
  EXPECT_THAT(failure_.get_future().get(), FailsWith(StatusCode::kInternal, "CUDA error 700"));
}

TEST_F(Service, FailsNoCallForAServerThatRestartedBetweenTwo) {
  Load();
  const auto [input, expected] = Example(1);
  ASSERT_OK(Forward(*client_, input));
  const std::string address = server_->address();
  server_.reset();
  Listen(address);
  EXPECT_TRUE(Forward(*client_, input).value() == expected);
}

TEST_F(Service, ReachesAServerAsSoonAsItIsBack) {
  Load();
  const std::string address = server_->address();
  Client client({.target = address, .connections = 1});
  server_.reset();
  EXPECT_TRUE(absl::IsUnavailable(client.GetModelInfo().status()));
  Listen(address);
  EXPECT_OK(client.GetModelInfo());
}

TEST_F(Service, ComputesWithinARegionAndNowhereElse) {
  Load();
  ASSERT_OK_AND_ASSIGN(const auto region,
                       state_.engine()->OpenRegion(4 * kRowBytes, {.local = true}));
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
  Engine& engine = *state_.engine();
  EXPECT_THAT(engine.OpenRegion(1, {}), FailsWith(StatusCode::kPermissionDenied, "loopback"));
  EXPECT_THAT(engine.OpenRegion(0, {.local = true}),
              FailsWith(StatusCode::kInvalidArgument, "positive"));
  EXPECT_THAT(engine.OpenRegion(INT64_MAX, {.local = true}),
              FailsWith(StatusCode::kResourceExhausted, "no room"));
  ASSERT_OK_AND_ASSIGN(const auto region, engine.OpenRegion(kLimit, {.local = true}));

  // A region that closes under a running call stays valid, and counted, until the call ends.
  backend_->Allow(0);
  auto running =
      std::async(std::launch::async, [&] { return ForwardInRegion(region.id(), 1, 0, 0); });
  backend_->AwaitStarted(self_check_batches_ + 1);
  engine.CloseRegion(region.id());
  EXPECT_THAT(engine.OpenRegion(1, {.local = true}),
              FailsWith(StatusCode::kResourceExhausted, "no room"));
  backend_->AllowAll();
  EXPECT_OK(running.get());
  EXPECT_OK(engine.OpenRegion(kLimit, {.local = true}));
}

}  // namespace
}  // namespace glm_offload
