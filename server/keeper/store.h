// A key-value store of strings and file descriptors that outlives the server. Each change is
// atomic, changes are applied in order, and every call has a timeout. Thread-safe.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/base/fd.h"

namespace kvkeep {

struct StoreEntry {
  std::string value;
  std::vector<Fd> fds;
};

using StoreEntries = std::map<std::string, StoreEntry>;

// Removes the entry `name` and all entries under "name/" from `entries`, and returns them.
StoreEntries ExtractTree(StoreEntries& entries, const std::string& name);

// Removes the entry `name` from `entries`, parses its value into `message`, and returns its
// descriptors.
template <typename Message>
absl::StatusOr<std::vector<Fd>> TakeEntry(StoreEntries& entries, const std::string& name,
                                          Message& message) {
  auto entry = entries.extract(name);
  if (!entry || !message.ParseFromString(entry.mapped().value)) {
    return absl::DataLossError("the keeper's entry " + name + " is missing or corrupt");
  }
  return std::move(entry.mapped().fds);
}

class Store {
 public:
  virtual ~Store() = default;

  // Creates or replaces the entry `name`. On error, the store is unchanged.
  virtual absl::Status PutEntry(const std::string& name, const std::string& value,
                                absl::Span<const int> fds) = 0;
  // Removes the entry `name` and all entries under "name/". While the keeper does not respond, the
  // removal is deferred: it still precedes every later PutEntry, but is lost if the server exits
  // first.
  virtual void RemoveEntry(const std::string& name) = 0;
};

// An optional hook that is called before each write to persistent state, so that a test can
// simulate a crash before that write.
inline void (*write_point_hook)() = nullptr;
inline void RunWritePointHook() {
  if (write_point_hook != nullptr) write_point_hook();
}

}  // namespace kvkeep
