// A move-only owner of a file descriptor.
#pragma once

#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace kvkeep {

class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(other.Release()) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }
  // Returns a close-on-exec duplicate, which is not valid() if the descriptor limit is reached.
  Fd Duplicate() const;
  int Release() { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

// Returns the descriptor numbers of `fds`, which keep ownership.
inline std::vector<int> GetRawFds(absl::Span<const Fd> fds) {
  std::vector<int> raw_fds;
  raw_fds.reserve(fds.size());
  for (const Fd& fd : fds) raw_fds.push_back(fd.get());
  return raw_fds;
}

// Converts `errno` to a status whose message is "<operation>: <strerror text>".
absl::Status MakeErrnoError(absl::string_view operation);

}  // namespace kvkeep
