#include "server/rpc/polling_thread_pool.h"

#include <gtest/gtest.h>

#include <future>
#include <thread>

#include "absl/synchronization/notification.h"

namespace kvkeep {
namespace {

TEST(PollingThreadPoolTest, MonitorReplacesBlockedPoller) {
  struct State {
    PollingThreadPool threads;
    std::atomic<int> poller_count = 0;
    absl::Notification poller_replaced;
    std::promise<bool> is_first_thread_still_poller;
  };
  static State& state = *new State;  // The pool's threads never exit.
  std::thread([] {
    state.threads.RunMonitor([] {
      if (++state.poller_count > 1) return state.poller_replaced.Notify();
      const uint32_t task_epoch = state.threads.BeginMonitoredTask();
      state.poller_replaced.WaitForNotificationWithTimeout(absl::Seconds(30));
      EXPECT_TRUE(state.threads.HasBlockedTask());
      state.is_first_thread_still_poller.set_value(state.threads.EndMonitoredTask(task_epoch));
    });
  }).detach();
  EXPECT_FALSE(state.is_first_thread_still_poller.get_future().get());
  EXPECT_FALSE(state.threads.HasBlockedTask());
}

}  // namespace
}  // namespace kvkeep
