#include "server/base/task_queue.h"

#include <gtest/gtest.h>

#include "absl/synchronization/notification.h"

namespace kvkeep {
namespace {

TEST(TaskQueueTest, RejectsTasksWhenFullAndDropsQueuedTasksOnStop) {
  TaskQueue queue(/*max_threads=*/1, /*max_queued_tasks=*/1);
  absl::Notification started;
  ASSERT_TRUE(queue.SubmitTask([&] {
    started.Notify();
    EXPECT_FALSE(queue.SleepUnlessStopped(absl::Minutes(1)));
  }));
  started.WaitForNotification();
  const auto unexpected_task = [] { ADD_FAILURE() << "a task ran after Stop"; };
  EXPECT_TRUE(queue.SubmitTask(unexpected_task));
  EXPECT_FALSE(queue.SubmitTask(unexpected_task));
  queue.StopThreads();
  EXPECT_FALSE(queue.SubmitTask(unexpected_task));
}

}  // namespace
}  // namespace kvkeep
