#include "server/peers/page_lane.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/base/status_macros.h"
#include "server/cache/base/page_array.h"

namespace kvkeep {
namespace {

// Both ends must split a transfer into the same messages, so changing kLaneBatchBytes or
// kMinMessageBytes requires a new protocol version.
constexpr int64_t kLaneBatchBytes = 2 << 20;
constexpr int64_t kMinMessageBytes = 256 << 10;

constexpr size_t kInFlightBatchCount = 3;

// Zeroes the rows of `page` from `first_row` on. `page` has the host layout of PageCopier.
void ZeroTrailingRows(int32_t first_row, const PoolPages& pool, char* page) {
  const PoolGeometry& geometry = pool.geometry;
  const int64_t head_count = geometry.layout == Layout::kPageMajorHnd ? 1 : geometry.kv_heads;
  const int64_t row_bytes = head_count * geometry.head_dim * GetElementBytes(geometry.dtype);
  for (int64_t offset = 0; offset < pool.page_bytes(); offset += geometry.page_tokens * row_bytes) {
    std::memset(page + offset + first_row * row_bytes, 0,
                (geometry.page_tokens - first_row) * row_bytes);
  }
}

// Runs one transfer as a pipeline of batches, which reuse kInFlightBatchCount staging buffers.
class BatchPipeline {
 public:
  BatchPipeline(const PoolPages& pool, PageCopier copier, DataLink& link, DeviceResource& staging,
                std::vector<uint64_t>& checksums)
      : pool_(pool), copier_(std::move(copier)), link_(link), staging_(staging) {
    checksums.resize(batches_.size() * batch_page_count_);
    for (size_t i = 0; i < batches_.size(); ++i) {
      batches_[i].checksums = &checksums[i * batch_page_count_];
    }
  }

  absl::Status SendPages(absl::Span<const OutgoingPage> pages, CancelCheck is_cancelled) {
    for (size_t batch_index = 0; batch_index * batch_page_count_ < pages.size(); ++batch_index) {
      const absl::Span<const OutgoingPage> batch_pages =
          pages.subspan(batch_index * batch_page_count_, batch_page_count_);
      Batch& batch = batches_[batch_index % kInFlightBatchCount];
      KVKEEP_RETURN_IF_ERROR(link_.WaitForMessage(batch.last_message_id, is_cancelled));
      std::vector<PageId> ids;
      for (const OutgoingPage& page : batch_pages) ids.push_back(page.page);
      const auto is_partial = [&](const OutgoingPage& page) {
        return page.row_count < pool_.geometry.page_tokens;
      };
      const bool is_staged = !is_zero_copy_ || std::ranges::any_of(batch_pages, is_partial);
      KVKEEP_RETURN_IF_ERROR(AssignBuffers(ids, is_staged, batch));
      if (is_staged) KVKEEP_RETURN_IF_ERROR(copier_.CopyPagesToHost(batch.pages));
      for (size_t i = 0; i < batch_pages.size(); ++i) {
        if (is_partial(batch_pages[i])) {
          ZeroTrailingRows(batch_pages[i].row_count, pool_, batch.pages[i].host_address);
        }
        batch.checksums[i] = ComputeChecksum(batch.pages[i], batch_index * batch_page_count_ + i);
      }
      KVKEEP_RETURN_IF_ERROR(StartMessages(&DataLink::StartSend, batch));
    }
    KVKEEP_ASSIGN_OR_RETURN(const int64_t acknowledgement_id, link_.StartReceive({}));
    return link_.WaitForMessage(acknowledgement_id, is_cancelled);
  }

  absl::Status ReceivePages(absl::Span<const PageId> pages, size_t& received_count,
                            CancelCheck is_cancelled) {
    for (size_t batch_index = 0; received_count < pages.size(); ++batch_index) {
      Batch& batch = batches_[batch_index % kInFlightBatchCount];
      if (batch_index >= kInFlightBatchCount) {
        KVKEEP_RETURN_IF_ERROR(link_.WaitForMessage(batch.last_message_id, is_cancelled));
        KVKEEP_RETURN_IF_ERROR(VerifyChecksums(batch, received_count));
        if (!is_zero_copy_) KVKEEP_RETURN_IF_ERROR(copier_.CopyPagesFromHost(batch.pages));
        received_count += batch.pages.size();
      }
      if (batch_index * batch_page_count_ >= pages.size()) continue;
      KVKEEP_RETURN_IF_ERROR(
          AssignBuffers(pages.subspan(batch_index * batch_page_count_, batch_page_count_),
                        !is_zero_copy_, batch));
      KVKEEP_RETURN_IF_ERROR(StartMessages(&DataLink::StartReceive, batch));
    }
    KVKEEP_ASSIGN_OR_RETURN(const int64_t acknowledgement_id, link_.StartSend({}));
    return link_.WaitForMessage(acknowledgement_id, is_cancelled);
  }

 private:
  struct Batch {
    std::vector<PageCopier::HostCopy> pages;  // Each page and its network buffer.
    uint64_t* checksums = nullptr;            // One checksum for each of `pages`.
    int64_t last_message_id = 0;
  };

  // The seed is the page's `index` in the lane's transfer, so a reordered page fails verification.
  uint64_t ComputeChecksum(const PageCopier::HostCopy& page, size_t index) const {
    return XXH3_64bits_withSeed(page.host_address, page_bytes_, index);
  }

  absl::Status VerifyChecksums(const Batch& batch, size_t first_index) const {
    for (size_t i = 0; i < batch.pages.size(); ++i) {
      if (ComputeChecksum(batch.pages[i], first_index + i) != batch.checksums[i]) {
        return absl::DataLossError(absl::StrFormat(
            "page %d of a lane was corrupted in transit: its checksum does not match",
            first_index + i));
      }
    }
    return absl::OkStatus();
  }

  absl::Status AssignBuffers(absl::Span<const PageId> pages, bool is_staged, Batch& batch) {
    const int64_t batch_bytes = batch_page_count_ * page_bytes_;
    if (is_staged && staging_.bytes() < std::ssize(batches_) * batch_bytes) {
      KVKEEP_ASSIGN_OR_RETURN(
          staging_,
          pool_.AllocateStaging(std::ssize(batches_) * std::max(batch_bytes, kLaneBatchBytes)));
    }
    batch.pages.clear();
    for (const PageId page : pages) {
      batch.pages.push_back(
          {page, is_staged ? staging_.as<char>() + (&batch - batches_.data()) * batch_bytes +
                                 std::ssize(batch.pages) * page_bytes_
                           : pool_.shards[0].base + ToPageNumber(page) * page_bytes_});
    }
    return absl::OkStatus();
  }

  // Starts one message for each page, or one for the whole batch if pages are small, and then one
  // for the checksums.
  template <typename SendOrReceive>
  absl::Status StartMessages(SendOrReceive start_message, Batch& batch) {
    const size_t pages_per_message = page_bytes_ < kMinMessageBytes ? batch.pages.size() : 1;
    for (size_t i = 0; i < batch.pages.size(); i += pages_per_message) {
      KVKEEP_RETURN_IF_ERROR(
          (link_.*start_message)({batch.pages[i].host_address, pages_per_message * page_bytes_})
              .status());
    }
    const absl::Span<char> checksums(reinterpret_cast<char*>(batch.checksums),
                                     batch.pages.size() * sizeof(uint64_t));
    KVKEEP_ASSIGN_OR_RETURN(batch.last_message_id, (link_.*start_message)(checksums));
    return absl::OkStatus();
  }

  const PoolPages& pool_;
  PageCopier copier_;
  DataLink& link_;
  DeviceResource& staging_;
  const int64_t page_bytes_ = pool_.page_bytes();
  const int64_t batch_page_count_ = static_cast<int64_t>(PageLane::ComputeBatchPageCount(pool_));
  const bool is_zero_copy_ = page_bytes_ >= kMinMessageBytes && pool_.shards.size() == 1 &&
                             !pool_.shards[0].device->id().is_cuda() &&
                             pool_.geometry.layout != Layout::kLayerMajor;
  std::array<Batch, kInFlightBatchCount> batches_;
};

}  // namespace

size_t PageLane::ComputeBatchPageCount(const PoolPages& pool) {
  return std::max<int64_t>(1, kLaneBatchBytes / pool.page_bytes());
}

absl::Status PageLane::SendPages(const PoolPages& pool, absl::Span<const OutgoingPage> pages,
                                 CancelCheck is_cancelled) {
  KVKEEP_ASSIGN_OR_RETURN(PageCopier copier, PageCopier::Create(pool));
  return BatchPipeline(pool, std::move(copier), *link_, staging_, checksums_)
      .SendPages(pages, is_cancelled);
}

absl::Status PageLane::ReceivePages(const PoolPages& pool, absl::Span<const PageId> pages,
                                    size_t& received_count, CancelCheck is_cancelled) {
  received_count = 0;
  KVKEEP_ASSIGN_OR_RETURN(PageCopier copier, PageCopier::Create(pool));
  return BatchPipeline(pool, std::move(copier), *link_, staging_, checksums_)
      .ReceivePages(pages, received_count, is_cancelled);
}

}  // namespace kvkeep
