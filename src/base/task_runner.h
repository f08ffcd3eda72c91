#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace glm_offload {

// Runs tasks that block, on threads that it starts as needed and keeps. Thread-safe.
class TaskRunner {
 public:
  explicit TaskRunner(size_t max_threads) : max_threads_(max_threads) {}
  // Waits for every task, and for those that they add.
  ~TaskRunner();

  void Add(std::function<void()> task);

 private:
  void Work();

  const size_t max_threads_;
  std::mutex mutex_;  // Guards all below.
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  size_t idle_threads_ = 0;
  bool stopping_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace glm_offload
