// Runs the iterations of a loop on worker threads, concurrently with the caller.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>

#include "server/base/task_queue.h"

namespace kvkeep {

// The destructor runs the iterations that no worker has claimed and waits for the others, so the
// loop completes even if no worker thread can start.
class ParallelLoop {
 public:
  // Calls `body(i)` for each i in [0, count). A thread claims `chunk_size` iterations at a time.
  ParallelLoop(TaskQueue& workers, int64_t count, int64_t chunk_size,
               std::function<void(int64_t)> body)
      : state_(std::make_shared<State>(count, chunk_size, std::move(body))) {
    const int64_t worker_count = std::min<int64_t>(workers.max_threads(), count / chunk_size);
    if (worker_count == 0) return;
    // The first worker submits the other tasks, so that the caller incurs only one wake-up.
    workers.SubmitTask([&workers, worker_count, state = state_] {
      for (int64_t i = 1; i < worker_count; ++i)
        workers.SubmitTask([state] { state->RunChunks(); });
      state->RunChunks();
    });
  }
  ParallelLoop(const ParallelLoop&) = delete;

  ~ParallelLoop() {
    state_->RunChunks();
    for (int64_t observed_count = 0; (observed_count = state_->finished_count) < state_->count;) {
      state_->finished_count.wait(observed_count);
    }
  }

 private:
  struct State {
    void RunChunks() {
      for (int64_t begin = 0; (begin = next_index.fetch_add(chunk_size)) < count;) {
        const int64_t end = std::min(begin + chunk_size, count);
        for (int64_t i = begin; i < end; ++i) body(i);
        const int64_t total = finished_count += end - begin;
        if (total == count) finished_count.notify_one();
      }
    }

    const int64_t count;
    const int64_t chunk_size;
    const std::function<void(int64_t)> body;
    std::atomic<int64_t> next_index = 0;
    std::atomic<int64_t> finished_count = 0;
  };

  const std::shared_ptr<State> state_;
};

}  // namespace kvkeep
