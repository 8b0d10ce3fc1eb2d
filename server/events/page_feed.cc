#include "server/events/page_feed.h"

#include <algorithm>
#include <utility>

#include "server/cache/base/page_array.h"
#include "server/cache/index/token_history.h"

namespace kvkeep::events {
namespace {

BlockHash ToBlockHash(const PageKey& key) { return std::max<uint64_t>(key.words[0], 1); }

size_t CountMediaBytes(const std::vector<MediaSpan>& media) {
  size_t bytes = 0;
  for (const MediaSpan& span : media) bytes += sizeof(span) + span.digest.size();
  return bytes;
}

}  // namespace

void PageFeed::OnPageTokens(const TokenHistory& history, int32_t begin, int32_t end) {
  if (begin >= end || !filter_.MatchesScope(history.prompt().scope)) return;
  const auto compute_hash = [&](int32_t page) {
    return ToBlockHash(history.key(page).DeriveGroupKey(filter_.group));
  };
  PageChanges::Run& run = pending_changes_.runs.emplace_back();
  run.parent = begin == 0 ? 0 : compute_hash(begin - 1);
  run.page_count = end - begin;
  for (int32_t page = begin; page < end; ++page) {
    pending_changes_.hashes.push_back(compute_hash(page));
  }

  const int32_t begin_token = begin * filter_.page_tokens;
  const int32_t end_token = end * filter_.page_tokens;
  const absl::Span<const uint32_t> ids = history.GetTokenIds(begin_token, end_token, scratch_);
  pending_changes_.tokens.append_range(ids);
  for (const MediaSpan& span : history.prompt().media) {
    const int32_t span_end = std::min(span.begin + span.length, history.prefix().tokens);
    if (std::max(span.begin, begin_token) < std::min(span_end, end_token)) {
      run.media.push_back({span.begin - begin_token, span_end - span.begin, span.digest});
    }
  }
  pending_changes_.media_bytes += CountMediaBytes(run.media);
}

void PageFeed::OnLeasedPageTokens(const LeasedPageTokens& page) {
  if (!filter_.MatchesScope(page.scope)) return;
  LeasedBlock block = {.hash = ToBlockHash(page.key),
                       .parent = page.parent_key ? ToBlockHash(*page.parent_key) : 0,
                       .tokens = {std::from_range, page.tokens},
                       .media = {std::from_range, page.media}};
  if (page.pending_page == kNoPage) return RecordLeasedBlock(std::move(block));
  unindexed_blocks_[page.pending_page] = std::move(block);
}

void PageFeed::OnPagesAllocated(absl::Span<const PageId> pages) {
  if (unindexed_blocks_.empty()) return;
  for (const PageId page : pages) unindexed_blocks_.erase(page);
}

void PageFeed::OnPageIndexed(const KeyedPage& page) {
  RecordPresence(page, true);
  if (unindexed_blocks_.empty()) return;
  if (auto entry = unindexed_blocks_.extract(page.page)) {
    RecordLeasedBlock(std::move(entry.mapped()));
  }
}

void PageFeed::RecordLeasedBlock(LeasedBlock block) {
  pending_changes_.media_bytes += CountMediaBytes(block.media);
  pending_changes_.runs.push_back(
      {.parent = block.parent, .page_count = 1, .media = std::move(block.media)});
  pending_changes_.hashes.push_back(block.hash);
  pending_changes_.tokens.append_range(block.tokens);
}

void PageFeed::RecordPresence(const KeyedPage& page, bool is_present) {
  if (filter_.MatchesScope(page.scope))
    pending_changes_.updates.push_back({ToBlockHash(page.key), tier_, is_present});
}

void PageFeed::FlushChanges() {
  if (!pending_changes_.empty()) queue_.PushChanges(pending_changes_);
}

}  // namespace kvkeep::events
