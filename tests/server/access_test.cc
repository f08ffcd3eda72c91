#include "server/access.h"

#include "tests/status_matchers.h"

namespace glm_offload {
namespace {

TEST(Access, AdmitsOnlyTheWholeToken) {
  EXPECT_OK(CheckBearerToken("", ""));
  EXPECT_OK(CheckBearerToken("secret", "Bearer secret"));
  EXPECT_OK(CheckBearerToken("secret", "bearer secret"));
  for (const char* header :
       {"", "secret", "Bearer ", "Bearer secre", "Bearer secrets", "Bearer SECRET"}) {
    EXPECT_TRUE(absl::IsUnauthenticated(CheckBearerToken("secret", header))) << header;
  }
}

TEST(Access, KnowsLocalAddresses) {
  for (const char* address : {"unix:/run/a.sock", "unix:", "localhost:1", "127.0.0.1:1", "[::1]:1",
                              "ipv4:127.9.0.1:5", "ipv6:%5B::1%5D:5"}) {
    EXPECT_TRUE(IsLocalAddress(address)) << address;
  }
  for (const char* address :
       {"", ":1", "0.0.0.0:1", "[::]:1", "ipv4:192.0.2.1:5", "127.0.0.1.example.com:1",
        "localhost.example.com:1", "ipv6:[2001:db8::1]:5"}) {
    EXPECT_FALSE(IsLocalAddress(address)) << address;
  }
}

}  // namespace
}  // namespace glm_offload
