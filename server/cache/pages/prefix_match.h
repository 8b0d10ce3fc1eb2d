// Longest-prefix lookup of a prompt in the prefix index.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/cache/index/prompt_content.h"
#include "server/cache/pages/page_allocator.h"

namespace kvkeep {

struct PrefixMatch {
  // Returns all matched pages, starting at the end of the prefix. Releasing the pages in the
  // returned order makes the policy evict them in the same order.
  std::vector<PageId> ListPagesInReverse() const;

  int32_t page_count = 0;  // The length of the prefix.
  // For each layer group, the trailing pages of the prefix that its layers attend to afterwards.
  std::vector<std::vector<PageId>> group_pages;
  // For a key list, the index of each matched page's key.
  std::vector<int32_t> key_indices;
};

// Returns the longest indexed prefix within the first `max_tokens` of `prompt`. Adds no references.
// For a key list the result has one group: the pages of the indexed keys, up to `max_tokens`.
PrefixMatch FindLongestPrefix(const CacheOptions& options, const PageAllocator& allocator,
                              const PromptContent& prompt, int32_t max_tokens);

// Represents a page that is not indexed but that an external source (a tier or a peer) has.
inline constexpr PageId kExternalPage{-1};

// An overload of FindLongestPrefix that also matches the keys for which `is_in_external_source`
// returns true.
PrefixMatch FindLongestPrefix(const CacheOptions& options, const PageAllocator& allocator,
                              const PromptContent& prompt, int32_t max_tokens,
                              absl::FunctionRef<bool(const PageKey&)> is_in_external_source);

}  // namespace kvkeep
