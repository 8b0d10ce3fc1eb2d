// The parameters of page copies, page zeroing and row moves, which both devices run.
//
// A page consists of *planes*: one for each layer and K/V part, and also for each head if heads are
// not contiguous. A plane holds one contiguous row for each token. Rows are measured in *units* of
// `unit_bytes`, the widest access to which every address is aligned.
#pragma once

#include "absl/status/status.h"
#include "kernels/ops/internal/addressing.h"

namespace kvkeep::ops {

// kMaxPageTensors and kMaxListedJobs keep the kernel parameters within 4 KiB.
constexpr int kMaxPageTensors = 256;
constexpr int kMaxListedJobs = 128;

constexpr int64_t kMaxCheckedPages = 131072;
// The maximum length of a chain: a range of moves that are applied in order.
constexpr int64_t kMaxChainMoves = 4096;

struct PageLayout {
  // Returns the address of `plane` in page 0.
  KVKEEP_HD char* GetPlaneAddress(uint32_t plane) const {
    const auto [layer_part, head] = heads.DivideByConstant(plane);
    const auto [layer, part] = parts.DivideByConstant(layer_part);
    return (has_separate_tensors ? tensors[layer] : tensors[0] + layer * layer_stride) +
           part * part_stride + head * head_stride;
  }
  KVKEEP_HD int64_t GetRowOffset(CacheRow location) const {
    return location.page * page_stride + location.row * token_stride;
  }

  CacheBounds bounds;
  Divisor row_units;
  Divisor heads;
  Divisor parts;
  uint32_t plane_count = 0;
  uint32_t unit_bytes = 1;
  // Whether each layer index selects its own entry of `tensors`.
  bool has_separate_tensors = false;
  int64_t page_stride = 0;
  int64_t layer_stride = 0;
  int64_t part_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  char* tensors[kMaxPageTensors] = {};
};

// A copy of the first `row_count` rows of a page, or a zeroing of the rows after them.
struct PageJob {
  uint32_t source_page = 0;
  uint32_t destination_page = 0;
  uint32_t row_count = 0;
};

// Selects the members of PageJobs that define the jobs.
enum class JobSource : uint8_t {
  kListed,     // `listed`, which the host has checked.
  kOneToMany,  // `list` of destinations, with `sources`, `ends` and `rows`.
  kCopies,     // `list` of (source page, destination page, row count).
  kZeroes,     // `list` of (page, first row).
};

struct PageJobs {
  // Stores the arguments in `job`, and returns the fault if an argument is outside `bounds`.
  KVKEEP_HD static Fault BuildJob(const CacheBounds& bounds, int64_t source_page,
                                  int64_t destination_page, int64_t rows, PageJob& job) {
    job = {static_cast<uint32_t>(source_page), static_cast<uint32_t>(destination_page),
           static_cast<uint32_t>(rows)};
    if (!IsInRange(source_page, bounds.page_count) ||
        !IsInRange(destination_page, bounds.page_count)) {
      return Fault::kPage;
    }
    return IsInRange(rows, int64_t{bounds.page_tokens.value()} + 1) ? Fault::kNone : Fault::kRows;
  }

  // Reads job `index` from the lists into `job`, and returns the fault if it is invalid.
  KVKEEP_HD Fault ReadJob(const CacheBounds& bounds, uint32_t index, PageJob& job) const {
    if (source == JobSource::kListed) {
      job = listed[index];
      return Fault::kNone;
    }
    if (source == JobSource::kCopies) {
      return BuildJob(bounds, list[3 * index], list[3 * index + 1], list[3 * index + 2], job);
    }
    if (is_zeroing()) return BuildJob(bounds, 0, list[2 * index], list[2 * index + 1], job);

    const uint32_t last = sources.size - 1;
    const uint32_t source_index = ends ? FindUpperBound(ends, last, index) : index;
    const bool counts_are_valid =
        !ends || (ends[last] == list.size && ends[source_index] <= list.size);
    const Fault fault = BuildJob(bounds, sources[source_index], list[index],
                                 rows ? rows[source_index] : bounds.page_tokens.value(), job);
    return counts_are_valid ? fault : Fault::kCounts;
  }

  KVKEEP_HD bool ModifiesRow(const PageJob& job, uint32_t row) const {
    return (row < job.row_count) != is_zeroing();
  }
  KVKEEP_HD bool is_zeroing() const { return source == JobSource::kZeroes; }

  JobSource source = JobSource::kListed;
  uint32_t count = 0;
  Indices list;
  Indices sources;
  Indices ends;
  Indices rows;
  PageJob listed[kMaxListedJobs];
};

struct PageJobParams {
  int32_t* error_flag = nullptr;
  bool overlap = false;  // Whether to use programmatic dependent launch.
  // The thread blocks per job and the units per thread block, which RunPageJobsOnCuda sets.
  Divisor job_blocks;
  uint32_t block_units = 0;
  PageLayout layout;
  PageJobs jobs;
};

struct MoveParams {
  // Sets [begin, end) to the moves of `chain`, and returns the fault if that range is invalid.
  KVKEEP_HD Fault ReadChain(uint32_t chain, uint32_t& begin, uint32_t& end) const {
    const int64_t first = starts[chain];
    const int64_t last = starts[chain + 1];
    begin = static_cast<uint32_t>(first);
    end = static_cast<uint32_t>(last);
    const bool is_valid = IsInRange(last, int64_t{moves.size / 2} + 1) &&
                          IsInRange(first, last + 1) && last - first <= kMaxChainMoves;
    return is_valid ? Fault::kNone : Fault::kCounts;
  }

  // Sets the byte offsets, within any plane, of the source and destination rows of `move`.
  KVKEEP_HD Fault ReadMove(uint32_t move, int64_t& source_offset,
                           int64_t& destination_offset) const {
    CacheRow locations[2];
    const Fault first = layout.bounds.ResolveSlot(moves[2 * move], locations[0]);
    const Fault second = layout.bounds.ResolveSlot(moves[2 * move + 1], locations[1]);
    if (first != Fault::kNone || second != Fault::kNone) return Fault::kSlot;
    source_offset = layout.GetRowOffset(locations[0]);
    destination_offset = layout.GetRowOffset(locations[1]);
    return Fault::kNone;
  }

  int32_t* error_flag = nullptr;
  Indices moves;
  Indices starts;
  PageLayout layout;
};

void RunPageJobsOnCpu(const PageJobParams& params);
absl::Status RunPageJobsOnCuda(const PageJobParams& params, int device, Stream stream);

void MoveRowsOnCpu(const MoveParams& params);
absl::Status MoveRowsOnCuda(const MoveParams& params, int device, Stream stream);

}  // namespace kvkeep::ops
