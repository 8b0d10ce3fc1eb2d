// An in-process implementation of the keeper's Store, and deep copies of its contents.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/keeper/store.h"

namespace kvkeep {

// A store's entries with copies of the contents of their files, which later writes do not change.
struct StoreImage {
  struct File {
    bool operator==(const File&) const = default;

    int64_t bytes = 0;
    std::map<int64_t, std::string> extents;  // Keyed by offset. All other bytes are zero.
  };
  struct Entry {
    bool operator==(const Entry&) const = default;

    std::string value;
    std::vector<File> files;
  };

  static StoreImage FromText(const std::string& text);
  std::string ToText() const;

  std::map<std::string, Entry> entries;
};

// Thread-safe.
class MemoryStore final : public Store {
 public:
  explicit MemoryStore(const StoreImage& image);

  StoreImage CaptureImage();
  // Returns the entries with duplicated descriptors, as a new server receives them from the keeper.
  StoreEntries CopyEntries();
  // Returns the first descriptor of the entry `name`, or an invalid one if there is no such entry.
  Fd DuplicateDescriptor(const std::string& name);

  absl::Status PutEntry(const std::string& name, const std::string& value,
                        absl::Span<const int> fds) override;
  void RemoveEntry(const std::string& name) override;

  // Makes PutEntry fail for the entry `name`, as it does if the keeper has no free descriptor.
  void RejectEntry(const std::string& name);

 private:
  absl::Mutex mutex_;
  std::string rejected_name_ ABSL_GUARDED_BY(mutex_);
  StoreEntries entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvkeep
