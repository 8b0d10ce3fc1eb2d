#include "server/cache/pages/prefix_match.h"

#include <algorithm>

#include "server/cache/base/windows.h"

namespace kvkeep {
namespace {

// A full-attention group needs every page, so its first miss ends the prefix.
template <typename Lookup>
void MatchFullGroup(const Lookup& lookup, const std::vector<PageKey>& keys, int32_t group,
                    PrefixMatch& match) {
  std::vector<PageId>& pages = match.group_pages[group];
  pages.reserve(match.page_count);
  for (int32_t i = 0; i < match.page_count; ++i) {
    if (i + kPrefetchDistance < match.page_count) {
      lookup.PrefetchFind(keys[i + kPrefetchDistance].DeriveGroupKey(group));
    }
    const PageId page = lookup.FindPage(keys[i].DeriveGroupKey(group));
    if (page == kNoPage) break;
    pages.push_back(page);
  }
  match.page_count = static_cast<int32_t>(pages.size());
}

// Scans backward from the end of the prefix until every windowed group has the pages that it
// attends to. A miss shortens the prefix to end before the missing page.
template <typename Lookup>
void MatchWindowedGroups(const CacheOptions& options, const Lookup& lookup,
                         const std::vector<PageKey>& keys,
                         const std::vector<int32_t>& windowed_groups, PrefixMatch& match) {
  bool is_page_needed = true;
  for (int32_t i = match.page_count - 1; i >= 0 && is_page_needed; --i) {
    is_page_needed = false;
    for (const int32_t group : windowed_groups) {
      const int32_t first_token =
          GetFirstAttendedToken(options.groups[group], match.page_count * options.page_tokens);
      // At a chunk boundary the layers attend to no earlier page, but the last page is still
      // required as proof that the prefix was computed.
      if (i < first_token / options.page_tokens && i != match.page_count - 1) continue;
      is_page_needed = true;
      const PageId page = lookup.FindPage(keys[i].DeriveGroupKey(group));
      if (page == kNoPage) {
        match.page_count = i;
        for (const int32_t other_group : windowed_groups) match.group_pages[other_group].clear();
        break;
      }
      match.group_pages[group].push_back(page);
    }
  }
  for (const int32_t group : windowed_groups) {
    std::reverse(match.group_pages[group].begin(), match.group_pages[group].end());
  }
}

template <typename Lookup>
PrefixMatch MatchKeyList(const Lookup& lookup, const std::vector<PageKey>& keys,
                         int32_t max_pages) {
  PrefixMatch match;
  std::vector<PageId>& pages = match.group_pages.emplace_back();
  for (int32_t i = 0; i < std::ssize(keys) && match.page_count < max_pages; ++i) {
    if (i + kPrefetchDistance < std::ssize(keys)) lookup.PrefetchFind(keys[i + kPrefetchDistance]);
    const PageId page = lookup.FindPage(keys[i]);
    if (page == kNoPage) continue;
    pages.push_back(page);
    match.key_indices.push_back(i);
    ++match.page_count;
  }
  return match;
}

template <typename Lookup>
PrefixMatch MatchAllGroups(const CacheOptions& options, const Lookup& lookup,
                           const PromptContent& prompt, int32_t max_tokens) {
  if (prompt.is_key_list)
    return MatchKeyList(lookup, prompt.keys, max_tokens / options.page_tokens);
  PrefixMatch match;
  match.page_count = std::min(std::max(max_tokens, 0) / options.page_tokens,
                              static_cast<int32_t>(prompt.keys.size()));
  match.group_pages.resize(options.groups.size());
  std::vector<int32_t> windowed_groups;
  for (int32_t group = 0; group < std::ssize(options.groups); ++group) {
    if (options.groups[group].kind == GroupOptions::Kind::kFull) {
      MatchFullGroup(lookup, prompt.keys, group, match);
    } else {
      windowed_groups.push_back(group);
    }
  }
  MatchWindowedGroups(options, lookup, prompt.keys, windowed_groups, match);
  for (std::vector<PageId>& group : match.group_pages) {
    if (std::ssize(group) > match.page_count) group.resize(match.page_count);
  }
  return match;
}

// Looks a key up in the allocator's index, and then in the external sources.
struct TieredLookup {
  void PrefetchFind(const PageKey& key) const { allocator.PrefetchFind(key); }
  PageId FindPage(const PageKey& key) const {
    const PageId page = allocator.FindPage(key);
    return page == kNoPage && is_in_external_source(key) ? kExternalPage : page;
  }

  const PageAllocator& allocator;
  absl::FunctionRef<bool(const PageKey&)> is_in_external_source;
};

}  // namespace

std::vector<PageId> PrefixMatch::ListPagesInReverse() const {
  std::vector<PageId> result;
  for (int32_t distance = 1; distance <= page_count; ++distance) {
    for (const std::vector<PageId>& pages : group_pages) {
      if (distance <= std::ssize(pages)) result.push_back(pages[pages.size() - distance]);
    }
  }
  return result;
}

PrefixMatch FindLongestPrefix(const CacheOptions& options, const PageAllocator& allocator,
                              const PromptContent& prompt, int32_t max_tokens) {
  return MatchAllGroups(options, allocator, prompt, max_tokens);
}

PrefixMatch FindLongestPrefix(const CacheOptions& options, const PageAllocator& allocator,
                              const PromptContent& prompt, int32_t max_tokens,
                              absl::FunctionRef<bool(const PageKey&)> is_in_external_source) {
  return MatchAllGroups(options, TieredLookup{allocator, is_in_external_source}, prompt,
                        max_tokens);
}

}  // namespace kvkeep
