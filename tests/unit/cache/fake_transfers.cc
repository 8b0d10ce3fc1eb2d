#include "tests/unit/cache/fake_transfers.h"

#include <algorithm>

#include "server/cache/base/page_array.h"
#include "tests/unit/cache/fake_attention.h"

namespace kvkeep {

absl::Span<uint64_t> FakeTransfers::GetPageRows(PageId page) {
  const size_t page_tokens = cache_.get().options().page_tokens;
  return absl::MakeSpan(rows_).subspan(static_cast<size_t>(page) * page_tokens, page_tokens);
}

absl::StatusOr<int32_t> FakeTransfers::BeginLoad(const PromptSpec& spec) {
  const Prompt prompt = *Prompt::Create(cache_.get().options(), spec);
  const Cache::TieredPrefix prefix = cache_.get().MatchPrefixWithSources(
      prompt, prompt.length(), [&](const PageKey& key) { return tier_.contains(key); });
  std::vector<PageId> pages;
  std::vector<int32_t> missing_page_indices;
  std::vector<PageKey> keys;
  for (const KeyedPage& page : prefix.pages) {
    if (page.page == kNoPage) {
      missing_page_indices.push_back(static_cast<int32_t>(pages.size()));
      keys.push_back(page.key);
    } else {
      const absl::Span<uint64_t> rows = GetPageRows(page.page);
      tier_[page.key] = {std::string(spec.scope), {rows.begin(), rows.end()}};
    }
    pages.push_back(page.page);
  }
  KVKEEP_ASSIGN_OR_RETURN(const Cache::PageRefSet refs,
                          cache_.CallMethod(&Cache::AcquirePages, pages));
  for (size_t i = 0; i < keys.size(); ++i) {
    std::ranges::copy(tier_[keys[i]].rows,
                      GetPageRows(refs.pages[missing_page_indices[i]]).begin());
  }
  completions_.emplace_back([=, this, id = refs.id, scope = prompt.content().scope,
                             initial_drop_count = drop_count_] {
    if (drop_count_ == initial_drop_count) {
      EXPECT_OK(cache_.CallMethod(&Cache::IndexLoadedPages, id, missing_page_indices, keys, scope));
    }
    cache_.CallMethod(&Cache::ReleasePageRefs, id);
  });
  return prefix.missing_page_count;
}

int32_t FakeTransfers::BeginResize(int32_t capacity) {
  const Cache::PageRefSet sources = cache_.CallMethod(&Cache::SetCapacity, capacity).value();
  const PageCounts counts = cache_.get().GetStats().pages;
  const size_t page_count = std::min<size_t>(sources.pages.size(), counts.free + counts.cached);
  const Cache::PageRefSet destinations =
      cache_.CallMethod(&Cache::AcquirePages, std::vector<PageId>(page_count)).value();
  std::vector<int32_t> source_pages;
  for (size_t i = 0; i < page_count; ++i) {
    EXPECT_LE(ToPageNumber(destinations.pages[i]), capacity);
    std::ranges::copy(GetPageRows(sources.pages[i]), GetPageRows(destinations.pages[i]).begin());
    source_pages.push_back(ToPageNumber(sources.pages[i]));
  }
  completions_.emplace_back([=, this] {
    EXPECT_OK(cache_.CallMethod(&Cache::RelocatePages, source_pages, destinations.id));
    cache_.CallMethod(&Cache::ReleasePageRefs, destinations.id);
    cache_.CallMethod(&Cache::ReleasePageRefs, sources.id);
    // The daemon unmaps the memory above the capacity once no page there is referenced.
    if (const CacheStats stats = cache_.get().GetStats();
        stats.pages.capacity == stats.usable_pages) {
      std::fill(GetPageRows(PageId{stats.usable_pages}).end(), rows_.data() + rows_.size(),
                kPoison);
    }
  });
  return static_cast<int32_t>(page_count);
}

bool FakeTransfers::EndTransfer() {
  if (completions_.empty()) return false;
  completions_.front()();
  completions_.pop_front();
  return true;
}

void FakeTransfers::DropScopes(const std::optional<std::string>& scope) {
  std::erase_if(tier_, [&](const auto& entry) { return !scope || entry.second.scope == *scope; });
  ++drop_count_;
}

}  // namespace kvkeep
