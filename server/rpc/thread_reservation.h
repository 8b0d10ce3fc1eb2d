// Starts idle threads to test whether the operating system's limits allow `thread_count` more
// threads.
#pragma once

#include <latch>
#include <thread>
#include <vector>

#include "kernels/base/thread.h"

namespace kvkeep {

class ThreadReservation {
 public:
  // Holds up to `thread_count` threads until it is destroyed.
  explicit ThreadReservation(size_t thread_count) : thread_count_(thread_count) {
    threads_.reserve(thread_count);
    while (!is_complete()) {
      absl::StatusOr<std::thread> thread = StartThread([this] { released_.wait(); });
      if (!thread.ok()) break;
      threads_.push_back(*std::move(thread));
    }
  }
  ~ThreadReservation() {
    released_.count_down();
    for (std::thread& thread : threads_) thread.join();
  }

  bool is_complete() const { return threads_.size() == thread_count_; }

 private:
  const size_t thread_count_;
  std::latch released_{1};
  std::vector<std::thread> threads_;
};

}  // namespace kvkeep
