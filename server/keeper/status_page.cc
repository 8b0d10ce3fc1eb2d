#include "server/keeper/status_page.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <utility>

#include "kernels/base/status_macros.h"
#include "server/base/log.h"

namespace kvkeep {
namespace {

// The `device_work_count` of each page that this server reports to, or null.
std::array<std::atomic<std::atomic<int32_t>*>, 2> device_work_counters;
std::atomic<size_t> device_work_counter_count = 0;

void AddToDeviceWorkCount(int32_t delta) {
  for (const auto& entry : device_work_counters) {
    if (std::atomic<int32_t>* const counter = entry) *counter += delta;
  }
}

}  // namespace

void DeviceWorkGuard::RegisterPage(const StatusPage& page) {
  device_work_counters.at(device_work_counter_count++) = &page->device_work_count;
}

DeviceWorkGuard::DeviceWorkGuard(DeviceId device) : is_counted_(device.is_cuda()) {
  if (is_counted_) AddToDeviceWorkCount(1);
}

DeviceWorkGuard::~DeviceWorkGuard() {
  if (is_counted_) AddToDeviceWorkCount(-1);
}

absl::StatusOr<StatusPage> StatusPage::Create() {
  Fd fd(memfd_create("server-status", MFD_CLOEXEC));
  if (!fd.valid() || ftruncate(fd.get(), GetCpuDevice().chunk_granularity()) != 0) {
    return MakeErrnoError("creating the server's status page");
  }
  KVKEEP_ASSIGN_OR_RETURN(StatusPage page, MapPage(fd));
  page.fd_ = std::move(fd);
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&page->liveness_mutex, &attributes);
  pthread_mutexattr_destroy(&attributes);
  return page;
}

absl::StatusOr<StatusPage> StatusPage::MapPage(const Fd& fd) {
  const int64_t bytes = GetCpuDevice().chunk_granularity();
  StatusPage page;
  KVKEEP_ASSIGN_OR_RETURN(page.mapping_, GetCpuDevice().MapChunks({&fd, 1}, bytes, bytes));
  return page;
}

int StatusPage::CountMissedHeartbeats() {
  const uint64_t count = (*this)->heartbeat_count;
  missed_count_ = std::exchange(last_heartbeat_count_, count) == count ? missed_count_ + 1 : 0;
  return missed_count_;
}

bool StatusPage::CheckServerReplaceable() {
  if (terminated_tick_count_ == 0) {
    const int result = pthread_mutex_trylock(&(*this)->liveness_mutex);
    if (result == 0 || result == EOWNERDEAD) pthread_mutex_unlock(&(*this)->liveness_mutex);
    if (result != EOWNERDEAD) return false;
  }
  const int32_t device_work_count = (*this)->device_work_count;
  if (++terminated_tick_count_ == kExitTimeoutTicks && device_work_count != 0) {
    LogWarning(
        "the server terminated with %d GPU operations in flight; its successor must wait until its "
        "process has exited",
        device_work_count);
  }
  return terminated_tick_count_ >= kExitTimeoutTicks && device_work_count == 0;
}

void StatusPage::LockLivenessMutex() {
  if (holds_liveness_mutex_) return;
  holds_liveness_mutex_ = pthread_mutex_trylock(&(*this)->liveness_mutex) == 0;
}

}  // namespace kvkeep
