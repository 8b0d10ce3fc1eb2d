#include "server/cache/index/prompt.h"

#include <algorithm>
#include <utility>

#include "kernels/base/status_macros.h"
#include "server/cache/base/archive.h"
#include "server/cache/base/limits.h"
#include "server/cache/index/key_list.h"

namespace kvkeep {
namespace {

absl::Status ValidateScope(absl::string_view scope) {
  if (scope.empty()) {
    return InvalidArgument(
        "a scope is required: it must identify the model weights, and any adapter and tenant");
  }
  if (scope.size() > kMaxScopeBytes) {
    return InvalidArgument("the scope has %d bytes; the limit is %d", scope.size(), kMaxScopeBytes);
  }
  return absl::OkStatus();
}

// Sets `max_tokens`, `rope_offset` and `rope_rows` of `content`.
absl::Status SelectRopeTable(const CacheOptions& options, int32_t max_tokens,
                             PromptContent& content) {
  if (max_tokens < 0 || max_tokens > options.max_tokens) {
    return OutOfRange("max_tokens is %d; expected 1 to %d, the pool's maximum", max_tokens,
                      options.max_tokens);
  }
  if (max_tokens == 0 && options.table_rows.size() > 1) {
    return InvalidArgument(
        "max_tokens is required: this model's RoPE table depends on the sequence's final length");
  }
  content.max_tokens = max_tokens == 0 ? options.max_tokens : max_tokens;
  content.rope_rows = options.max_tokens;
  for (const int32_t row_count : options.table_rows) {
    content.rope_rows = row_count;
    if (row_count >= content.max_tokens) break;
    content.rope_offset += row_count;
  }
  return absl::OkStatus();
}

absl::Status ValidateMedia(const std::vector<MediaSpan>& sorted_media, int32_t token_count) {
  int32_t previous_end = 0;
  for (const MediaSpan& span : sorted_media) {
    if (span.begin < 0 || span.length <= 0 || span.length > token_count - span.begin) {
      return InvalidArgument(
          "the media span of %d tokens at index %d is not within the prompt's %d tokens",
          span.length, span.begin, token_count);
    }
    if (span.begin < previous_end) {
      return InvalidArgument("the media span at index %d overlaps one that ends at index %d",
                             span.begin, previous_end);
    }
    if (span.digest.empty() || span.digest.size() > kMaxDigestBytes) {
      return InvalidArgument(
          "the media span at index %d has a digest of %d bytes; expected 1 to %d", span.begin,
          span.digest.size(), kMaxDigestBytes);
    }
    previous_end = span.begin + span.length;
  }
  return absl::OkStatus();
}

absl::Status ValidatePositions(absl::Span<const int32_t> positions, size_t token_count,
                               int32_t axis_count, int32_t rope_rows) {
  if (!positions.empty() && positions.size() != axis_count * token_count) {
    return InvalidArgument("%d tokens on %d axes require %d positions; got %d", token_count,
                           axis_count, axis_count * token_count, positions.size());
  }
  for (const int32_t position : positions) {
    if (position < 0 || position >= rope_rows) {
      return OutOfRange("position %d is outside the RoPE table's %d rows", position, rope_rows);
    }
  }
  return absl::OkStatus();
}

PageKey ComputeRootKey(const CacheOptions& options, absl::string_view scope,
                       const PromptContent& content) {
  ExtraKeyBuilder builder;
  builder.AddPoolOptions(options).AddString(scope);
  builder.AddInt(static_cast<int32_t>(content.rope_mode)).AddInt(content.rope_offset);
  builder.AddInt(content.window.tokens).AddInt(content.window.sink_tokens);
  return builder.AddInt(content.window.relative_positions).BuildKey();
}

void ComputePromptKeys(int32_t page_tokens, PromptContent& content) {
  // Beyond the window, a row's bytes also depend on the step boundaries, so its page has no key.
  const int32_t indexable_tokens = content.window.tokens == 0
                                       ? content.length()
                                       : std::min(content.length(), content.window.tokens);
  content.keys.reserve(indexable_tokens / page_tokens);
  PageKey key = content.root_key;
  for (int32_t begin = 0; indexable_tokens - begin >= page_tokens; begin += page_tokens) {
    key = content.ComputePageKey(content.full_prefix, key, begin,
                                 absl::MakeConstSpan(&content.tokens[begin], page_tokens));
    content.keys.push_back(key);
  }
}

}  // namespace

absl::StatusOr<Prompt> Prompt::Create(const CacheOptions& options, const PromptSpec& spec) {
  if (options.is_opaque) {
    return FailedPrecondition(
        "a pool of opaque pages has no sequences or token prompts; use page leases and keys");
  }
  auto content = std::make_shared<PromptContent>();
  KVKEEP_RETURN_IF_ERROR(ValidateScope(spec.scope));
  KVKEEP_RETURN_IF_ERROR(SelectRopeTable(options, spec.max_tokens, *content));
  content->rope_mode = spec.rope_mode.value_or(options.rope_mode);
  content->window = spec.window;
  if (spec.window.tokens != 0 || spec.window.sink_tokens != 0 || spec.window.relative_positions) {
    KVKEEP_RETURN_IF_ERROR(
        ValidateWindow(options, spec.window, content->rope_mode, !spec.positions.empty()));
  }
  const int32_t max_length =
      spec.window.relative_positions ? kMaxSequenceTokens : content->max_tokens;
  if (std::cmp_greater(spec.tokens.size(), max_length)) {
    return OutOfRange("the prompt has %d tokens, more than its max_tokens of %d",
                      spec.tokens.size(), max_length);
  }
  KVKEEP_RETURN_IF_ERROR(ValidatePositions(spec.positions, spec.tokens.size(),
                                           options.position_axes, content->rope_rows));
  content->media = spec.media;
  std::ranges::sort(content->media, {}, &MediaSpan::begin);
  KVKEEP_RETURN_IF_ERROR(ValidateMedia(content->media, static_cast<int32_t>(spec.tokens.size())));

  content->tokens.assign_range(spec.tokens);
  content->positions.assign_range(spec.positions);
  content->position_axes = options.position_axes;
  content->full_prefix = content->ComputePrefix(content->length());
  content->scope = ComputeScopeTag(spec.scope);
  content->root_key = ComputeRootKey(options, spec.scope, *content);
  ComputePromptKeys(options.page_tokens, *content);
  return Prompt(std::move(content));
}

absl::StatusOr<Prompt> Prompt::CreateKeyList(const CacheOptions& options, const PromptSpec& spec,
                                             absl::Span<const absl::string_view> engine_keys) {
  KVKEEP_RETURN_IF_ERROR(ValidateScope(spec.scope));
  const int32_t max_keys = std::min(kMaxKeyListKeys, kMaxSequenceTokens / options.page_tokens);
  if (std::cmp_greater(engine_keys.size(), max_keys)) {
    return OutOfRange("the operation has %d keys; the limit is %d", engine_keys.size(), max_keys);
  }
  auto content = std::make_shared<PromptContent>();
  content->is_key_list = true;
  content->key_list_token_count = static_cast<int32_t>(engine_keys.size()) * options.page_tokens;
  if (!spec.tokens.empty() && std::ssize(spec.tokens) != content->key_list_token_count) {
    return InvalidArgument("%d keys with page_tokens=%d require no tokens or %d tokens; got %d",
                           engine_keys.size(), options.page_tokens, content->key_list_token_count,
                           spec.tokens.size());
  }
  content->tokens.assign_range(spec.tokens);
  content->media = spec.media;
  std::ranges::sort(content->media, {}, &MediaSpan::begin);
  KVKEEP_RETURN_IF_ERROR(ValidateMedia(content->media, content->length()));
  content->scope = ComputeScopeTag(spec.scope);
  content->root_key = ComputeKeyListRoot(options, spec.scope);
  content->keys.reserve(engine_keys.size());
  for (const absl::string_view engine_key : engine_keys) {
    KVKEEP_ASSIGN_OR_RETURN(content->keys.emplace_back(),
                            HashEngineKey(content->root_key, engine_key));
  }
  return Prompt(std::move(content));
}

Prompt::Prompt(std::shared_ptr<const PromptContent> content) : content_(std::move(content)) {}

void Prompt::SerializeState(Archive& archive, const CacheOptions& options) {
  if (archive.is_loading()) content_ = std::make_shared<PromptContent>();
  PromptContent& content = const_cast<PromptContent&>(*content_);
  archive.SerializeRaw(content.scope, content.root_key);
  archive.SerializeEnum(content.rope_mode, RopeMode::kInline);
  archive.SerializeInt(content.max_tokens, 1, options.max_tokens);
  SerializeWindow(archive, content.window);
  archive.SerializeArray(content.tokens);
  archive.SerializeArray(content.positions);
  archive.SerializeArray(content.keys);
  archive.SerializeElements(content.media, [&](MediaSpan& span) {
    archive.SerializeRaw(span.begin, span.length);
    archive.SerializeArray(span.digest);
  });
  if (!archive.is_loading()) return;
  content.position_axes = options.position_axes;
  archive.CheckCondition(content.tokens.size() <= kMaxSequenceTokens &&
                             content.keys.size() <= content.tokens.size() / options.page_tokens,
                         "a prompt has too many tokens (%d) or page keys (%d)",
                         content.tokens.size(), content.keys.size());
  archive.CheckStatus(SelectRopeTable(options, content.max_tokens, content));
  archive.CheckStatus(ValidateMedia(content.media, content.length()));
  archive.CheckStatus(ValidatePositions(content.positions, content.tokens.size(),
                                        options.position_axes, content.rope_rows));
  if (archive.ok()) content.full_prefix = content.ComputePrefix(content.length());
}

int64_t Prompt::CountBytes() const {
  size_t bytes = sizeof(PromptContent) + content_->keys.size() * sizeof(PageKey) +
                 (content_->tokens.size() + content_->positions.size()) * sizeof(int32_t);
  for (const MediaSpan& span : content_->media) bytes += sizeof(span) + span.digest.size();
  return static_cast<int64_t>(bytes);
}

}  // namespace kvkeep
