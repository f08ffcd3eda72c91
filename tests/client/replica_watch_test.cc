#include "client/cpp/replica_watch.h"

#include <gtest/gtest.h>

namespace glm_offload {
namespace {

absl::Time At(int milliseconds) { return absl::FromUnixMillis(milliseconds); }

void Answer(ReplicaWatch& watch, int times, uint64_t replica, int milliseconds) {
  while (times-- > 0) watch.RecordAnswer(replica, At(milliseconds));
}

TEST(ReplicaWatch, NeedsBothTimeAndAnswers) {
  ReplicaWatch watch;
  Answer(watch, 7, 1, 0);
  EXPECT_FALSE(watch.MayBypass(At(100)));
  Answer(watch, 1, 1, 0);
  EXPECT_FALSE(watch.MayBypass(At(99)));
  EXPECT_TRUE(watch.MayBypass(At(100)));
}

TEST(ReplicaWatch, AsksTheBalancerOnceASecond) {
  ReplicaWatch watch;
  Answer(watch, 8, 1, 0);
  int asked = 0;
  for (int now = 100; now < 5500; ++now) asked += watch.MayBypass(At(now)) ? 0 : 1;
  EXPECT_EQ(asked, 5);
}

TEST(ReplicaWatch, IsSlowerToTrustAfterASecondReplica) {
  ReplicaWatch watch;
  Answer(watch, 8, 1, 0);
  EXPECT_FALSE(watch.RecordAnswer(2, At(1000)));
  Answer(watch, 63, 2, 1000);
  EXPECT_FALSE(watch.MayBypass(At(5999)));
  EXPECT_TRUE(watch.MayBypass(At(6000)));
}

}  // namespace
}  // namespace glm_offload
