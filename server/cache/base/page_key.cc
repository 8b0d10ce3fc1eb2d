#include "server/cache/base/page_key.h"

// This file uses OpenSSL's deprecated low-level API, because no other API exposes the SHA-256
// state. With that state, hashing a 16-token page calls the SHA-256 compression function once. A
// complete digest calls it twice, and the EVP API adds dispatch overhead of almost one more call.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>

#include <cstring>

namespace kvkeep {

ScopeTag ComputeScopeTag(absl::string_view scope) {
  return ScopeTag{ExtraKeyBuilder().AddString(scope).BuildKey().words[0]};
}

ExtraKeyBuilder& ExtraKeyBuilder::AddInt(int32_t value) {
  bytes_.append(reinterpret_cast<const char*>(&value), sizeof(value));
  return *this;
}

ExtraKeyBuilder& ExtraKeyBuilder::AddString(absl::string_view value) {
  AddInt(static_cast<int32_t>(value.size()));
  bytes_.append(value.data(), value.size());
  return *this;
}

// The hashed message starts with its own size, so no message is an extension of another. Therefore
// chaining tokens onto one digest cannot reproduce a second digest.
PageKey ExtraKeyBuilder::BuildKey(const PageKey& parent) const {
  const uint64_t size = bytes_.size();
  SHA256_CTX context;
  SHA256_Init(&context);
  SHA256_Update(&context, &size, sizeof(size));
  SHA256_Update(&context, &parent, sizeof(parent));
  SHA256_Update(&context, bytes_.data(), size);
  PageKey key;
  SHA256_Final(reinterpret_cast<unsigned char*>(&key), &context);
  return key;
}

ExtraKeyBuilder& ExtraKeyBuilder::AddPoolOptions(const CacheOptions& options) {
  AddString(options.identity).AddInt(options.page_tokens).AddInt(options.position_axes);
  AddInt(options.mla).AddInt(static_cast<int32_t>(options.groups.size()));
  for (const GroupOptions& group : options.groups) {
    AddInt(static_cast<int32_t>(group.kind)).AddInt(group.window_tokens);
  }
  return *this;
}

// Uses `parent` as the SHA-256 state and `tokens` as the next blocks, padding the last with zeros.
PageKey HashPageTokens(const PageKey& parent, absl::Span<const uint32_t> tokens) {
  static constexpr unsigned char kZeros[SHA256_CBLOCK] = {};
  SHA256_CTX context;
  static_assert(sizeof(context.h) == sizeof(PageKey));
  std::memcpy(context.h, &parent, sizeof(parent));
  context.Nl = context.Nh = context.num = 0;
  SHA256_Update(&context, tokens.data(), tokens.size() * sizeof(uint32_t));
  if (context.num != 0) SHA256_Update(&context, kZeros, SHA256_CBLOCK - context.num);
  PageKey key;
  std::memcpy(key.words.data(), context.h, sizeof(key));
  return key;
}

}  // namespace kvkeep
