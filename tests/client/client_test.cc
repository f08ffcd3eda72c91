#include <atomic>

#include "absl/strings/str_cat.h"
#include "tests/server/replica_fixture.h"
#include "tests/status_matchers.h"

namespace glm_offload {
namespace {

using absl::StatusCode;

struct Loaded : Replica {
  explicit Loaded(const std::vector<int>& layers = {0}) : Replica(layers) { Load(); }
  const std::string& fingerprint() const { return state.engine()->info().weights_fingerprint(); }
};

std::string Both(const Replica& first, const Replica& second) {
  return absl::StrCat("ipv4:", first.address, ",", second.address);
}

DenseCall CallOf(const Bytes& bytes) {
  return {0, {std::ssize(bytes) / kRowBytes, kHidden}, DType::kF32};
}

void AwaitSharedMemory(Client& client) {
  Bytes row(kRowBytes);
  while (!client.ForwardDense(CallOf(row), row, absl::MakeSpan(row)).value().shared_memory) {
  }
}

// The three ways to one server.
enum class Way { kAlone, kStream, kSharedMemory };

class EachWay : public testing::TestWithParam<Way> {
 protected:
  void SetUp() override {
    if (GetParam() == Way::kAlone) return;
    // A client that starts later finds its fastest way later.
    for (int call = 0; call < 8; ++call) ASSERT_OK(Forward(client_, Bytes(kRowBytes)));
    Client later({.target = replica_.address});
    AwaitSharedMemory(later);
    replica_.self_check_batches += replica_.BatchesStarted();
  }

  Loaded replica_;
  Client client_{{.target = replica_.address, .shared_memory = GetParam() == Way::kSharedMemory}};
};

TEST_P(EachWay, GivesTheSameBitsAtEverySize) {
  for (const int64_t rows : {1L, 0L, 4096L, 4097L, 3L, 3 * kLimit / kRowBytes + 1}) {
    const auto [input, expected] = replica_.Example(rows);
    Bytes output(input.size());
    ASSERT_OK_AND_ASSIGN(const CallStats stats,
                         client_.ForwardDense(CallOf(input), input, absl::MakeSpan(output)));
    EXPECT_TRUE(output == expected) << rows;
    EXPECT_TRUE(GetParam() == Way::kSharedMemory || !stats.shared_memory);
  }
}

TEST_P(EachWay, ReturnsTheServersErrorAndGoesOn) {
  const auto [input, expected] = replica_.Example(2);
  EXPECT_THAT(Forward(client_, input, {.layer = 1}), FailsWith(StatusCode::kNotFound, "layer 1"));
  EXPECT_TRUE(Forward(client_, input).value() == expected);
}

TEST_P(EachWay, EndsACallThatIsCancelledOrLateAndNeverGetsItsReply) {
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

TEST_P(EachWay, FailsNoCallForAServerThatRestartedBetweenTwo) {
  const auto [input, expected] = replica_.Example(1);
  ASSERT_OK(Forward(client_, input));
  replica_.server.reset();
  replica_.Listen(replica_.address);
  EXPECT_TRUE(Forward(client_, input).value() == expected);
}

TEST_P(EachWay, ComputesInADeviceRegionAndGivesItBack) {
  const auto [input, expected] = replica_.Example(3);
  const int64_t size = std::ssize(input);
  ASSERT_OK_AND_ASSIGN(auto region, client_.OpenDeviceRegion(kLimit));
  ASSERT_OK(region->Write(0, input));
  EXPECT_THAT(client_.ForwardDense(CallOf(input), *region, 0, 8),
              FailsWith(StatusCode::kInvalidArgument, "offset"));
  ASSERT_OK_AND_ASSIGN(const CallStats stats,
                       client_.ForwardDense(CallOf(input), *region, 0, size));
  EXPECT_EQ(stats.shared_memory, GetParam() == Way::kSharedMemory);
  Bytes output(size);
  ASSERT_OK(region->Read(size, absl::MakeSpan(output)));
  EXPECT_TRUE(output == expected);

  EXPECT_THAT(client_.OpenDeviceRegion(1), FailsWith(StatusCode::kResourceExhausted, "no room"));
  region.reset();
  while (!client_.OpenDeviceRegion(kLimit).ok()) {
  }
}

TEST_P(EachWay, RunsAsynchronousCallsAtOnce) {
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

INSTANTIATE_TEST_SUITE_P(Client, EachWay,
                         testing::Values(Way::kAlone, Way::kStream, Way::kSharedMemory));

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

TEST(Client, LeavesSharedMemoryForAReplicaThatJoins) {
  const Loaded first;
  Replica second;
  Client client({.target = Both(first, second)});
  AwaitSharedMemory(client);
  second.Load();
  while (second.BatchesStarted() == 0) ASSERT_OK(Forward(client, Bytes(kRowBytes)));
  for (int call = 0; call < 20; ++call) ASSERT_OK(Forward(client, Bytes(kRowBytes)));
  EXPECT_EQ(second.BatchesStarted(), 11);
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
  AwaitSharedMemory(client);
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
