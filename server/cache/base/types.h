// Identifiers, options and statistics of the cache.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace kvkeep {

enum class PageId : int32_t {};  // Page 0 is padding and is never allocated.
enum class ClientId : uint64_t {};
enum class SequenceId : uint64_t {};  // Chosen by the client, and unique within that client.
enum class StepId : uint64_t {};      // Assigned in increasing order, starting at 1.
enum class PageRefId : uint64_t {
};  // Identifies the page references that Cache::ReleasePageRefs releases.
// Identifies the workers that run a step. The cache only compares these ids for equality.
enum class WorkerGroupId : uint64_t {};

// Selects the kernel that applies RoPE to keys: none, the append kernel (kNormal) or the attention
// kernel (kInline).
enum class RopeMode : uint8_t { kNone, kNormal, kInline };

// Describes a layer group: the layers that have the same attention type and share a page table.
struct GroupOptions {
  enum class Kind : uint8_t { kFull, kSliding, kChunked };
  Kind kind = Kind::kFull;
  int32_t window_tokens = 0;  // The window or chunk size; unused for kFull.
};

enum class EvictionKind : uint8_t { kDefault, kLru };

struct CacheOptions {
  int32_t capacity_pages = 0;  // The highest page id. Page ids start at 1.
  // The initial number of usable pages of an elastic cache, or 0 if the cache is not elastic.
  int32_t initial_capacity_pages = 0;
  int32_t page_tokens = 16;
  int32_t max_tokens = 0;  // The maximum sequence length.
  std::vector<GroupOptions> groups = {{}};
  // The row count of each cos/sin table variant, increasing to `max_tokens`; empty means one
  // variant. With several variants, a prompt must set its own `max_tokens`, which selects the first
  // variant that has enough rows.
  std::vector<int32_t> table_rows;
  int32_t position_axes = 1;  // 3 for M-RoPE.
  RopeMode rope_mode = RopeMode::kNormal;
  bool mla = false;
  bool is_opaque = false;  // An opaque cache has no sequences, and accepts only key lists.
  // Encodes the other parameters that determine a page's bytes (dtype, RoPE tables, scales).
  // `identity` is an input of every page key.
  std::string identity;
  EvictionKind eviction = EvictionKind::kDefault;
};

// Invariant: free + held + cached + quarantined == capacity.
struct PageCounts {
  int64_t capacity = 0;
  int64_t free = 0;
  int64_t held = 0;         // Referenced by a sequence, a pin, a read or a live step.
  int64_t cached = 0;       // Indexed, unreferenced and therefore evictable.
  int64_t quarantined = 0;  // Referenced only by cancelled steps that may still be running.
};

struct CacheStats {
  PageCounts pages;
  int64_t sequences = 0;
  int64_t sequence_tokens = 0;  // A shared token counts once for each sequence.
  // `steps`, `queried_tokens`, `hit_tokens` and `evicted_pages` are cumulative since the creation
  // of the cache.
  int64_t steps = 0;
  int64_t queried_tokens = 0;
  int64_t hit_tokens = 0;
  int64_t evicted_pages = 0;
  // The last value passed to Cache::SetCapacity. A page whose id exceeds `usable_pages` counts in
  // `pages` until its last reference is released.
  int32_t usable_pages = 0;
};

struct SequenceState {
  int32_t length = 0;         // The number of committed tokens.
  int32_t reserved = 0;       // `length` plus the tokens of uncommitted steps.
  int32_t cached_tokens = 0;  // The length of the prefix hit at admission.
  bool failed = false;        // A step failed; new steps are rejected until a truncation.
};

}  // namespace kvkeep
