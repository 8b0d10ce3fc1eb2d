#include "server/cache/index/token_history.h"

#include <algorithm>
#include <utility>

#include "server/cache/base/archive.h"

namespace kvkeep {

TokenHistory::TokenHistory(Prompt prompt, int32_t page_tokens)
    : prefix_(prompt.content().full_prefix),
      prompt_(std::move(prompt)),
      page_tokens_(page_tokens),
      prompt_page_count_(static_cast<int32_t>(prompt_.content().keys.size())) {}

void TokenHistory::TruncateGeneratedIds(int32_t length) {
  if (length < known_token_count()) generated_ids_.resize(std::max(0, length - prefix_.tokens));
  const size_t key_count = std::max(0, length / page_tokens_ - prompt_page_count_);
  if (key_count < generated_keys_.size()) generated_keys_.resize(key_count);
}

void TokenHistory::TruncatePrompt(int32_t length) {
  if (length >= prefix_.tokens) return;
  TruncateGeneratedIds(length);
  prefix_ = prompt().ComputePrefix(length);
  prompt_page_count_ = std::min(prompt_page_count_, length / page_tokens_);
}

absl::Span<const uint32_t> TokenHistory::GetTokenIds(int32_t begin, int32_t end,
                                                     std::vector<uint32_t>& scratch) const {
  const uint32_t* const prompt_ids = prompt().tokens.data();
  if (end <= prefix_.tokens) return absl::MakeConstSpan(prompt_ids + begin, prompt_ids + end);
  const uint32_t* const generated_end = generated_ids_.data() + (end - prefix_.tokens);
  if (begin >= prefix_.tokens) {
    return absl::MakeConstSpan(generated_end - (end - begin), generated_end);
  }
  scratch.assign(prompt_ids + begin, prompt_ids + prefix_.tokens);
  scratch.insert(scratch.end(), generated_ids_.data(), generated_end);
  return scratch;
}

void TokenHistory::HashPages(int32_t page_count) {
  std::vector<uint32_t> scratch;
  for (auto page_index = static_cast<int32_t>(hashed_page_count()); page_index < page_count;
       ++page_index) {
    const int32_t begin = page_index * page_tokens_;
    EnsureSpareCapacity(generated_keys_, page_count - page_index);
    generated_keys_.push_back(prompt().ComputePageKey(
        prefix_, parent_key(page_index), begin, GetTokenIds(begin, begin + page_tokens_, scratch)));
  }
}

PageKey TokenHistory::ComputeFingerprint(int32_t length) {
  const int32_t page_count = length / page_tokens_;
  const int32_t begin = page_count * page_tokens_;
  HashPages(page_count);
  std::vector<uint32_t> scratch;
  return ExtraKeyBuilder().AddInt(length).BuildKey(prompt().ComputePageKey(
      prefix_, parent_key(page_count), begin, GetTokenIds(begin, length, scratch)));
}

void TokenHistory::SerializeState(Archive& archive) {
  int32_t prefix_tokens = prefix_.tokens;
  archive.SerializeInt(prefix_tokens, 0, prompt().length());
  if (archive.is_loading()) TruncatePrompt(prefix_tokens);
  archive.SerializeArray(generated_ids_);
  archive.SerializeArray(generated_keys_);
  archive.CheckCondition(std::ssize(generated_ids_) <= kMaxSequenceTokens - prefix_tokens &&
                             hashed_page_count() <= known_token_count() / page_tokens_,
                         "a sequence has %d page keys for %d prompt tokens and %d generated tokens",
                         hashed_page_count(), prefix_tokens, generated_ids_.size());
}

}  // namespace kvkeep
