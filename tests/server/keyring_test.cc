#include "engine/keyring.h"

#include <unistd.h>

#include <fstream>

#include "tests/status_matchers.h"

namespace glm_offload {
namespace {

TEST(Keyring, AdmitsOnlyTheWholeToken) {
  EXPECT_OK(Keyring::WithToken("").value()->CheckHeader(""));
  const std::shared_ptr<Keyring> keyring = Keyring::WithToken("secret").value();
  EXPECT_OK(keyring->CheckHeader("Bearer secret"));
  EXPECT_OK(keyring->CheckHeader("bearer secret"));
  for (const char* header :
       {"", "secret", "Bearer ", "Bearer secre", "Bearer secrets", "Bearer SECRET"}) {
    EXPECT_TRUE(absl::IsUnauthenticated(keyring->CheckHeader(header).status())) << header;
  }
}

TEST(Keyring, NeedsTheTicketEvenIfItAdmitsEveryone) {
  const std::shared_ptr<Keyring> keyring = Keyring::WithToken("").value();
  EXPECT_FALSE(keyring->CheckTicket("").ok());
  EXPECT_OK(keyring->CheckTicket(keyring->CheckToken("").value().ticket_secret));
}

class FollowedFile : public testing::Test {
 protected:
  ~FollowedFile() override { unlink(path_.c_str()); }

  const std::string& Write(const char* text) {
    std::ofstream(path_) << text;
    return path_;
  }

  const std::string path_ = testing::TempDir() + "tokens_" + std::to_string(getpid());
  const std::shared_ptr<Keyring> keyring_ = Keyring::FromFile(Write("a one\nb two\n")).value();
  const Credential two_ = keyring_->CheckToken("two").value();
};

TEST_F(FollowedFile, AdmitsANewTokenAtOnce) {
  Write("a one\nb two\nc three\n");
  EXPECT_EQ(keyring_->CheckToken("three").value().name, "c");
  EXPECT_FALSE(keyring_->CheckToken("c").ok());
}

TEST_F(FollowedFile, DoesNotTakeANameThatHasLostItsTokenForAToken) {
  Write("a one\nb \n");
  for (int reading = 0; reading < 2; ++reading) keyring_->Refresh();
  EXPECT_FALSE(keyring_->CheckToken("b").ok());
  EXPECT_OK(keyring_->CheckToken("two"));
}

TEST_F(FollowedFile, RevokesATokenAndItsTicketAtTheSecondReadingWithoutIt) {
  Write("a one\n");
  keyring_->Refresh();
  EXPECT_FALSE(two_.revoked.stop_requested());
  keyring_->Refresh();
  EXPECT_TRUE(two_.revoked.stop_requested());
  EXPECT_FALSE(keyring_->CheckToken("two").ok());
  EXPECT_FALSE(keyring_->CheckTicket(two_.ticket_secret).ok());
  EXPECT_FALSE(keyring_->CheckToken("one").value().revoked.stop_requested());
}

TEST_F(FollowedFile, KeepsATokenThroughHalfWrittenAndBadFilesAndANewName) {
  for (const char* text : {"a one\n", "b two\n", "a one\n", "", "", "x y z", "x y z", "c two"}) {
    Write(text);
    keyring_->Refresh();
  }
  EXPECT_FALSE(two_.revoked.stop_requested());
  EXPECT_EQ(keyring_->CheckTicket(two_.ticket_secret).value().name, "c");
}

}  // namespace
}  // namespace glm_offload
