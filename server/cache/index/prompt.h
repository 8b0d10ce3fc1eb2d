// A validated prompt and the keys of its pages. Prompt::Create does not access the cache, so
// callers hash prompts without the pool's lock.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "server/cache/base/types.h"
#include "server/cache/base/windows.h"
#include "server/cache/index/prompt_content.h"

namespace kvkeep {

class Archive;

struct PromptSpec {
  absl::string_view scope;
  absl::Span<const uint32_t> tokens;
  std::vector<MediaSpan> media;
  // The custom positions: empty, or [position_axes, tokens]. The positions of tokens after the
  // prompt continue from the maximum position plus one.
  absl::Span<const int32_t> positions;
  int32_t max_tokens = 0;  // 0 selects the pool's `max_tokens`.
  std::optional<RopeMode> rope_mode;
  Window window;
};

// An immutable prompt. Copies share one PromptContent, so copying takes constant time.
class Prompt {
 public:
  // Validates `spec` against `options`, copies its data and computes the key of each full page.
  static absl::StatusOr<Prompt> Create(const CacheOptions& options, const PromptSpec& spec);
  // Creates a key list, which has the page key of each of `engine_keys`. It uses only the scope,
  // tokens and media of `spec`.
  static absl::StatusOr<Prompt> CreateKeyList(const CacheOptions& options, const PromptSpec& spec,
                                              absl::Span<const absl::string_view> engine_keys);

  bool is_key_list() const { return content_->is_key_list; }
  int32_t length() const {
    return is_key_list() ? content_->key_list_token_count : content_->length();
  }
  // The limit of a lookup. An admission must leave the prompt's last token to be computed.
  int32_t max_hit_tokens() const { return is_key_list() ? length() : length() - 1; }
  const PromptContent& content() const { return *content_; }
  // Returns the host memory that the content occupies.
  int64_t CountBytes() const;

 private:
  friend class SequenceRegistry;  // Serializes prompts.

  Prompt() = default;
  explicit Prompt(std::shared_ptr<const PromptContent> content);
  void SerializeState(Archive& archive, const CacheOptions& options);

  std::shared_ptr<const PromptContent> content_;
};

}  // namespace kvkeep
