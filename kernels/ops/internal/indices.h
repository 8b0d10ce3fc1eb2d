// The kernels' view of an index tensor, and the encoding of invalid-index faults.
#pragma once

#include "kernels/ops/internal/host_device.h"

namespace kvkeep::ops {

// A strided 1-D view of int32 or int64 indices. It converts to false if the tensor is absent.
struct Indices {
  KVKEEP_HD explicit operator bool() const { return data != nullptr; }

  // An entry as loaded from memory. Fetching several entries before decoding any lets a GPU overlap
  // the loads.
  struct RawEntry {
    KVKEEP_HD int64_t ToInt64(bool is_int64) const {
      return int64_t{is_int64 ? high : low >> 31} << 32 | static_cast<uint32_t>(low);
    }

    int32_t low = -1;
    int32_t high = -1;
  };

  // Loads entry `i`, or -1 if `i` is out of range. `row_offset`, in bytes, selects a matrix row.
  KVKEEP_HD RawEntry FetchEntry(uint32_t i, int64_t row_offset = 0) const {
    RawEntry raw_entry;
    if (i < size) {
      const char* address = data + row_offset + i * stride;
      memcpy(&raw_entry.low, __builtin_assume_aligned(address, 4), 4);
      memcpy(&raw_entry.high, __builtin_assume_aligned(address + (is_int64 ? 4 : 0), 4), 4);
    }
    return raw_entry;
  }
  KVKEEP_HD int64_t DecodeEntry(RawEntry raw_entry) const { return raw_entry.ToInt64(is_int64); }
  KVKEEP_HD int64_t operator[](uint32_t i) const { return DecodeEntry(FetchEntry(i)); }

  const char* data = nullptr;
  int64_t stride = 0;  // The distance between entries, in bytes.
  uint32_t size = 0;
  bool is_int64 = false;
};

// Returns how many of the first `count` entries of the sorted `list` are at most `value`. The
// result is in [0, count] even if `list` is not sorted.
template <typename List>
KVKEEP_HD uint32_t FindUpperBound(const List& list, uint32_t count, int64_t value) {
  uint32_t low = 0;
  while (low < count) {
    const uint32_t middle = (low + count) / 2;
    if (list.DecodeEntry(list.FetchEntry(middle)) <= value) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

// The kinds of invalid input that a kernel can detect. ErrorFlagStatus has their messages.
enum class Fault : uint8_t {
  kNone,
  kPosition,
  kSlot,
  kSequence,
  kLength,
  kTableWidth,
  kPage,
  kRows,
  kCounts,
  kCollision,
  // The entry index of kUnwrittenLayer, kOtherRopeMode and kUnrotatedKeys is a layer index; see
  // kernels/step/write_markers.h.
  kUnwrittenLayer,
  kOtherRopeMode,
  kUnrotatedKeys,
};

// A flag value holds the fault in its low kFaultBits bits, and the token or entry index above them.
constexpr int kFaultBits = 4;
constexpr uint32_t kLastFaultEntry = (1U << (31 - kFaultBits)) - 1;

KVKEEP_HD int32_t EncodeFault(Fault fault, uint32_t entry) {
  return static_cast<int32_t>(Min(entry, kLastFaultEntry) << kFaultBits) |
         static_cast<int32_t>(fault);
}

// Stores the fault in `flag` with a non-atomic store, because GPU atomics may be unsupported on
// host memory. If several threads report faults, an arbitrary one is kept.
KVKEEP_HD void ReportFault(int32_t* flag, Fault fault, uint32_t entry) {
  if (flag != nullptr) *flag = EncodeFault(fault, entry);
}

}  // namespace kvkeep::ops
