#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include "base/socket_address.h"
#include "engine/session.h"
#include "tests/server/replica_fixture.h"
#include "tests/status_matchers.h"
#include "wire/direct_protocol.h"
#include "wire/grpc_transport.h"
#include "wire/methods.h"

namespace glm_offload {
namespace {

using absl::StatusCode;
using testing::HasSubstr;

// A connection of its own that sends one request, and never reads the reply.
class StalledReader {
 public:
  StalledReader(const std::string& address, int64_t bytes) : data_(bytes) {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);  // Keeps the window at 64 KiB.
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    grpc::GenericStub stub(
        grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));
    context_.set_initial_metadata_corked(true);
    stream_ = stub.PrepareCall(&context_, wire::kForwardDenseStream, &events_);
    stream_->StartCall(nullptr);
    stream_->Write(wire::Assemble(wire::EncodePrefix(RowRequest(bytes / kRowBytes), bytes), data_),
                   this);
    void* tag = nullptr;
    bool ok = false;
    events_.Next(&tag, &ok);
  }

 private:
  const Bytes data_;
  grpc::CompletionQueue events_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
};

class Service : public testing::Test, protected TestReplica {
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

  std::future<absl::Status> StartInRegion(const std::string& id, int64_t rows, int64_t input,
                                          int64_t output, bool local = true) {
    v1::ForwardDenseRequest request = RowRequest(rows);
    request.mutable_device_location()->set_region_id(id);
    request.mutable_device_location()->set_input_offset(input);
    request.mutable_device_location()->set_output_offset(output);
    const auto done = std::make_shared<std::promise<absl::Status>>();
    session_ = std::make_shared<Session>(Caller{.local = local}, state, reporter);
    session_->Forward({request},
                      [done](const auto& reply, auto) { done->set_value(reply.status()); });
    return done->get_future();
  }

  absl::Status ForwardInRegion(const std::string& id, int64_t rows, int64_t input, int64_t output,
                               bool local = true) {
    return StartInRegion(id, rows, input, output, local).get();
  }

  std::shared_ptr<Session> session_;  // Of the last call in a region.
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

TEST_F(Service, LetsACallWithTimeLeftWaitForRoomInTheQueue) {
  Load();
  const auto [input, expected] = Example(1);
  auto stalled = std::make_unique<StalledReader>(address, kLimit);
  AwaitQueueBytes(kLimit);
  EXPECT_THAT(Forward(client_, input, {.timeout = absl::Milliseconds(400)}),
              FailsWith(StatusCode::kResourceExhausted, "queue is full"));
  auto waiting = ForwardAsync(input);
  AwaitRefusals(state.engine()->refusals() + 3);
  stalled.reset();
  EXPECT_TRUE(waiting.get().value() == expected);
}

TEST_F(Service, DropsAnUnreadReplyWhenOthersNeedItsRoom) {
  server_options.unread_reply_timeout = absl::ZeroDuration();
  server.reset();
  Listen(address);
  Load();
  const StalledReader stalled(address, kLimit);
  AwaitQueueBytes(kLimit);
  const auto [input, expected] = Example(1);
  EXPECT_TRUE(Forward(client_, input).value() == expected);
  EXPECT_GT(state.engine()->refusals(), 0);
}

TEST_F(Service, ClosesADirectConnectionThatStallsWithinATensor) {
  server_options.unread_reply_timeout = absl::Milliseconds(200);
  server.reset();
  Listen(address);
  Load();
  const SocketAddress to = Resolve(address).value()[0];
  FileDescriptor connection(socket(to.family(), SOCK_STREAM, 0));
  ASSERT_EQ(connect(connection.get(), to.get(), to.size), 0);
  wire::ByteStream stream(std::move(connection));
  CallDeadline forever(absl::InfiniteFuture());
  // The first frame is an empty hello. The second lacks its data.
  const std::string request = RowRequest(1).SerializeAsString();
  const uint32_t sizes[] = {0, 0, static_cast<uint32_t>(request.size()), kRowBytes};
  const std::string sent = std::string(wire::kDirectPreface) +
                           std::string(reinterpret_cast<const char*>(sizes), sizeof(sizes)) +
                           request;
  ASSERT_EQ(send(stream.socket().get(), sent.data(), sent.size(), 0), sent.size());
  ASSERT_OK(wire::ReadPreface(stream, forever));
  v1::SharedMemoryReply reply;
  for (const StatusCode code : {StatusCode::kOk, StatusCode::kCancelled}) {
    ASSERT_OK(wire::ReadFrame(stream, reply, forever));
    EXPECT_EQ(reply.code(), static_cast<int>(code));
  }
  EXPECT_THAT(wire::ReadFrame(stream, reply, forever),
              FailsWith(StatusCode::kUnavailable, "closed"));
  AwaitQueueBytes(0);
}

TEST_F(Service, KeepsHalfOfTheQueueFromAGreedyConnectionOnEverySocket) {
  Load();
  const auto [input, expected] = Example(kMiB / kRowBytes);
  const std::string unix_socket = "unix-abstract:service-" + std::to_string(getpid());
  for (const auto& [where, shared_memory] :
       {std::pair(address, false), {unix_socket, false}, {unix_socket, true}}) {
    server.reset();
    Listen(where);
    Client greedy({.target = address, .connections = 1, .shared_memory = shared_memory});
    Client polite({.target = address, .shared_memory = false});
    backend->Allow(0);
    const int64_t refusals = state.engine()->refusals();
    std::vector<std::future<absl::StatusOr<Bytes>>> calls(5);
    for (auto& call : calls) {
      call = std::async(std::launch::async, Forward, std::ref(greedy), input, DenseCall{});
    }
    AwaitRefusals(refusals + 3);
    AwaitQueueBytes(kLimit / 2);
    calls.push_back(std::async(std::launch::async, Forward, std::ref(polite), input, DenseCall{}));
    AwaitQueueBytes(kLimit / 2 + kMiB);
    backend->AllowAll();
    for (auto& call : calls) EXPECT_TRUE(call.get().value() == expected);
    AwaitQueueBytes(0);
  }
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

TEST_F(Service, RetiresARegionWhoseCallIsCancelledOnTheDevice) {
  Load();
  ASSERT_OK_AND_ASSIGN(const auto region, state.engine()->OpenRegion(kRowBytes, {.local = true}));
  backend->Allow(0);
  auto cancelled = StartInRegion(region.id(), 1, 0, 0);
  session_->Cancel().IgnoreError();
  // The first call's batch would overwrite this one's input.
  auto next = StartInRegion(region.id(), 1, 0, 0);
  backend->AllowAll();
  EXPECT_THAT(cancelled.get(), FailsWith(StatusCode::kCancelled, "cancelled"));
  EXPECT_THAT(next.get(), FailsWith(StatusCode::kFailedPrecondition, "open a new region"));
  EXPECT_THAT(ForwardInRegion(region.id(), 1, 0, 0),
              FailsWith(StatusCode::kFailedPrecondition, "open a new region"));
}

TEST_F(Service, KeepsARegionWhoseCallIsCancelledBeforeItStarts) {
  Load();
  ASSERT_OK_AND_ASSIGN(const auto region, state.engine()->OpenRegion(kRowBytes, {.local = true}));
  [[maybe_unused]] auto running = Occupy(Example(1).first);
  auto cancelled = StartInRegion(region.id(), 1, 0, 0);
  session_->Cancel().IgnoreError();
  EXPECT_THAT(cancelled.get(), FailsWith(StatusCode::kCancelled, "cancelled"));
  backend->AllowAll();
  EXPECT_OK(ForwardInRegion(region.id(), 1, 0, 0));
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
