#include "server/state/snapshot_files.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "kernels/base/status_macros.h"
#include "kvkeep/v1/stored.pb.h"

namespace kvkeep {
namespace {

absl::Status WriteAtOffset(const Fd& file, const void* data, int64_t bytes, int64_t offset) {
  RunWritePointHook();
  for (int64_t total_written_bytes = 0; total_written_bytes < bytes;) {
    const ssize_t written_bytes =
        pwrite(file.get(), static_cast<const char*>(data) + total_written_bytes,
               bytes - total_written_bytes, offset + total_written_bytes);
    if (written_bytes < 0) return MakeErrnoError("writing a snapshot");
    total_written_bytes += written_bytes;
  }
  return absl::OkStatus();
}

absl::Status ClearFile(const Fd& file) {
  RunWritePointHook();
  return ftruncate(file.get(), 0) == 0 ? absl::OkStatus() : MakeErrnoError("clearing a snapshot");
}

}  // namespace

uint64_t ComputeJournalChecksum(absl::string_view data, uint64_t generation, int64_t offset) {
  return XXH3_64bits_withSeed(data.data(), data.size(), (generation << 32) + offset);
}

absl::StatusOr<std::unique_ptr<SnapshotFiles>> SnapshotFiles::Open(Store& store,
                                                                   std::string entry_name,
                                                                   StoreEntries& entries) {
  std::unique_ptr<SnapshotFiles> files(new SnapshotFiles(store, std::move(entry_name)));
  if (entries.contains(files->entry_name_)) {
    v1::StoredSnapshot stored;
    KVKEEP_ASSIGN_OR_RETURN(std::vector<Fd> fds, TakeEntry(entries, files->entry_name_, stored));
    if (fds.size() == files->files_.size()) {
      std::ranges::move(fds, files->files_.begin());
      files->is_persisted_ = true;
      KVKEEP_RETURN_IF_ERROR(files->ReadHeaders());
      return files;
    }
    if (fds.size() != 1) {
      return DataLoss("the keeper's entry %s has %d files; expected 1 or 2", files->entry_name_,
                      fds.size());
    }
    files->headerless_file_ = std::move(fds[0]);
    files->current_file_ = &files->headerless_file_;
    files->header_ = {stored.next_generation(), stored.bytes(), stored.checksum()};
  }
  KVKEEP_RETURN_IF_ERROR(files->CreateFiles());
  return files;
}

absl::Status SnapshotFiles::CreateFiles() {
  for (Fd& file : files_) {
    file = Fd(memfd_create("kvkeep-snapshot", MFD_CLOEXEC));
    if (!file.valid()) return MakeErrnoError("creating a snapshot file");
  }
  return absl::OkStatus();
}

absl::Status SnapshotFiles::ReadHeaders() {
  for (const Fd& file : files_) {
    SnapshotHeader header;
    const ssize_t bytes_read = pread(file.get(), &header, sizeof(header), 0);
    if (bytes_read < 0) return MakeErrnoError("reading a snapshot's header");
    if (bytes_read != sizeof(header) || header.next_generation <= header_.next_generation) continue;
    header_ = header;
    current_file_ = &file;
  }
  return absl::OkStatus();
}

absl::Status SnapshotFiles::PersistDescriptors() {
  if (is_persisted_) return absl::OkStatus();
  const absl::MutexLock lock(&mutex_);
  if (are_keeper_writes_stopped_) {
    return absl::CancelledError("cannot store " + entry_name_ + ": the pool has been closed");
  }
  KVKEEP_RETURN_IF_ERROR(store_.PutEntry(entry_name_, "", {files_[0].get(), files_[1].get()}));
  is_persisted_ = true;
  return absl::OkStatus();
}

void SnapshotFiles::StopKeeperWrites() {
  const absl::MutexLock lock(&mutex_);
  are_keeper_writes_stopped_ = true;
}

absl::StatusOr<SnapshotFiles::Snapshot> SnapshotFiles::MapSnapshot() const {
  const int64_t offset = current_file_ == &headerless_file_ ? 0 : sizeof(SnapshotHeader);
  struct stat file = {};
  if (fstat(current_file_->get(), &file) != 0 || header_.bytes <= 0 ||
      file.st_size - offset != header_.bytes) {
    return DataLoss("the snapshot's header specifies %d bytes, but its file has %d bytes",
                    header_.bytes, file.st_size);
  }
  KVKEEP_ASSIGN_OR_RETURN(DeviceResource mapping,
                          GetCpuDevice().MapChunks({current_file_, 1}, file.st_size, file.st_size));
  const absl::string_view bytes(mapping.as<char>() + offset, header_.bytes);
  if (ComputeJournalChecksum(bytes, header_.next_generation, 0) != header_.checksum) {
    return DataLoss("checksum mismatch in snapshot %s of %d bytes", entry_name_, header_.bytes);
  }
  return Snapshot{std::move(mapping), bytes};
}

absl::Status SnapshotFiles::SaveSnapshot(absl::string_view bytes, uint64_t next_generation) {
  const size_t index = current_file_ == files_.data() ? 1 : 0;
  const Fd& file = files_[index];
  const SnapshotHeader header = {next_generation, std::ssize(bytes),
                                 ComputeJournalChecksum(bytes, next_generation, 0)};
  KVKEEP_RETURN_IF_ERROR(ClearFile(file));
  KVKEEP_RETURN_IF_ERROR(WriteAtOffset(file, bytes.data(), std::ssize(bytes), sizeof(header)));
  KVKEEP_RETURN_IF_ERROR(WriteAtOffset(file, &header, sizeof(header), 0));
  // The keeper may store the files even if PutEntry times out, so this file must remain complete.
  const absl::Status persist_status = PersistDescriptors();
  current_file_ = &file;
  header_ = header;
  headerless_file_ = Fd();
  KVKEEP_RETURN_IF_ERROR(persist_status);
  return ClearFile(files_[1 - index]);
}

}  // namespace kvkeep
