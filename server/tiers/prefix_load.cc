#include "server/tiers/prefix_load.h"

#include <ranges>
#include <utility>

#include "server/cache/base/page_array.h"

namespace kvkeep {

PrefixLoad::PrefixLoad(Cache::TieredPrefix prefix) : prefix_(std::move(prefix)) {
  missing_page_indices_.reserve(prefix_.missing_page_count);
  for (int32_t i = 0; i < std::ssize(prefix_.pages); ++i) {
    if (prefix_.pages[i].page == kNoPage) missing_page_indices_.push_back(i);
  }
}

std::optional<PageKey> PrefixLoad::GetFirstMissingKey() const {
  if (missing_page_indices_.empty()) return std::nullopt;
  return prefix_.pages[missing_page_indices_.front()].key;
}

std::vector<PageId> PrefixLoad::ListPagesToAcquire() const {
  return prefix_.pages | std::views::transform(&KeyedPage::page) | std::ranges::to<std::vector>();
}

void PrefixLoad::AssignPages(absl::Span<const PageId> acquired_pages) {
  page_loads_.reserve(missing_page_indices_.size());
  for (const int32_t index : missing_page_indices_) {
    PageLoad& load = page_loads_.emplace_back(prefix_.pages[index]);
    load.page.page = acquired_pages[index];
  }
}

PrefixLoad::LoadedPages PrefixLoad::ListLoadedPages() const {
  LoadedPages loaded;
  for (const auto& [index, load] : std::views::zip(missing_page_indices_, page_loads_)) {
    if (!load.is_loaded) continue;
    loaded.indices.push_back(index);
    loaded.keys.push_back(load.page.key);
  }
  return loaded;
}

std::vector<KeyedPage> PrefixLoad::TakePages() && {
  for (const auto& [index, load] : std::views::zip(missing_page_indices_, page_loads_)) {
    if (load.is_loaded) prefix_.pages[index].page = load.page.page;
  }
  return std::move(prefix_.pages);
}

}  // namespace kvkeep
