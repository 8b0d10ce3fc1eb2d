// The storage of a tier: numbered slots of one page each, and a table with one entry for each slot.
#pragma once

#include <atomic>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kvkeep/v1/pool.pb.h"
#include "server/base/timed_wait.h"
#include "server/cache/base/page_key.h"

namespace kvkeep {

// A persistent record, little-endian. docs/design/formats.md describes the format.
struct SlotEntry {
  PageKey key;
  ScopeTag scope = {};
  // The checksum of the slot's bytes. It is 0 in a host tier of state format 2.
  uint64_t checksum = 0;
  // The checksum of the fields above, the slot index and the pool's identity. 0 marks an invalid
  // entry.
  uint64_t entry_checksum = 0;
  uint64_t last_use_stamp = 0;  // A higher value means a more recent use.
};

static_assert(sizeof(SlotEntry) == 64);

// One copy between a slot and a pool page.
struct SlotCopy {
  int32_t slot = 0;  // The zero-based slot index.
  PageId page = {};
  uint64_t checksum_seed = 0;  // Derived from the page's key and scope.
  uint64_t checksum = 0;       // WriteSlots sets it, and ReadSlots verifies it.
  bool is_copied = false;
  bool is_corrupt = false;  // True if the slot was read and is unusable; false after a timeout.
};

// Returns the XXH3 hash of a page's `bytes`, using the widest vector instructions of the CPU.
uint64_t ComputePageChecksum(const SlotCopy& copy, const char* bytes, int64_t page_bytes);

// Any thread may call ReadSlots, InterruptWaits and FillStatus. Only the tier's writer thread calls
// the other methods. Every disk wait has a timeout, and no method accesses pool pages after it
// returns.
class StorageBackend {
 public:
  virtual ~StorageBackend() = default;

  virtual absl::Span<SlotEntry> slot_table() = 0;
  // Returns the preferred number of pages for one WriteSlots call.
  virtual int32_t batch_page_count() const = 0;

  // WriteSlots and ReadSlots set `is_copied` for each copy that succeeded, and return the first
  // error. While `waiter_count` is 0, WriteSlots limits its rate in favor of the GPU's other users.
  virtual absl::Status WriteSlots(absl::Span<SlotCopy> copies,
                                  const std::atomic<int>& waiter_count) = 0;
  virtual absl::Status ReadSlots(absl::Span<SlotCopy> copies, CancelCheck is_cancelled) = 0;
  // Zeroes the bytes of `slots`, which are in ascending order.
  virtual absl::Status DiscardSlots(absl::Span<const int32_t> slots) = 0;

  // MarkEntryChanged, WriteChangedEntries, SyncStorage and CheckFilesLinked are needed only by a
  // backend whose slot table caches a file.
  virtual void MarkEntryChanged(int32_t /*slot*/) {}
  virtual absl::Status WriteChangedEntries() { return absl::OkStatus(); }
  // Makes the written pages, the discards and the changed entries durable. Then records that every
  // drop up to `drop_epoch` has been applied.
  virtual absl::Status SyncStorage(uint64_t /*drop_epoch*/) { return absl::OkStatus(); }
  // Returns an error if the files have been unlinked, so that the next daemon would not find them.
  virtual absl::Status CheckFilesLinked() { return absl::OkStatus(); }

  // Makes current and future waits for writes return kCancelled.
  virtual void InterruptWaits() {}
  virtual void FillStatus(v1::TierStatus& status) const = 0;
};

}  // namespace kvkeep
