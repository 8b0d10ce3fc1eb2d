// The shared memory through which page leases divide an opaque pool after its daemon has exited or
// deleted it. client/cpp/takeover_allocator.h describes the protocol.
//
// The table's file also has open file description (OFD) locks, which show who can still access the
// pool. The daemon's description locks byte 0, and the keeper shares it across server restarts.
// Each attached worker locks a byte that is derived from its id.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/base/fd.h"
#include "kernels/device/device.h"

namespace kvkeep {

// Thread-safe. The file is sparse. The daemon writes only the first two fields of the header, and
// the leases write the rest, only during a takeover.
class TakeoverTable {
 public:
  static constexpr uint32_t kMaxMembers = 64;  // One bit of a holder mask for each member.
  static constexpr uint32_t kMaxMemberWorkers = 256;

  // The record of one lease, which only that lease writes.
  struct Member {
    uint64_t worker_ids[kMaxMemberWorkers];
    // Nonzero once `worker_ids` is valid, and the holder masks cover every page that those workers
    // can access.
    std::atomic<uint32_t> worker_count;
    // The number of distinct pages that the lease references, and its guaranteed minimum.
    std::atomic<int32_t> page_count;
    std::atomic<int32_t> min_pages;
    std::atomic<uint64_t> minimum_time;  // The value of Header::clock when `min_pages` was set.
  };

  struct Header {
    // Every worker maps pages 1 to `usable_page_count`.
    std::atomic<int32_t> usable_page_count;
    std::atomic<uint32_t> drop_count;    // Incremented after each drop of a scope or of the index.
    std::atomic<uint32_t> member_count;  // It can exceed kMaxMembers.
    std::atomic<uint64_t> clock;
    Member members[kMaxMembers];
  };

  // Creates the table of a pool with `page_count` pages, including page 0, and takes the daemon's
  // lock.
  static absl::StatusOr<TakeoverTable> Create(int32_t page_count);
  // Maps an existing table. Returns kDataLoss if `file` is too small for `page_count` pages.
  static absl::StatusOr<TakeoverTable> Map(Fd file, int32_t page_count);
  // Takes the lock of `worker_id`, which lasts until `file`, a result of OpenForClient, is closed.
  static absl::Status LockWorker(const Fd& file, uint64_t worker_id);

  const Fd& file() const { return file_; }
  Header& header() const { return *mapping_.as<Header>(); }
  // For each page, the mask of the members whose workers can access it.
  absl::Span<std::atomic<uint64_t>> holder_masks() const;

  // Opens the file with a new description, which has no locks.
  absl::StatusOr<Fd> OpenForClient() const;

  // The following methods see the locks of all descriptions except that of file(). If a query
  // fails, they report that the lock is held.
  bool IsDaemonAttached() const;
  bool IsWorkerAttached(uint64_t worker_id) const;
  // Returns whether any worker other than `worker_ids` is attached.
  bool HasOtherWorkers(std::vector<uint64_t> worker_ids) const;

 private:
  TakeoverTable(Fd file, DeviceResource mapping, int32_t page_count)
      : file_(std::move(file)), mapping_(std::move(mapping)), page_count_(page_count) {}

  Fd file_;
  DeviceResource mapping_;
  int32_t page_count_;
};

}  // namespace kvkeep
