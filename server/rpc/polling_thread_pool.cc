#include "server/rpc/polling_thread_pool.h"

#include "absl/time/clock.h"
#include "kernels/base/thread.h"

namespace kvkeep {
namespace {

constexpr absl::Duration kMonitorPeriod = absl::Milliseconds(5);
// The number of periods without a task after which the monitor sleeps, so that an idle daemon uses
// no CPU.
constexpr int kIdlePeriodsBeforeSleep = 200;
// Spare threads start in advance and never exit, so that handoffs work at the thread limit.
constexpr int kSpareThreadCount = 3;
constexpr absl::Duration kIdleThreadTimeout = absl::Seconds(10);

}  // namespace

void PollingThreadPool::RunMonitor(std::function<void()> poll) {
  poll_ = std::move(poll);
  {
    const absl::MutexLock lock(&mutex_);
    for (int index = 0; index <= kSpareThreadCount; ++index) StartIdleThread().IgnoreError();
  }
  while (!HandOffPolling().ok()) absl::SleepFor(kMonitorPeriod);
  for (int idle_periods = 0;;) {
    const uint32_t previous_epoch = task_epoch_;
    absl::SleepFor(kMonitorPeriod);
    if (task_epoch_ != previous_epoch) {
      idle_periods = 0;
    } else if (previous_epoch % 2 == 1) {
      ReplaceBlockedPoller(previous_epoch);
    } else if (++idle_periods >= kIdlePeriodsBeforeSleep) {
      task_epoch_.wait(previous_epoch);
      idle_periods = 0;
    }
  }
}

absl::Status PollingThreadPool::HandOffPolling() {
  const absl::MutexLock lock(&mutex_);
  if (idle_count_ == 0) KVKEEP_RETURN_IF_ERROR(StartIdleThread());
  WakeIdleThread();
  return absl::OkStatus();
}

uint32_t PollingThreadPool::BeginMonitoredTask() {
  const uint32_t task_epoch = ++task_epoch_;
  task_epoch_.notify_one();
  return task_epoch;
}

bool PollingThreadPool::EndMonitoredTask(uint32_t task_epoch) {
  if (task_epoch_.compare_exchange_strong(task_epoch, task_epoch + 1)) return true;
  --blocked_count_;
  return false;
}

void PollingThreadPool::ReplaceBlockedPoller(uint32_t task_epoch) {
  const absl::MutexLock lock(&mutex_);
  if (idle_count_ == 0 && !StartIdleThread().ok()) return;
  if (!task_epoch_.compare_exchange_strong(task_epoch, task_epoch + 1)) return;
  ++blocked_count_;
  WakeIdleThread();
}

absl::Status PollingThreadPool::StartIdleThread() {
  KVKEEP_ASSIGN_OR_RETURN(std::thread thread, StartThread([this] { RunPollingThread(); }));
  thread.detach();
  ++idle_count_;
  return absl::OkStatus();
}

void PollingThreadPool::WakeIdleThread() {
  is_poller_needed_ = true;
  poller_needed_signal_.Signal();
}

void PollingThreadPool::RunPollingThread() {
  const absl::MutexLock lock(&mutex_);
  while (true) {
    while (!is_poller_needed_) {
      if (idle_count_ <= kSpareThreadCount) {
        poller_needed_signal_.Wait(&mutex_);
      } else if (poller_needed_signal_.WaitWithTimeout(&mutex_, kIdleThreadTimeout) &&
                 !is_poller_needed_ && idle_count_ > kSpareThreadCount) {
        --idle_count_;
        return;
      }
    }
    is_poller_needed_ = false;
    --idle_count_;
    mutex_.Unlock();
    poll_();
    mutex_.Lock();
    ++idle_count_;
  }
}

}  // namespace kvkeep
