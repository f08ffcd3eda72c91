#include "base/task_runner.h"

#include <utility>

namespace glm_offload {

TaskRunner::~TaskRunner() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
}

void TaskRunner::Add(std::function<void()> task) {
  std::unique_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  // While stopping, only a task can add one, and its own thread will find it.
  if (tasks_.size() > idle_threads_ && threads_.size() < max_threads_ && !stopping_) {
    threads_.emplace_back([this] { Work(); });
  }
  lock.unlock();
  changed_.notify_one();
}

void TaskRunner::Work() {
  std::unique_lock lock(mutex_);
  while (true) {
    ++idle_threads_;
    changed_.wait(lock, [&] { return !tasks_.empty() || stopping_; });
    --idle_threads_;
    if (tasks_.empty()) return;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
  }
}

}  // namespace glm_offload
