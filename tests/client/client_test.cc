#include <atomic>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "tests/base/thread_shortage.h"
#include "tests/client/faulty_link.h"
#include "tests/server/replica_fixture.h"
#include "tests/status_matchers.h"
#include "wire/direct_protocol.h"

namespace glm_offload {
namespace {

using absl::StatusCode;

struct Loaded : TestReplica {
  explicit Loaded(const std::vector<int>& layers = {0}) : TestReplica(layers) { Load(); }
  const std::string& fingerprint() const { return state.engine()->info().weights_fingerprint(); }
};

std::string Both(const TestReplica& first, const TestReplica& second) {
  return absl::StrCat("ipv4:", first.address, ",", second.address);
}

DenseCall CallOf(const Bytes& bytes) {
  return {0, {std::ssize(bytes) / kRowBytes, kHidden}, DType::kF32};
}

enum class Way { kSharedMemory, kDirect, kStream };

class EachTransport : public testing::TestWithParam<Way> {
 protected:
  EachTransport() {
    replica_.server_options.direct_connections = GetParam() == Way::kDirect;
    replica_.server.reset();
    replica_.Listen(replica_.address);
  }

  static Way WayOf(const CallStats& stats) {
    return stats.shared_memory ? Way::kSharedMemory : stats.direct ? Way::kDirect : Way::kStream;
  }

  Loaded replica_;
  Client client_{{.target = replica_.address, .shared_memory = GetParam() == Way::kSharedMemory}};
};

TEST_P(EachTransport, GivesTheSameBitsAtEverySize) {
  for (const int64_t rows : {1L, 0L, 4096L, 4097L, 3L, 3 * kLimit / kRowBytes + 1}) {
    const auto [input, expected] = replica_.Example(rows);
    Bytes output(input.size());
    ASSERT_OK_AND_ASSIGN(const CallStats stats,
                         client_.ForwardDense(CallOf(input), input, absl::MakeSpan(output)));
    EXPECT_TRUE(output == expected) << rows;
    EXPECT_EQ(WayOf(stats), GetParam());
  }
}

TEST_P(EachTransport, ReturnsTheServersErrorAndGoesOn) {
  const auto [input, expected] = replica_.Example(2);
  EXPECT_THAT(Forward(client_, input, {.layer = 1}), FailsWith(StatusCode::kNotFound, "layer 1"));
  Bytes wide(2 * kLimit);
  EXPECT_THAT(client_.ForwardDense({0, {kLimit}}, wide, absl::MakeSpan(wide)),
              FailsWith(StatusCode::kInvalidArgument, "hidden size 64"));
  EXPECT_TRUE(Forward(client_, input).value() == expected);
}

TEST_P(EachTransport, EndsACallThatIsCancelledOrLateAndNeverGetsItsReply) {
  const auto [input, expected] = replica_.Example(2);
  replica_.backend->Allow(0);
  for (const int64_t rows : {1, 3 * 4096}) {
    const Bytes other(rows * kRowBytes);
    const auto started = [&] { return replica_.BatchesStarted() > 0; };
    EXPECT_THAT(Forward(client_, other, {.cancelled = started}),
                FailsWith(StatusCode::kCancelled, "cancelled"));
    EXPECT_THAT(Forward(client_, other, {.timeout = absl::Milliseconds(50)}),
                FailsWith(StatusCode::kDeadlineExceeded, "timeout"));
  }
  replica_.AwaitQueueBytes(BufferPool::kGranularity);
  replica_.backend->AllowAll();
  EXPECT_TRUE(Forward(client_, input).value() == expected);
}

TEST_P(EachTransport, FailsNoCallForAServerThatRestartedBetweenTwo) {
  const auto [input, expected] = replica_.Example(1);
  ASSERT_OK(Forward(client_, input));
  replica_.server.reset();
  replica_.Listen(replica_.address);
  EXPECT_TRUE(Forward(client_, input).value() == expected);
}

TEST_P(EachTransport, ComputesInADeviceRegionAndGivesItBack) {
  const auto [input, expected] = replica_.Example(3);
  const int64_t size = std::ssize(input);
  ASSERT_OK_AND_ASSIGN(auto region, client_.OpenDeviceRegion(kLimit));
  ASSERT_OK(region->Write(0, input));
  EXPECT_THAT(client_.ForwardDense(CallOf(input), *region, 0, 8),
              FailsWith(StatusCode::kInvalidArgument, "offset"));
  ASSERT_OK_AND_ASSIGN(const CallStats stats,
                       client_.ForwardDense(CallOf(input), *region, 0, size));
  EXPECT_EQ(WayOf(stats), GetParam());
  Bytes output(size);
  ASSERT_OK(region->Read(size, absl::MakeSpan(output)));
  EXPECT_TRUE(output == expected);

  EXPECT_THAT(client_.OpenDeviceRegion(1), FailsWith(StatusCode::kResourceExhausted, "no room"));
  region.reset();
  while (!client_.OpenDeviceRegion(kLimit).ok()) {
  }
}

TEST_P(EachTransport, RefusesARegionThatATimedOutBatchMayStillOverwrite) {
  const auto [input, expected] = replica_.Example(1);
  ASSERT_OK_AND_ASSIGN(auto region, client_.OpenDeviceRegion(kRowBytes));
  DenseCall call = CallOf(input);
  replica_.backend->Allow(0);
  call.timeout = absl::Milliseconds(100);
  EXPECT_THAT(client_.ForwardDense(call, *region, 0, 0),
              FailsWith(StatusCode::kDeadlineExceeded, "timeout"));
  const auto retired = FailsWith(StatusCode::kFailedPrecondition, "open a new region");
  EXPECT_THAT(region->Write(0, input), retired);
  replica_.backend->AllowAll();
  EXPECT_THAT(client_.ForwardDense(CallOf(input), *region, 0, 0), retired);
  Bytes output(kRowBytes);
  EXPECT_THAT(region->Read(0, absl::MakeSpan(output)), retired);

  ASSERT_OK_AND_ASSIGN(region, client_.OpenDeviceRegion(kRowBytes));
  ASSERT_OK(region->Write(0, input));
  ASSERT_OK(client_.ForwardDense(CallOf(input), *region, 0, 0));
  ASSERT_OK(region->Read(0, absl::MakeSpan(output)));
  EXPECT_TRUE(output == expected);
}

TEST_P(EachTransport, GivesTheSameBitsInASharedBuffer) {
  for (const int64_t rows : {1L, 2 * kLimit / kRowBytes + 1}) {
    const auto [input, expected] = replica_.Example(rows);
    ASSERT_OK_AND_ASSIGN(const auto buffer, client_.AllocateSharedBuffer(2 * input.size() + 16));
    // Apart, at an offset that the server cannot use, and in place.
    for (const size_t offset : {input.size(), input.size() + 4, size_t{0}}) {
      std::ranges::copy(input, buffer.get());
      const absl::Span<std::byte> output(buffer.get() + offset, input.size());
      ASSERT_OK(client_.ForwardDense(CallOf(input), {buffer.get(), input.size()}, output));
      EXPECT_TRUE(std::ranges::equal(output, expected)) << rows << " rows at " << offset;
    }
  }
}

TEST_P(EachTransport, RunsAsynchronousCallsAtOnce) {
  constexpr int kCalls = 20;
  std::vector<std::pair<Bytes, Bytes>> examples(kCalls);
  std::vector<std::future<absl::StatusOr<CallStats>>> calls(kCalls);
  replica_.backend->Allow(0);
  for (int i = 0; i < kCalls; ++i) {
    Bytes& values = (examples[i] = replica_.Example(1, i)).first;
    calls[i] = client_.ForwardDenseAsync(CallOf(values), values, absl::MakeSpan(values));
  }
  replica_.AwaitQueueBytes(kCalls * BufferPool::kGranularity);
  replica_.backend->AllowAll();
  for (int i = 0; i < kCalls; ++i) {
    EXPECT_OK(calls[i].get());
    EXPECT_TRUE(examples[i].first == examples[i].second);
  }
}

TEST_P(EachTransport, EndsACallToAFrozenServerAndNeverReadsItsInputAgain) {
  if (GetParam() == Way::kSharedMemory) GTEST_SKIP() << "no link lies in its way";
  FaultyLink link(replica_.address);
  const std::string secret(64, 'S');
  Bytes input(kMiB);
  {
    Client client({.target = link.address(), .shared_memory = false});
    // These widen the flow-control window, so that it is the socket that stops the next.
    for (int call = 0; call < 20; ++call) ASSERT_OK(Forward(client, input));
    link.Freeze(true);
    DenseCall call = CallOf(input);
    call.timeout = absl::Milliseconds(100);
    EXPECT_THAT(client.ForwardDense(call, input, absl::MakeSpan(input)),
                FailsWith(StatusCode::kDeadlineExceeded, "timeout"));
    EXPECT_THAT(Forward(client, input, {.cancelled = [&] { return link.HoldsBytes(); }}),
                FailsWith(StatusCode::kCancelled, "cancelled"));
  }
  std::ranges::fill(input, std::byte{'S'});
  link.Freeze(false);
  // Any later call lets gRPC finish with the abandoned one, which closes its connection.
  Client later({.target = replica_.address});
  while (link.closed_connections() == 0) ASSERT_OK(later.GetModelInfo());
  EXPECT_EQ(link.Received().find(secret), std::string::npos);
  EXPECT_EQ(std::ranges::count(input, std::byte{'S'}), kMiB);
}

INSTANTIATE_TEST_SUITE_P(Client, EachTransport,
                         testing::Values(Way::kSharedMemory, Way::kDirect, Way::kStream));

class SharedBufferCalls : public testing::Test {
 protected:
  absl::Status Call(absl::Duration timeout = absl::Minutes(1)) {
    const absl::Span<std::byte> row(buffer_.get(), kRowBytes);
    return client_.ForwardDense({0, {kHidden}, DType::kF32, Scope::kMlp, timeout}, row, row)
        .status();
  }

  Loaded replica_;
  Client client_{{.target = replica_.address}};
  std::shared_ptr<std::byte> buffer_ = client_.AllocateSharedBuffer(kRowBytes).value();
};

TEST_F(SharedBufferCalls, AreComputedWhereTheyLie) {
  replica_.backend->Allow(0);
  auto call = std::async(std::launch::async, [&] { return Call(); });
  replica_.AwaitBatches(1);
  const auto [input, expected] = replica_.Example(1);
  std::ranges::copy(input, buffer_.get());  // A copy would have been taken by now.
  replica_.backend->AllowAll();
  ASSERT_OK(call.get());
  EXPECT_TRUE(std::equal(expected.begin(), expected.end(), buffer_.get()));
}

TEST_F(SharedBufferCalls, GoOnAfterARestartBetweenTwo) {
  ASSERT_OK(Call());
  replica_.server.reset();
  replica_.Listen(replica_.address);
  EXPECT_OK(Call());
}

TEST_F(SharedBufferCalls, AreRefusedAfterOneThatTimedOut) {
  ASSERT_OK(Call());
  replica_.backend->Allow(0);
  EXPECT_THAT(Call(absl::Milliseconds(50)), FailsWith(StatusCode::kDeadlineExceeded, "timeout"));
  replica_.backend->AllowAll();
  EXPECT_THAT(Call(), FailsWith(StatusCode::kAborted, "allocate a new buffer"));
  buffer_ = client_.AllocateSharedBuffer(kRowBytes).value();
  EXPECT_OK(Call());
}

TEST_F(SharedBufferCalls, AreNotRepeatedOnAnInputThatAFailedDeviceMayHaveOverwritten) {
  replica_.backend->FailWith(absl::InternalError("on fire"));
  EXPECT_THAT(Call(), FailsWith(StatusCode::kAborted, "on fire"));
}

TEST_F(SharedBufferCalls, GoOnAfterARefusalThatLeftThemAlone) {
  ASSERT_OK(Call());
  ASSERT_TRUE(replica_.state.Drain(absl::InfiniteDuration()));
  EXPECT_THAT(Call(absl::Milliseconds(100)), FailsWith(StatusCode::kUnavailable, "shutting down"));
  EXPECT_THAT(Call(absl::Milliseconds(100)), FailsWith(StatusCode::kUnavailable, "shutting down"));
}

TEST(Client, AsksWhetherToGiveUpBetweenQuickChunks) {
  const Loaded replica;
  Client client({.target = replica.address, .connections = 1});
  ASSERT_OK(Forward(client, Bytes(kRowBytes)));
  const int64_t rows = 64 * kMiB / kRowBytes;
  EXPECT_THAT(Forward(client, Bytes(rows * kRowBytes), {.cancelled = [] { return true; }}),
              FailsWith(StatusCode::kCancelled, "cancelled"));
}

TEST(Client, KeepsAPassThroughTheLayersOnOneReplica) {
  const Loaded first({0, 1, 2});
  const Loaded second({0, 1, 2});
  Client client({.target = Both(first, second)});
  while (first.BatchesStarted() < 3 || second.BatchesStarted() < 3) {
    ASSERT_OK(Forward(client, Bytes(kRowBytes)));
  }
  std::vector<int64_t> shares;
  for (int pass = 0; pass < 2; ++pass) {
    const int64_t before = first.BatchesStarted();
    for (const int layer : {0, 1, 2})
      ASSERT_OK(Forward(client, Bytes(kRowBytes), {.layer = layer}));
    shares.push_back(first.BatchesStarted() - before);
  }
  EXPECT_THAT(shares, testing::UnorderedElementsAre(0, 3));
}

TEST(Client, WaitsForAsynchronousCallsWhenDestroyed) {
  const Loaded replica;
  const Bytes input(2 * kMiB);
  std::vector<Bytes> outputs(2, input);
  std::atomic<int> succeeded = 0;
  {
    Client client({.target = replica.address});
    for (Bytes& output : outputs) {
      client.ForwardDenseAsync(CallOf(input), input, absl::MakeSpan(output),
                               [&](const auto& stats) { succeeded += stats.ok() ? 1 : 0; });
    }
  }
  EXPECT_EQ(succeeded, 2);
}

TEST(Client, ReachesAServerAsSoonAsItIsBack) {
  Loaded replica;
  Client client({.target = replica.address});
  replica.server.reset();
  EXPECT_TRUE(absl::IsUnavailable(client.GetModelInfo().status()));
  replica.Listen(replica.address);
  EXPECT_OK(client.GetModelInfo());
}

TEST(Client, RefusesBuffersThatOverlapInPart) {
  const Loaded replica;
  Client client({.target = replica.address});
  Bytes memory(3 * kRowBytes);
  const auto forward = [&](int64_t output) {
    return client.ForwardDense({0, {kHidden}, DType::kF32}, {&memory[kRowBytes], kRowBytes},
                               {&memory[output], kRowBytes});
  };
  for (const int64_t output : {int64_t{0}, kRowBytes, 2 * kRowBytes}) EXPECT_OK(forward(output));
  for (const int64_t output : {int64_t{1}, kRowBytes - 1, kRowBytes + 1, 2 * kRowBytes - 1}) {
    EXPECT_THAT(forward(output), FailsWith(StatusCode::kInvalidArgument, "overlap"));
  }
}

TEST(Client, KeepsOneStreamOpenForCallsInTurnWhereDirectConnectionsAreRefused) {
  Loaded replica;
  replica.server_options.direct_connections = false;
  replica.server.reset();
  replica.Listen(replica.address);
  const FaultyLink link(replica.address);
  Client client({.target = link.address(), .shared_memory = false});
  for (int call = 0; call < 10; ++call) ASSERT_OK(Forward(client, Bytes(kRowBytes)));
  // After the preface, each HTTP/2 frame has 3 bytes of length, then its type, in a header of 9.
  const std::string sent = absl::StrReplaceAll(link.Received(), {{wire::kDirectPreface, ""}});
  const auto byte = [&](size_t at) { return static_cast<uint8_t>(sent[at]); };
  int calls = 0;
  for (size_t at = 24; at < sent.size(); at += 9 + (byte(at + 1) << 8 | byte(at + 2))) {
    calls += byte(at + 3) == 1 ? 1 : 0;
  }
  EXPECT_EQ(calls, 2);  // GetModelInfo and the stream.
  EXPECT_EQ(link.Received().size(), sent.size() + wire::kDirectPreface.size());
}

TEST(Client, EndsAnAsynchronousCallThatStillWaitsForAThread) {
  const Loaded replica;
  Client client({.target = replica.address, .shared_memory = false});
  replica.backend->Allow(0);
  std::vector<Bytes> rows(257, Bytes(kRowBytes));
  std::vector<std::future<absl::StatusOr<CallStats>>> calls;
  for (Bytes& row : rows) {
    DenseCall call = CallOf(row);
    if (&row == &rows.back()) call.timeout = absl::Milliseconds(50);
    calls.push_back(client.ForwardDenseAsync(call, row, absl::MakeSpan(row)));
  }
  EXPECT_THAT(calls.back().get(), FailsWith(StatusCode::kDeadlineExceeded, "timeout"));
  replica.backend->AllowAll();
  calls.pop_back();
  for (auto& call : calls) EXPECT_OK(call.get());
}

TEST(Client, DoesWithoutThreadsWhileNoneCanStart) {
  const Loaded replica;
  Client client({.target = replica.address});
  const auto [input, expected] = replica.Example(3 * kMiB / kRowBytes);
  ASSERT_OK(client.GetModelInfo());
  Bytes refused(input.size());
  Bytes output(input.size());
  {
    const ThreadShortage shortage;
    EXPECT_TRUE(Forward(client, input).value() == expected);
    EXPECT_THAT(client.ForwardDenseAsync(CallOf(input), input, absl::MakeSpan(refused)).get(),
                FailsWith(StatusCode::kResourceExhausted, "cannot start the client thread"));
  }
  EXPECT_OK(client.ForwardDenseAsync(CallOf(input), input, absl::MakeSpan(output)).get());
  EXPECT_TRUE(output == expected);
  EXPECT_TRUE(refused == Bytes(input.size()));
}

TEST(Client, MovesItsCallsFromAFrozenReplicaToAHealthyOne) {
  const Loaded healthy;
  const Loaded frozen;
  FaultyLink link(frozen.address, "127.0.0.1:0");
  Client client({.target = absl::StrCat("ipv4:", healthy.address, ",", link.address()),
                 .shared_memory = false});
  const auto [input, expected] = healthy.Example(1);
  while (frozen.BatchesStarted() == 0) ASSERT_OK(Forward(client, input));
  link.Freeze(true);
  for (int call = 0; call < 2; ++call) EXPECT_TRUE(Forward(client, input).value() == expected);

  const int64_t before = frozen.BatchesStarted();
  link.Freeze(false);
  while (frozen.BatchesStarted() < before + 5) ASSERT_OK(Forward(client, input));
}

TEST(Client, TakesReplicasInTurnAsTheyJoinAndLeave) {
  const Loaded first;
  TestReplica second;
  Client client({.target = Both(first, second)});
  const auto share_of_second = [&] {
    const int64_t before = second.BatchesStarted();
    for (int call = 0; call < 20; ++call) EXPECT_OK(Forward(client, Bytes(kRowBytes)));
    return second.BatchesStarted() - before;
  };
  ASSERT_OK(Forward(client, Bytes(kRowBytes)));
  second.Load();
  while (share_of_second() == 0) {
  }
  EXPECT_EQ(share_of_second(), 10);
  // It still answers, as during --shutdown_delay.
  second.server->SetServing(false);
  while (share_of_second() > 0) {
  }
  EXPECT_EQ(share_of_second(), 0);
}

TEST(Client, ReachesAServerByEverySpellingOfItsAddress) {
  const Loaded replica;
  const std::string port = replica.address.substr(replica.address.find(':'));
  for (const char* host : {"localhost", "dns:localhost", "dns:///localhost", "dns:///127.0.0.1",
                           "ipv4:127.0.0.1", "ipv4:///127.0.0.1"}) {
    Client client({.target = host + port});
    EXPECT_OK(Forward(client, Bytes(kRowBytes))) << host;
  }
  EXPECT_THAT(Client({.target = "ipv4:localhost" + port}).GetModelInfo(),
              FailsWith(StatusCode::kUnavailable, "cannot resolve localhost"));
}

TEST(Client, SendsEachLayerAlongItsRoute) {
  const Loaded first({0});
  const Loaded second({1, 2});
  Client client({.target = first.address, .routes = {{{1, 2}, second.address}}});
  for (const auto& [layer, replica] : {std::pair(0, &first), std::pair(1, &second)}) {
    const auto [input, expected] = replica->Example(3);
    EXPECT_TRUE(Forward(client, input, {.layer = layer}).value() == expected);
    EXPECT_EQ(client.GetModelInfo(layer).value().weights_fingerprint(), replica->fingerprint());
  }
}

TEST(Client, LetsOnlyAReplicaWithThePinnedWeightsAnswer) {
  Loaded right({0});
  const Loaded wrong({0, 1});
  Client client({.target = Both(wrong, right), .weights_fingerprint = right.fingerprint()});
  for (int call = 0; call < 6; ++call) ASSERT_OK(Forward(client, Bytes(kRowBytes)));
  EXPECT_EQ(right.BatchesStarted(), 6);
  EXPECT_EQ(wrong.BatchesStarted(), 0);
}

TEST(Client, PinsTheWeightsThatItMeetsFirst) {
  Loaded first({0});
  Loaded second({0, 1});
  Client client({.target = first.address});
  ASSERT_OK(Forward(client, Bytes(kRowBytes)));
  first.server.reset();
  second.Listen(first.address);
  EXPECT_THAT(Forward(client, Bytes(kRowBytes)),
              FailsWith(StatusCode::kFailedPrecondition, first.fingerprint()));
  EXPECT_THAT(client.GetModelInfo(), FailsWith(StatusCode::kFailedPrecondition, "weights"));
}

TEST(Client, NamesAFaultInItsOptions) {
  const Loaded replica;
  const auto fault = [&](ClientOptions options) {
    options.target = replica.address;
    return Client(options).GetModelInfo();
  };
  EXPECT_THAT(fault({.token = "a\nb"}), FailsWith(StatusCode::kInvalidArgument, "token"));
  EXPECT_THAT(fault({.tls = TlsOptions{.ca_file = "/absent"}}),
              FailsWith(StatusCode::kInvalidArgument, "/absent"));
  EXPECT_THAT(fault({.routes = {{{1}, replica.address}, {{1}, replica.address}}}),
              FailsWith(StatusCode::kInvalidArgument, "one route for layer 1"));
}

}  // namespace
}  // namespace glm_offload
