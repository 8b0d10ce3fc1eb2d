#include "server/state/journal.h"

#include <malloc.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "kernels/base/status_macros.h"
#include "kernels/base/thread.h"
#include "proto/cpp/local_socket.h"
#include "server/base/log.h"

namespace kvkeep {
namespace {

// A segment of this size is closed even if that requires waiting for the previous compaction.
constexpr int64_t kMaxSegmentFillBytes = 128 << 20;
// A segment grows to this multiple of the snapshot's size, which amortizes the cost of loading and
// saving a whole snapshot in each compaction.
constexpr int64_t kSegmentToSnapshotRatio = 3;
// The size of a segment's file. Only the part that records have reached uses memory.
constexpr int64_t kSegmentFileBytes = kMaxSegmentFillBytes + 2 * kMaxMessageBytes;
constexpr int64_t kRecordAlignmentBytes = 8;

// Precedes each record in a segment, at a multiple of kRecordAlignmentBytes.
struct RecordHeader {
  uint64_t record_bytes;
  uint64_t checksum;       // See ComputeJournalChecksum.
  uint64_t result_digest;  // PoolState::result_digest after the record.
};

// Returns bytes that set `marks_obsolete_pages` when appended to a serialized record, because
// concatenated protocol buffers merge.
const std::string& GetRecordSuffix() {
  static const auto* const suffix = [] {
    v1::Record record;
    record.set_marks_obsolete_pages(true);
    return new std::string(record.SerializeAsString());
  }();
  return *suffix;
}

absl::StatusOr<DeviceResource> MapSegmentFile(const Fd& fd) {
  struct stat file = {};
  if (fstat(fd.get(), &file) != 0 || file.st_size != kSegmentFileBytes) {
    return DataLoss("a journal segment has the wrong size: %d bytes; expected %d", file.st_size,
                    kSegmentFileBytes);
  }
  return GetCpuDevice().MapChunks({&fd, 1}, kSegmentFileBytes, kSegmentFileBytes);
}

}  // namespace

// The header of a segment file, which the records follow. Generation g is in file g % 2.
struct Journal::Segment {
  char* GetData(int64_t offset) { return reinterpret_cast<char*>(this + 1) + offset; }

  std::atomic<uint64_t> generation;
  std::atomic<int64_t> end;  // The offset after the last record. Advancing it commits a record.
};

Journal::Journal(Options options)
    : options_(std::move(options)), rotation_threshold_bytes_(options_.segment_bytes) {}

Journal::~Journal() {
  StopKeeperWrites();
  WaitForCompaction();
}

void Journal::StopKeeperWrites() {
  are_keeper_writes_stopped_ = true;
  if (snapshot_ != nullptr) snapshot_->StopKeeperWrites();
}

absl::Status Journal::OpenFiles(absl::Span<const Fd> segment_fds, StoreEntries& entries) {
  if (segment_fds.size() != segments_.size()) {
    return DataLoss("the journal of %s has %d segments; expected %d", options_.entry_name,
                    segment_fds.size(), segments_.size());
  }
  for (size_t i = 0; i < segment_fds.size(); ++i) {
    KVKEEP_ASSIGN_OR_RETURN(segments_[i], MapSegmentFile(segment_fds[i]));
  }
  KVKEEP_ASSIGN_OR_RETURN(
      snapshot_, SnapshotFiles::Open(*options_.store, options_.entry_name + "/snapshot", entries));
  return absl::OkStatus();
}

Journal::Segment& Journal::GetSegment(uint64_t generation) const {
  return *segments_[generation % 2].as<Segment>();
}

void Journal::StartSegment(uint64_t generation) {
  RunWritePointHook();
  GetSegment(generation).end = 0;
  RunWritePointHook();
  GetSegment(generation).generation = generation_ = generation;
}

absl::StatusOr<std::unique_ptr<Journal>> Journal::Create(Options options) {
  std::unique_ptr<Journal> journal(new Journal(std::move(options)));
  std::array<Fd, 2> segment_fds;
  for (Fd& fd : segment_fds) {
    KVKEEP_ASSIGN_OR_RETURN(fd, GetCpuDevice().CreateChunk(kSegmentFileBytes));
  }
  StoreEntries no_entries;
  KVKEEP_RETURN_IF_ERROR(journal->OpenFiles(segment_fds, no_entries));
  KVKEEP_RETURN_IF_ERROR(journal->snapshot_->PersistDescriptors());
  journal->StartSegment(1);
  KVKEEP_RETURN_IF_ERROR(journal->options_.store->PutEntry(
      journal->options_.entry_name + "/journal", "", GetRawFds(segment_fds)));
  return journal;
}

absl::StatusOr<std::unique_ptr<Journal>> Journal::RecoverFromKeeper(
    Options options, StoreEntries& entries, std::unique_ptr<PoolState>& state) {
  std::unique_ptr<Journal> journal(new Journal(std::move(options)));
  KVKEEP_RETURN_IF_ERROR(
      journal->OpenFiles(entries[journal->options_.entry_name + "/journal"].fds, entries));
  KVKEEP_ASSIGN_OR_RETURN(state, journal->LoadSnapshot());

  const uint64_t first = journal->snapshot_->next_generation();
  const auto has_segment = [&](uint64_t generation) {
    return journal->GetSegment(generation).generation == generation;
  };
  if (has_segment(first)) {
    journal->generation_ = has_segment(first + 1) ? first + 1 : first;
    KVKEEP_RETURN_IF_ERROR(journal->ReplaySegment(first, *state));
    if (has_segment(first + 1)) KVKEEP_RETURN_IF_ERROR(journal->ReplaySegment(first + 1, *state));
  } else if (journal->snapshot_->has_snapshot() && has_segment(first - 2) &&
             !has_segment(first + 1)) {
    journal->StartSegment(first);  // The previous server crashed in WriteCheckpoint.
  } else {
    return DataLoss(
        "the journal does not follow its snapshot: it has generations %d and %d; expected %d",
        journal->GetSegment(0).generation.load(), journal->GetSegment(1).generation.load(), first);
  }
  if (journal->generation_ != first) journal->StartCompaction();
  return journal;
}

absl::StatusOr<std::unique_ptr<PoolState>> Journal::LoadSnapshot() const {
  if (!snapshot_->has_snapshot()) return std::make_unique<PoolState>(options_.pool_state);
  KVKEEP_ASSIGN_OR_RETURN(const SnapshotFiles::Snapshot snapshot, snapshot_->MapSnapshot());
  return PoolState::LoadSnapshot(options_.pool_state, snapshot.bytes);
}

absl::Status Journal::ReplaySegment(uint64_t generation, PoolState& state) const {
  Segment& segment = GetSegment(generation);
  const int64_t end = segment.end;
  constexpr int64_t kMaxEnd = kSegmentFileBytes - 64;  // Leaves space for the headers.
  if (end < 0 || end > kMaxEnd) {
    return DataLoss("journal segment %d ends at offset %d; expected 0 to %d", generation, end,
                    kMaxEnd);
  }
  v1::Record record;
  for (int64_t offset = 0; offset < end;) {
    const auto make_error = [&](absl::string_view description) {
      return DataLoss("the record at offset %d of journal segment %d %s", offset, generation,
                      description);
    };
    const RecordHeader header = *reinterpret_cast<const RecordHeader*>(segment.GetData(offset));
    const int64_t remaining_bytes = end - offset - int64_t{sizeof(RecordHeader)};
    const char* const payload = segment.GetData(offset + sizeof(RecordHeader));
    if (remaining_bytes < 0 || header.record_bytes > static_cast<uint64_t>(remaining_bytes) ||
        ComputeJournalChecksum({payload, header.record_bytes}, generation, offset) !=
            header.checksum ||
        !record.ParseFromArray(payload, header.record_bytes)) {
      return make_error("fails its checksum");
    }
    if (const absl::Status status = state.ReplayRecord(record); !status.ok()) {
      return make_error("is rejected: " + std::string(status.message()));
    }
    if (state.result_digest() != header.result_digest) {
      return make_error(absl::StrFormat("replays to result digest %x; expected %x",
                                        state.result_digest(), header.result_digest));
    }
    offset += sizeof(RecordHeader) + RoundUp(header.record_bytes, kRecordAlignmentBytes);
  }
  return absl::OkStatus();
}

absl::Status Journal::CompactSegment(uint64_t generation) {
  KVKEEP_ASSIGN_OR_RETURN(const std::unique_ptr<PoolState> state, LoadSnapshot());
  KVKEEP_RETURN_IF_ERROR(ReplaySegment(generation, *state));
  if (are_keeper_writes_stopped_) return absl::OkStatus();
  KVKEEP_RETURN_IF_ERROR(snapshot_->SaveSnapshot(state->SaveSnapshot(), generation + 1));
  // Frees the memory that a burst of records used. The typical size stays resident, so that appends
  // take no page faults.
  const int64_t resident_bytes = RoundUp(
      options_.segment_bytes + kSegmentToSnapshotRatio * snapshot_->snapshot_bytes(), 1 << 20);
  if (resident_bytes < kSegmentFileBytes) {
    madvise(segments_[generation % 2].as<char>() + resident_bytes,
            kSegmentFileBytes - resident_bytes, MADV_REMOVE);
  }
  return absl::OkStatus();
}

void Journal::StartCompaction() {
  const uint64_t closed_generation = generation_ - 1;
  const auto compact_in_background = [this, closed_generation] {
    // A SCHED_BATCH thread never preempts a step, and unlike a SCHED_IDLE thread it cannot starve.
    const sched_param priority = {};
    sched_setscheduler(0, SCHED_BATCH, &priority);
    absl::Status status = CompactSegment(closed_generation);
    malloc_trim(0);  // Returns the memory of the temporary PoolState to the operating system.
    return status;
  };
  if (options_.compaction_policy == std::launch::async) {
    std::packaged_task<absl::Status()> task(compact_in_background);
    compaction_ = task.get_future();
    if (absl::StatusOr<std::thread> thread = StartThread(std::move(task)); thread.ok()) {
      compaction_thread_ = *std::move(thread);
      return;
    }
  }
  compaction_ = std::async(std::launch::deferred,
                           [this, closed_generation] { return CompactSegment(closed_generation); });
}

void Journal::WaitForCompaction() {
  if (compaction_.valid()) compaction_status_ = compaction_.get();
  if (compaction_thread_.joinable()) compaction_thread_.join();
}

void Journal::PrefaultPages(int64_t record_bytes) const {
  // After a concurrent append, PrefaultPages may fault in the wrong pages, which is harmless.
  const uint64_t generation =
      std::max(GetSegment(0).generation.load(), GetSegment(1).generation.load());
  const int64_t page_bytes = GetCpuDevice().chunk_granularity();
  const int64_t begin = GetSegment(generation).end / page_bytes * page_bytes;
  madvise(segments_[generation % 2].as<char>() + begin,
          std::min(record_bytes + 2 * page_bytes, kSegmentFileBytes - begin), MADV_POPULATE_WRITE);
}

void Journal::AppendRecord(const v1::Record& record, const PoolState& state) {
  Segment& segment = GetSegment(generation_);
  const int64_t offset = segment.end.load(std::memory_order_relaxed);
  const std::string& suffix = GetRecordSuffix();
  const size_t record_bytes = record.ByteSizeLong() + suffix.size();
  char* const payload = segment.GetData(offset + sizeof(RecordHeader));
  RunWritePointHook();
  std::ranges::copy(suffix,
                    record.SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(payload)));
  *reinterpret_cast<RecordHeader*>(segment.GetData(offset)) = {
      record_bytes, ComputeJournalChecksum({payload, record_bytes}, generation_, offset),
      state.result_digest()};
  const int64_t end = offset + sizeof(RecordHeader) + RoundUp(record_bytes, kRecordAlignmentBytes);
  RunWritePointHook();
  segment.end.store(end, std::memory_order_release);
  if (end >= rotation_threshold_bytes_) MaybeRotateSegment(state, end);
}

void Journal::MaybeRotateSegment(const PoolState& state, int64_t segment_end) {
  const bool is_compacting = compaction_.valid() && compaction_.wait_for(std::chrono::seconds(0)) ==
                                                        std::future_status::timeout;
  if (is_compacting && segment_end < kMaxSegmentFillBytes) return;
  WaitForCompaction();
  if (!compaction_status_.ok()) {
    LogWarning("%s: journal compaction failed: %s; saving the live state instead",
               options_.entry_name, compaction_status_.message());
    if (WriteCheckpoint(state).ok()) return;
    // The next record might not fit. Aborting loses no acknowledged change, but continuing could.
    if (segment_end >= kMaxSegmentFillBytes) std::abort();
    rotation_threshold_bytes_ =
        std::min(segment_end + options_.segment_bytes, kMaxSegmentFillBytes);
    return;
  }
  rotation_threshold_bytes_ = std::clamp(kSegmentToSnapshotRatio * snapshot_->snapshot_bytes(),
                                         options_.segment_bytes, kMaxSegmentFillBytes / 2);
  StartSegment(generation_ + 1);
  StartCompaction();
}

absl::Status Journal::WriteCheckpoint(const PoolState& state) {
  WaitForCompaction();
  KVKEEP_RETURN_IF_ERROR(snapshot_->SaveSnapshot(state.SaveSnapshot(), generation_ + 2));
  StartSegment(generation_ + 2);
  compaction_status_ = absl::OkStatus();
  return absl::OkStatus();
}

}  // namespace kvkeep
