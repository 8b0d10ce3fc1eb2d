#include "tests/simulation/memory_store.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kernels/device/device.h"

namespace kvkeep {
namespace {

// Retries if a compaction thread changes the file's size during the read.
StoreImage::File ReadFile(const Fd& fd) {
  StoreImage::File file = {lseek(fd.get(), 0, SEEK_END)};
  for (int64_t begin = 0, end = 0; (begin = lseek(fd.get(), end, SEEK_DATA)) >= 0;) {
    end = lseek(fd.get(), begin, SEEK_HOLE);
    std::string bytes(std::max<int64_t>(end - begin, 0), '\0');
    if (pread(fd.get(), bytes.data(), bytes.size(), begin) != end - begin) return ReadFile(fd);
    bytes.erase(bytes.find_last_not_of('\0') + 1);
    if (!bytes.empty()) file.extents[begin] = std::move(bytes);
  }
  return lseek(fd.get(), 0, SEEK_END) == file.bytes ? file : ReadFile(fd);
}

// A `resizable` file has no seals. Snapshot files must be resizable, because their size changes.
Fd CreateFile(const StoreImage::File& file, bool resizable) {
  Fd fd = resizable ? Fd(memfd_create("kvkeep-snapshot", MFD_CLOEXEC))
                    : GetCpuDevice().CreateChunk(file.bytes).value();
  if (resizable && ftruncate(fd.get(), file.bytes) != 0) std::abort();
  for (const auto& [offset, bytes] : file.extents) {
    if (pwrite(fd.get(), bytes.data(), bytes.size(), offset) != std::ssize(bytes)) std::abort();
  }
  return fd;
}

StoreEntry DuplicateEntry(const std::string& value, absl::Span<const int> fds) {
  StoreEntry entry = {value};
  for (const int fd : fds) entry.fds.emplace_back(dup(fd));
  return entry;
}

}  // namespace

std::string StoreImage::ToText() const {
  std::string text;
  for (const auto& [name, entry] : entries) {
    absl::StrAppend(&text, "entry ", name, " ", absl::Base64Escape(entry.value), "\n");
    for (const File& file : entry.files) {
      absl::StrAppend(&text, "file ", file.bytes, "\n");
      for (const auto& [offset, bytes] : file.extents) {
        absl::StrAppend(&text, "at ", offset, " ", absl::Base64Escape(bytes), "\n");
      }
    }
  }
  return text;
}

StoreImage StoreImage::FromText(const std::string& text) {
  StoreImage image;
  std::string name;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    std::string kind;
    std::string argument;
    std::string encoded;
    std::istringstream(line) >> kind >> argument >> encoded;
    if (kind == "entry") name = argument;
    Entry& entry = image.entries[name];
    if (kind == "file") entry.files.push_back({std::stol(argument)});
    if (kind == "entry") absl::Base64Unescape(encoded, &entry.value);
    if (kind == "at")
      absl::Base64Unescape(encoded, &entry.files.back().extents[std::stol(argument)]);
  }
  return image;
}

MemoryStore::MemoryStore(const StoreImage& image) {
  for (const auto& [name, entry] : image.entries) {
    entries_[name].value = entry.value;
    for (const StoreImage::File& file : entry.files) {
      entries_[name].fds.push_back(CreateFile(file, /*resizable=*/name.ends_with("/snapshot")));
    }
  }
}

StoreImage MemoryStore::CaptureImage() {
  const absl::MutexLock lock(&mutex_);
  // A crash stops all threads at once, but here a compaction thread can write one snapshot file and
  // clear the other between two reads. Two equal consecutive images prove that it did not.
  for (StoreImage previous_image;;) {
    StoreImage image;
    for (const auto& [name, entry] : entries_) {
      image.entries[name].value = entry.value;
      for (const Fd& fd : entry.fds) image.entries[name].files.push_back(ReadFile(fd));
    }
    if (image.entries == previous_image.entries) return image;
    previous_image = std::move(image);
  }
}

StoreEntries MemoryStore::CopyEntries() {
  const absl::MutexLock lock(&mutex_);
  StoreEntries copy;
  for (const auto& [name, entry] : entries_)
    copy[name] = DuplicateEntry(entry.value, GetRawFds(entry.fds));
  return copy;
}

Fd MemoryStore::DuplicateDescriptor(const std::string& name) {
  const absl::MutexLock lock(&mutex_);
  const auto found = entries_.find(name);
  return found == entries_.end() ? Fd() : found->second.fds.at(0).Duplicate();
}

absl::Status MemoryStore::PutEntry(const std::string& name, const std::string& value,
                                   absl::Span<const int> fds) {
  RunWritePointHook();
  const absl::MutexLock lock(&mutex_);
  if (name == rejected_name_) return absl::ResourceExhaustedError("the keeper rejected the entry");
  entries_[name] = DuplicateEntry(value, fds);
  return absl::OkStatus();
}

void MemoryStore::RejectEntry(const std::string& name) {
  const absl::MutexLock lock(&mutex_);
  rejected_name_ = name;
}

void MemoryStore::RemoveEntry(const std::string& name) {
  RunWritePointHook();
  const absl::MutexLock lock(&mutex_);
  ExtractTree(entries_, name);
}

}  // namespace kvkeep
