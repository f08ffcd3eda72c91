#include <unistd.h>

#include <fstream>
#include <latch>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "base/cpu_limit.h"
#include "base/flag_file.h"
#include "base/memory_limit.h"
#include "base/thread_pool.h"
#include "base/token_file.h"
#include "tests/status_matchers.h"

ABSL_FLAG(std::string, text, "", "");
ABSL_FLAG(bool, toggle, false, "");

namespace glm_offload {
namespace {

class WithFiles : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  std::string Write(const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text;
    return root_ / name;
  }

  std::filesystem::path root_ = testing::TempDir() + "base_test_" + std::to_string(getpid());
};

using CpuQuota = WithFiles;

TEST_F(CpuQuota, IsAbsentWithoutALimit) {
  Write("proc/self/cgroup", "0::/\n");
  Write("sys/fs/cgroup/cpu.max", "max 100000\n");
  EXPECT_EQ(CgroupCpuQuota(root_), std::nullopt);
}

TEST_F(CpuQuota, IsTheTightestAmongAncestorsInV2) {
  Write("proc/self/cgroup", "0::/pods/pod/box\n");
  Write("sys/fs/cgroup/pods/pod/cpu.max", "250000 100000\n");
  Write("sys/fs/cgroup/pods/pod/box/cpu.max", "400000 100000\n");
  EXPECT_EQ(CgroupCpuQuota(root_), 2.5);
}

TEST_F(CpuQuota, IsFoundAtTheMountOfAV1Container) {
  Write("proc/self/cgroup", "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n");
  Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "300000\n");
  Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(CgroupCpuQuota(root_), 3);
}

using MemoryLimit = WithFiles;

TEST_F(MemoryLimit, IsWhatTheKernelCallsAvailable) {
  EXPECT_EQ(AvailableSystemBytes(root_), std::nullopt);
  Write("proc/meminfo", "MemTotal:  900 kB\nMemFree:  10 kB\nMemAvailable:  500 kB\n");
  EXPECT_EQ(AvailableSystemBytes(root_), 512000);
}

TEST_F(MemoryLimit, IsTheTightestAmongAncestorsInV2WithPageCacheAsFree) {
  Write("proc/self/cgroup", "0::/pod/box\n");
  Write("sys/fs/cgroup/pod/box/memory.max", "max\n");
  EXPECT_EQ(AvailableCgroupBytes(root_), std::nullopt);
  Write("sys/fs/cgroup/pod/box/memory.max", "800\n");
  Write("sys/fs/cgroup/pod/memory.max", "1000\n");
  Write("sys/fs/cgroup/pod/memory.current", "990\n");
  Write("sys/fs/cgroup/pod/memory.stat",
        "file 700\nshmem 200\ninactive_file 400\nactive_file 100\n");
  EXPECT_EQ(AvailableCgroupBytes(root_), 510);
  Write("sys/fs/cgroup/pod/box/memory.current", "801\n");
  EXPECT_EQ(AvailableCgroupBytes(root_), 0);
}

TEST_F(MemoryLimit, IsFoundAtTheMountOfAV1Container) {
  Write("proc/self/cgroup", "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n");
  Write("sys/fs/cgroup/memory/memory.usage_in_bytes", "900\n");
  Write("sys/fs/cgroup/memory/memory.stat",
        "active_file 1\ntotal_inactive_file 300\ntotal_active_file 50\n");
  EXPECT_EQ(AvailableCgroupBytes(root_), 450);
}

using TokenFile = WithFiles;

TEST_F(TokenFile, ReadsTheSameHoweverItWasSaved) {
  for (const char* text :
       {"s3cret", "s3cret\n", "s3cret\r\n", "s3cret\r", "\xEF\xBB\xBF s3cret \n\n"}) {
    EXPECT_EQ(ReadTokenFile(Write("token", text)).value().at(0).secret, "s3cret");
  }
  EXPECT_EQ(ReadTokenFile(Write("token", "#a!\n")).value().at(0).secret, "#a!");
}

TEST_F(TokenFile, HoldsNamesAndComments) {
  const std::vector<Token> expected = {{"café", "one"}, {"line 5", "two"}};
  for (const char* text : {"# Front ends\ncafé one\n\n#old zero\ntwo",
                           "#\r\n café\tone \r\n\r\n #zero\r\n\xEF\xBB\xBFtwo\r\n"}) {
    EXPECT_TRUE(ReadTokenFile(Write("token", text)).value() == expected) << text;
  }
}

TEST_F(TokenFile, RefusesWhatCannotBeAHeaderValue) {
  for (const auto& [text, words] : std::vector<std::pair<std::string, const char*>>{
           {{"\xFF\xFEs\0", 4}, "saved as UTF-8"},
           {"\n", "to hold one token or more"},
           {"# Only this\n", "to hold one token or more"},
           {"a\nb c d", "line 2 of"},
           {"secret #old", "a comment takes a whole line"},
           {std::string(5000, 'a'), "up to 4096"}}) {
    EXPECT_THAT(ReadTokenFile(Write("token", text)),
                FailsWith(absl::StatusCode::kInvalidArgument, words));
  }
  EXPECT_THAT(ReadTokenFile(root_ / "absent"), FailsWith(absl::StatusCode::kNotFound, "absent"));
}

class FlagFile : public WithFiles {
 protected:
  using Arguments = std::vector<std::string>;

  // Links Abseil's parser, which defines --flagfile.
  static void SetUpTestSuite() {
    char program[] = "test";
    char* arguments[] = {program};
    absl::ParseCommandLine(1, arguments);
  }

  absl::StatusOr<Arguments> Expand(const std::string& text) {
    return ExpandFlagFiles({"--flagfile", Write("flags", text)});
  }
};

TEST_F(FlagFile, EndsACommentAtEveryKindOfLineBreak) {
  for (const char* end : {"\n", "\r\n", "\r", "\r\r\n", "\f", "\u0085", "\u2028"}) {
    EXPECT_EQ(Expand(std::string("# Settings") + end + "--text=a" + end + "--toggle").value(),
              Arguments({"--text=a", "--toggle"}));
  }
}

TEST_F(FlagFile, KeepsSpacesAndWhateverIsQuoted) {
  EXPECT_EQ(Expand("--text /a - b#1\n--text = '/run #2 --toggle'\n--text=\n--notoggle").value(),
            Arguments({"--text=/a - b#1", "--text=/run #2 --toggle", "--text=", "--notoggle"}));
  EXPECT_EQ(Expand("# --text=off for now\n").value(), Arguments());
}

TEST_F(FlagFile, RefusesWhatWouldLoseAFlag) {
  const std::pair<std::string, std::string> cases[] = {
      {"# Ours\r\n--text\r\n--toggle", "a value for --text on line 2"},
      {"--text=a --toggle", "one flag and nothing after it"},
      {"--text=a -toggle", "one flag and nothing after it"},
      {"--text --toggle", "one flag and nothing after it"},
      {"\n", "is empty"},
      {"--text='a' --text='b'", "one flag and nothing after it"},
      {"--text=a # Why", "one flag and nothing after it"},
      {"--text=a \\\n--toggle", "one flag and nothing after it"},
      {"--\n--toggle", "--name=value in UTF-8 on line 1"},
      {"# Settings --text=a --toggle\n", "restore its line breaks"},
      {"# Settings\\n--toggle\n", "restore its line breaks"},
      {{"#\0-\0", 4}, "save it as UTF-8"},
  };
  for (const auto& [text, message] : cases) {
    EXPECT_THAT(Expand(text), FailsWith(absl::StatusCode::kInvalidArgument, message)) << text;
  }
}

TEST_F(FlagFile, DoesNotBecomeTheValueOfAnEarlierArgument) {
  const std::string flag_file = "--flagfile=" + Write("flags", "--toggle");
  EXPECT_THAT(ExpandFlagFiles({"--text", flag_file}),
              FailsWith(absl::StatusCode::kInvalidArgument, "a value for --text"));
  EXPECT_EQ(ExpandFlagFiles({"--text", "-1", flag_file, "--", "--text"}).value(),
            Arguments({"--text=-1", "--toggle", "--", "--text"}));
}

TEST_F(FlagFile, MayNameAnotherButNotItself) {
  EXPECT_EQ(Expand("-flagfile=" + Write("inner", "# Inner\r--toggle\r") + "\n--text=a").value(),
            Arguments({"--toggle", "--text=a"}));
  EXPECT_THAT(Expand("--flagfile=" + (root_ / "flags").string()),
              FailsWith(absl::StatusCode::kInvalidArgument, "does it name itself"));
}

TEST(ThreadPool, RunsEachTaskOnceInEveryLoop) {
  ThreadPool pool(3);
  for (int tasks = 0; tasks < 100; ++tasks) {
    std::vector<int> runs(tasks);
    pool.ForEach(tasks, [&](int64_t task, int) { ++runs[task]; });
    ASSERT_EQ(runs, std::vector<int>(tasks, 1));
  }
}

TEST(ThreadPool, GivesConcurrentTasksDifferentThreadNumbers) {
  ThreadPool pool(3);
  std::latch together(3);
  std::vector<int> threads(3);
  pool.ForEach(3, [&](int64_t task, int thread) {
    threads[task] = thread;
    together.arrive_and_wait();
  });
  EXPECT_THAT(threads, testing::UnorderedElementsAre(0, 1, 2));
}

TEST(ThreadPool, StopsAtTheFirstError) {
  ThreadPool pool(1);
  int runs = 0;
  const auto third_fails = [&](int64_t, int) {
    return ++runs == 3 ? absl::DataLossError("third") : absl::OkStatus();
  };
  EXPECT_THAT(pool.TryForEach(10, third_fails), FailsWith(absl::StatusCode::kDataLoss, "third"));
  EXPECT_EQ(runs, 3);
}

}  // namespace
}  // namespace glm_offload
