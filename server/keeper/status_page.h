// Shared memory in which a server reports its heartbeat, the state format and the outcome of its
// last disk flush. The supervisor and the keeper each create one page for each server.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kernels/device/device.h"

namespace kvkeep {

// Timeouts are counted in ticks that the observer has processed, not in elapsed time. An observer
// that was itself suspended processes one tick when it resumes, so it detects no false hang.
inline constexpr absl::Duration kTickPeriod = absl::Seconds(1);
inline constexpr int kHangTimeoutTicks = 15;
// The number of ticks after which a terminated server's successor starts without waiting for the
// process to exit. A terminated process can persist, for example in uninterruptible disk I/O.
inline constexpr int kExitTimeoutTicks = 5;

enum class FlushOutcome : int32_t { kPending = 0, kComplete = 1, kFailed = 2 };

class StatusPage {
 public:
  // A running keeper is never upgraded, so fields may only be appended.
  struct Fields {
    std::atomic<uint64_t> heartbeat_count;
    std::atomic<int32_t> state_format;  // 0 until the server raises the format.
    std::atomic<FlushOutcome> flush_outcome;
    // The number of live DeviceWorkGuards.
    std::atomic<int32_t> device_work_count;
    // A robust mutex that the heartbeat thread locks and never unlocks. That thread ends only with
    // its process, and the kernel then marks the mutex, which is visible in any PID namespace.
    pthread_mutex_t liveness_mutex;
  };

  static absl::StatusOr<StatusPage> Create();
  static absl::StatusOr<StatusPage> MapPage(const Fd& fd);

  // The descriptor is valid only for a page that Create returned.
  const Fd& fd() const { return fd_; }
  Fields* operator->() const { return mapping_.as<Fields>(); }

  // Returns the number of consecutive ticks without a heartbeat. Must be called once for each tick.
  int CountMissedHeartbeats();
  // Returns true once the server has been terminated for kExitTimeoutTicks and left no GPU work, so
  // that it can no longer change any state in memory. Must be called once for each tick.
  bool CheckServerReplaceable();
  // Locks `liveness_mutex` for the rest of the calling thread's lifetime. Idempotent.
  void LockLivenessMutex();

 private:
  Fd fd_;
  DeviceResource mapping_;
  uint64_t last_heartbeat_count_ = 0;
  int missed_count_ = 0;
  int terminated_tick_count_ = 0;
  bool holds_liveness_mutex_ = false;
};

// Marks a period in which this process may have work queued on a GPU. Such work continues until the
// process has exited, so a server that terminates in this period is not replaced before then.
class DeviceWorkGuard {
 public:
  // Makes later guards update `page`, which must stay mapped. At most two pages may be registered.
  static void RegisterPage(const StatusPage& page);

  explicit DeviceWorkGuard(DeviceId device);
  DeviceWorkGuard(const DeviceWorkGuard&) = delete;
  ~DeviceWorkGuard();

 private:
  const bool is_counted_;
};

}  // namespace kvkeep
