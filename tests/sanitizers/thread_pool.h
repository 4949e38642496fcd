// Plays the part of the threads that XLA lends to a custom call on the CPU.

#pragma once

#include <condition_variable>
#include <mutex>
#include <queue>
#include <thread>
#include <utility>
#include <vector>

namespace sanitizers {

class ThreadPool {
 public:
  static constexpr int kThreads = 4;

  ThreadPool() {
    for (int i = 0; i < kThreads; ++i) threads_.emplace_back([this] { Serve(); });
  }

  // An empty task ends a thread, once those before it have been taken.
  ~ThreadPool() {
    for (int i = 0; i < kThreads; ++i) Schedule(nullptr, nullptr);
  }

  void Schedule(void (*task)(void*), void* data) {
    std::lock_guard lock(mutex_);
    tasks_.emplace(task, data), ++scheduled_;
    has_task_.notify_one();
  }

  int scheduled() {
    std::lock_guard lock(mutex_);
    return scheduled_;
  }

 private:
  void Serve() {
    while (true) {
      std::unique_lock lock(mutex_);
      has_task_.wait(lock, [&] { return !tasks_.empty(); });
      auto [task, data] = tasks_.front();
      tasks_.pop();
      lock.unlock();
      if (!task) return;
      task(data);
    }
  }

  std::mutex mutex_;
  std::condition_variable has_task_;
  std::queue<std::pair<void (*)(void*), void*>> tasks_;
  int scheduled_ = 0;
  std::vector<std::jthread> threads_;  // It is last, so they are joined first.
};

}  // namespace sanitizers
