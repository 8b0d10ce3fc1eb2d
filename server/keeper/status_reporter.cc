#include "server/keeper/status_reporter.h"

#include <utility>

#include "absl/time/clock.h"

namespace kvkeep {

bool StatusReporter::AddPage(const Fd& fd) {
  if (!fd.valid()) return false;
  absl::StatusOr<StatusPage> page = StatusPage::MapPage(fd);
  if (!page.ok()) return false;
  ++(*page)->heartbeat_count;
  const absl::MutexLock lock(&mutex_);
  DeviceWorkGuard::RegisterPage(*page);
  pages_.push_back(*std::move(page));
  return true;
}

void StatusReporter::SendHeartbeatAndSleep() {
  const absl::Time deadline = absl::Now() + kTickPeriod;
  const absl::MutexLock lock(&mutex_);
  size_t page_count = 0;
  const auto has_new_page = [&] {
    mutex_.AssertReaderHeld();
    return pages_.size() > page_count;
  };
  do {
    for (StatusPage& page : pages_) {
      page.LockLivenessMutex();
      ++page->heartbeat_count;
    }
    page_count = pages_.size();
  } while (mutex_.AwaitWithDeadline(absl::Condition(&has_new_page), deadline));
}

void StatusReporter::ReportStateFormat(int32_t version) {
  const absl::MutexLock lock(&mutex_);
  for (const StatusPage& page : pages_) page->state_format = version;
}

void StatusReporter::ReportFlushOutcome(FlushOutcome outcome) {
  const absl::MutexLock lock(&mutex_);
  for (const StatusPage& page : pages_) page->flush_outcome = outcome;
}

}  // namespace kvkeep
