#include "client/cpp/transport/transport_pool.h"

#include "tests/server/replica_fixture.h"
#include "tests/status_matchers.h"

namespace glm_offload {
namespace {

// The server lends one transport's memory.
class Pool : public testing::Test, protected TestReplica {
 protected:
  Pool() {
    server_options.max_shared_bytes = kMiB;
    Listen("127.0.0.1:0");
    Load();
    const ClientOptions options;
    Credentials credentials{std::make_shared<TokenSource>()};
    EXPECT_OK(LoadCredentials(options, credentials));
    endpoint_ = std::make_shared<Endpoint>(address, "", options, credentials);
  }

  bool SharesMemory(TransportPool& pool) const {
    Bytes row(kRowBytes);
    Chunk chunk{RowRequest(1), row, absl::MakeSpan(row)};
    CallDeadline deadline(absl::InfiniteFuture());
    return pool.Send(endpoint_, chunk, deadline).value().shared_memory;
  }

  std::shared_ptr<Endpoint> endpoint_;
};

TEST_F(Pool, KeepsSharedMemoryForItsNextCall) {
  TransportPool first(absl::Hours(1));
  TransportPool second(absl::Hours(1));
  EXPECT_TRUE(SharesMemory(first));
  EXPECT_FALSE(SharesMemory(second));
  EXPECT_TRUE(SharesMemory(first));
}

// The loop ends only if the first pool expires its memory and the second its stream.
TEST_F(Pool, GivesIdleSharedMemoryBackToAPoolThatHadToDoWithout) {
  TransportPool idle(absl::Milliseconds(200));
  TransportPool busy(absl::Milliseconds(10));
  ASSERT_TRUE(SharesMemory(idle));
  while (!SharesMemory(busy)) {
  }
  EXPECT_FALSE(SharesMemory(idle));
}

}  // namespace
}  // namespace glm_offload
