// Transfers pages over one DataLink, between two pools with the same identity. Not thread-safe.
//
// Large pages of an unsharded, page-major CPU pool are transferred without a copy. Other pages pass
// through pinned staging buffers, so that GPU copies overlap with network I/O. Each batch of pages
// is followed by their checksums.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "server/memory/page_copier.h"
#include "server/peers/data_link.h"

namespace kvkeep {

struct OutgoingPage {
  PageId page = {};
  int32_t row_count = 0;  // Rows from index `row_count` on are sent as zeros.
};

// After an error, the link may access the pages until the lane is destroyed.
class PageLane {
 public:
  explicit PageLane(std::unique_ptr<DataLink> link) : link_(std::move(link)) {}

  // Returns the number of pages that are sent and verified together.
  static size_t ComputeBatchPageCount(const PoolPages& pool);

  DataLink& link() const { return *link_; }
  // Blocks until the receiver has acknowledged all `pages`.
  absl::Status SendPages(const PoolPages& pool, absl::Span<const OutgoingPage> pages,
                         CancelCheck is_cancelled);
  // The first `received_count` pages are complete, even after an error. Returns kDataLoss for a
  // checksum mismatch.
  absl::Status ReceivePages(const PoolPages& pool, absl::Span<const PageId> pages,
                            size_t& received_count, CancelCheck is_cancelled);

 private:
  // `staging_` and `checksums_` must outlive `link_`.
  DeviceResource staging_;
  std::vector<uint64_t> checksums_;
  std::unique_ptr<DataLink> link_;
};

}  // namespace kvkeep
