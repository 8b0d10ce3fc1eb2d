// The known token ids of a sequence, and the keys of the pages that they fill.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "server/cache/index/prompt.h"

namespace kvkeep {

class Archive;

// Consists of a prefix of the prompt, which forks share, followed by the generated token ids.
class TokenHistory {
 public:
  TokenHistory(Prompt prompt, int32_t page_tokens);

  const Prompt& shared_prompt() const { return prompt_; }
  const PromptContent& prompt() const { return prompt_.content(); }
  PromptPrefix prefix() const { return prefix_; }
  // The number of leading tokens whose ids are known. During prefill, the count exceeds the
  // sequence length.
  int32_t known_token_count() const {
    return prefix_.tokens + static_cast<int32_t>(generated_ids_.size());
  }
  int64_t hashed_page_count() const { return prompt_page_count_ + std::ssize(generated_keys_); }
  // REQUIRES: `page_index` < hashed_page_count().
  const PageKey& key(int32_t page_index) const {
    return page_index < prompt_page_count_ ? prompt().keys[page_index]
                                           : generated_keys_[page_index - prompt_page_count_];
  }
  const PageKey& parent_key(int32_t page_index) const {
    return page_index == 0 ? prompt().root_key : key(page_index - 1);
  }

  // Records the ids of the tokens from index `begin` on. Does nothing if an earlier id is unknown.
  void AppendTokenIds(int32_t begin, absl::Span<const uint32_t> token_ids) {
    if (begin != known_token_count()) return;
    EnsureSpareCapacity(generated_ids_, token_ids.size());
    if (token_ids.size() == 1) return generated_ids_.push_back(token_ids[0]);
    generated_ids_.append_range(token_ids);
  }
  // Discards the generated ids from index `length` on. The prompt prefix is unchanged.
  void TruncateGeneratedIds(int32_t length);
  // If `length` is within the prompt prefix, discards all ids from that index on.
  void TruncatePrompt(int32_t length);

  bool HasUnhashedPage() const {
    return known_token_count() - hashed_page_count() * page_tokens_ >= page_tokens_;
  }
  // Computes the missing keys of the first `page_count` pages, whose token ids must be known.
  void HashPages(int32_t page_count);
  // Returns the known ids of tokens [begin, end). The result may point into `scratch`.
  absl::Span<const uint32_t> GetTokenIds(int32_t begin, int32_t end,
                                         std::vector<uint32_t>& scratch) const;
  // Returns a hash of the first `length` tokens, which may end within a page.
  PageKey ComputeFingerprint(int32_t length);

  // Returns the heap memory of the generated ids and their page keys.
  int64_t CountBytes() const {
    return static_cast<int64_t>(generated_ids_.size() * sizeof(uint32_t) +
                                generated_keys_.size() * sizeof(PageKey));
  }

  // Serializes all state except the prompt.
  void SerializeState(Archive& archive);

 private:
  // Reserves space for `count` more elements, growing by one eighth. `generated_ids_` and
  // `generated_keys_` are most of the host memory per page, so doubling their capacity would nearly
  // double that memory.
  template <typename T>
  static void EnsureSpareCapacity(std::vector<T>& values, size_t count) {
    constexpr size_t kMinGrowthBytes = 256;
    if (values.size() + count <= values.capacity()) return;
    values.reserve(values.size() +
                   std::max({count, values.size() / 8, kMinGrowthBytes / sizeof(T)}));
  }

  PromptPrefix prefix_;
  std::vector<uint32_t> generated_ids_;  // The ids that follow `prefix_`.
  Prompt prompt_;
  int32_t page_tokens_;
  int32_t prompt_page_count_;            // The leading pages whose keys are in `prompt_`.
  std::vector<PageKey> generated_keys_;  // The keys from page `prompt_page_count_` on.
};

}  // namespace kvkeep
