#include "server/registry/for_each_pool.h"

#include <utility>

#include "absl/synchronization/mutex.h"
#include "kernels/base/thread.h"

namespace kvkeep {
namespace {

// The duration after which a call of `visit` is treated as blocked.
constexpr absl::Duration kBlockedVisitTime = absl::Milliseconds(10);

}  // namespace

void ForEachPool(const std::vector<std::shared_ptr<Pool>>& pools,
                 absl::FunctionRef<void(Pool&)> visit) {
  absl::Mutex mutex;
  size_t next_index = 0;  // Guarded by `mutex`.
  const auto visit_remaining = [&] {
    while (true) {
      mutex.Lock();
      const size_t index = next_index++;
      mutex.Unlock();
      if (index >= pools.size()) return;
      visit(*pools[index]);
    }
  };
  std::vector<std::thread> threads;
  {
    const absl::MutexLock lock(&mutex);
    const auto all_started = [&] { return next_index >= pools.size(); };
    // The calling thread visits the last pool itself, because blocking on the last pool delays no
    // other pool.
    while (next_index + 1 < pools.size()) {
      absl::StatusOr<std::thread> thread = StartThread(visit_remaining);
      if (!thread.ok()) break;
      threads.push_back(*std::move(thread));
      for (size_t seen_index = SIZE_MAX; std::exchange(seen_index, next_index) != next_index;) {
        if (mutex.AwaitWithTimeout(absl::Condition(&all_started), kBlockedVisitTime)) break;
      }
    }
  }
  visit_remaining();
  for (std::thread& thread : threads) thread.join();
}

}  // namespace kvkeep
