#include "absl/strings/str_cat.h"
#include "tests/client/faulty_link.h"
#include "tests/server/replica_fixture.h"
#include "tests/status_matchers.h"

namespace glm_offload {
namespace {

using absl::StatusCode;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

constexpr absl::Duration kForever = absl::InfiniteDuration();

struct Shard : TestReplica {
  explicit Shard(const std::vector<int>& layers, const std::function<void(Model&)>& change = {})
      : TestReplica(layers) {
    if (change) change(model);
    Load();
  }
  const std::string& fingerprint() const { return state.engine()->info().weights_fingerprint(); }
};

// Calls the shard's first layer.
void ExpectAnswerOf(const TestReplica& shard, Client& client) {
  const auto [input, expected] = shard.Example(2);
  const int64_t before = shard.BatchesStarted();
  ASSERT_OK_AND_ASSIGN(const Bytes output,
                       Forward(client, input, {.layer = shard.model.layers[0].index}));
  EXPECT_TRUE(output == expected);
  EXPECT_EQ(shard.BatchesStarted(), before + 1);
}

TEST(Shards, EachGetsItsLayersHoweverTheListIsWritten) {
  const Shard first({0});
  const Shard second({1, 2});
  for (const ClientOptions& options :
       {ClientOptions{.targets = {second.address, first.address}},
        ClientOptions{.target = absl::StrCat(" ", first.address, "\n\t", second.address, "\n")}}) {
    Client client(options);
    ExpectAnswerOf(first, client);
    ExpectAnswerOf(second, client);
    EXPECT_EQ(client.GetModelInfo(2).value().weights_fingerprint(), second.fingerprint());
    EXPECT_OK(client.GetWeightSample(2));
  }
}

TEST(Shards, AreDescribedAsAWholeWhoseFingerprintPinsEach) {
  const Shard first({2});
  const Shard second({0, 1});
  ClientOptions options{.targets = {first.address, second.address}};
  ASSERT_OK_AND_ASSIGN(const v1::ModelInfo info, Client(options).GetModelInfo());
  EXPECT_THAT(info.served_layers(), ElementsAre(0, 1, 2));
  EXPECT_EQ(info.weight_bytes(), 3 * first.state.engine()->info().weight_bytes());
  EXPECT_EQ(info.weights_fingerprint(), first.fingerprint() + "," + second.fingerprint());

  options.weights_fingerprint = info.weights_fingerprint();
  EXPECT_OK(Client(options).WaitReady());
  options.weights_fingerprint = "," + first.fingerprint();
  EXPECT_THAT(Client(options).WaitReady(kForever),
              FailsWith(StatusCode::kFailedPrecondition, second.address));
  options.weights_fingerprint = first.fingerprint();
  EXPECT_THAT(Client(options).WaitReady(), FailsWith(StatusCode::kInvalidArgument, "2, got 1"));
}

TEST(Shards, ALayerThatNoneHasIsNamedWithWhatEachHas) {
  const Shard first({0, 1});
  const Shard second({3});
  Client client({.targets = {first.address, second.address}});
  const std::string held = first.address + " has 0-1; " + second.address + " has 3";
  for (const int layer : {2, -1, 1 << 20}) {
    EXPECT_THAT(Forward(client, Bytes(kRowBytes), {.layer = layer}),
                FailsWith(StatusCode::kNotFound, absl::StrCat("layer ", layer, ": ", held)));
  }
  EXPECT_THAT(client.WaitReady(kForever, {5, 0, 4}),
              FailsWith(StatusCode::kNotFound, "the layers 4-5: " + held));
}

TEST(Shards, ASharedLayerGoesToTheFirstAndARouteComesBeforeBoth) {
  const Shard first({1});
  const Shard second({0, 1, 2});
  const Shard routed({2});
  Client client({.routes = {{{2}, routed.address}}, .targets = {first.address, second.address}});
  ASSERT_OK(client.WaitReady());
  for (const Shard* shard : {&first, &second, &routed}) ExpectAnswerOf(*shard, client);
}

TEST(Shards, ALayerStaysWhereItWentWhenAnEarlierShardArrives) {
  TestReplica late({0});
  const Shard early({0});
  Client client({.targets = {late.address, early.address}});
  ExpectAnswerOf(early, client);
  late.Load();
  ASSERT_OK(client.WaitReady());
  ExpectAnswerOf(early, client);
}

TEST(Shards, FromDifferentModelsAreRefusedByName) {
  const auto with_embeddings = [](Model& model) { model.embedding_sample = {1, 2}; };
  const Shard first({0}, with_embeddings);
  const std::pair<const char*, std::function<void(Model&)>> changes[] = {
      {"num_layers is 4 on the first and 5", [](Model& model) { model.spec.num_layers = 5; }},
      {"model_type", [](Model& model) { model.spec.model_type = "other"; }},
      {"synthetic", [](Model& model) { model.spec.synthetic = false; }},
      {"dense_layers", [](Model& model) { model.spec.dense_layers = {1}; }},
      {"norm_epsilon", [](Model& model) { model.spec.norm_epsilon = 1e-6F; }},
      {"embeddings",
       [](Model& model) {
         model.embedding_sample = {1, 2.05F};
       }},
      {"weights of layer 0", [](Model& model) { model.layers[0].index = 0; }}};
  for (const auto& [difference, change] : changes) {
    const Shard second({1}, change);
    Client client({.targets = {first.address, second.address}});
    const absl::Status status = client.WaitReady(kForever);
    EXPECT_THAT(status, FailsWith(StatusCode::kFailedPrecondition, difference));
    EXPECT_THAT(status.ToString(),
                HasSubstr(first.address + " (layers [0] of small) and " + second.address));
    EXPECT_EQ(Forward(client, Bytes(kRowBytes)).status(), status);
  }
}

TEST(Shards, MayNameTheModelDifferentlyAndLackItsEmbeddings) {
  const Shard first({0}, [](Model& model) { model.embedding_sample = {1, 2}; });
  const Shard second({0, 1}, [](Model& model) { model.spec.name = "/models/second"; });
  EXPECT_OK(Client({.targets = {first.address, second.address}}).WaitReady());
}

TEST(Shards, OneThatIsLoadingOrFrozenHoldsUpOnlyItsOwnLayers) {
  const Shard behind_link({0});
  FaultyLink link(behind_link.address);
  link.Freeze(true);
  TestReplica loading({1});
  const Shard ready({2});
  Client client({.timeout = kForever, .targets = {link.address(), loading.address, ready.address}});
  ExpectAnswerOf(ready, client);
  EXPECT_OK(client.WaitReady(kForever, {2}));

  const absl::Status late = client.WaitReady(absl::Milliseconds(50));
  EXPECT_THAT(late, FailsWith(StatusCode::kDeadlineExceeded, link.address() + ": it has not"));
  EXPECT_THAT(late.ToString(), HasSubstr(loading.address + ": "));

  link.Freeze(false);
  ExpectAnswerOf(behind_link, client);
  const absl::Status missing = Forward(client, Bytes(kRowBytes), {.layer = 1}).status();
  EXPECT_THAT(missing, FailsWith(StatusCode::kUnavailable, "layer 1; " + loading.address));
  EXPECT_THAT(missing.ToString(), Not(HasSubstr(ready.address)));
  loading.Load();
  ASSERT_OK(client.WaitReady());
  ExpectAnswerOf(loading, client);
}

TEST(WaitReady, ReturnsOnceTheLastShardOrRouteHasLoaded) {
  const Shard ready({0});
  for (const bool routed : {false, true}) {
    TestReplica loading({1});
    Client client(routed
                      ? ClientOptions{.target = ready.address, .routes = {{{1}, loading.address}}}
                      : ClientOptions{.targets = {ready.address, loading.address}});
    int checks = 0;
    EXPECT_OK(client.WaitReady(kForever, {}, [&] {
      if (++checks == 3) loading.Load();
      return false;
    }));
    EXPECT_GE(checks, 3);
  }
}

TEST(WaitReady, AsksAgainEachTimeAndCanBeCancelled) {
  Shard shard({0});
  Client client({.target = shard.address});
  ASSERT_OK(client.WaitReady());
  shard.server.reset();
  EXPECT_THAT(client.WaitReady(kForever, {}, [] { return true; }),
              FailsWith(StatusCode::kCancelled, "cancelled"));
}

TEST(WaitReady, DoesNotWaitOutAWrongTokenBehindAShardThatIsLoading) {
  const TestReplica loading({0});
  Shard guarded({1});
  guarded.server.reset();
  guarded.server_options.keyring = Keyring::WithToken("sesame").value();
  guarded.Listen("127.0.0.1:0");
  Client client({.token = "barley", .targets = {loading.address, guarded.address}});
  EXPECT_THAT(client.WaitReady(kForever), FailsWith(StatusCode::kUnauthenticated, guarded.address));
}

}  // namespace
}  // namespace glm_offload
