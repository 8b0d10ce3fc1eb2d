// Page keys: a SHA-256 chain over all inputs that determine the contents of a page.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "server/cache/base/types.h"

namespace kvkeep {

struct PageKey {
  std::array<uint64_t, 4> words = {};

  // Returns the key of the page that stores the same tokens in layer group `group`.
  PageKey DeriveGroupKey(int32_t group) const {
    PageKey key = *this;
    key.words[0] ^= static_cast<uint64_t>(group) * 0x9e3779b97f4a7c15;
    return key;
  }
  // A defaulted operator== would call memcmp, which is slower.
  friend bool operator==(const PageKey& a, const PageKey& b) {
    return ((a.words[0] ^ b.words[0]) | (a.words[1] ^ b.words[1]) | (a.words[2] ^ b.words[2]) |
            (a.words[3] ^ b.words[3])) == 0;
  }
  friend auto operator<=>(const PageKey&, const PageKey&) = default;
};

// A 64-bit hash of a scope name. The only effect of a collision is that dropping one of the two
// scopes also drops the other.
enum class ScopeTag : uint64_t {};
ScopeTag ComputeScopeTag(absl::string_view scope);

// Accumulates the hash inputs of a key other than token ids.
class ExtraKeyBuilder {
 public:
  bool empty() const { return bytes_.empty(); }
  ExtraKeyBuilder& AddInt(int32_t value);
  ExtraKeyBuilder& AddString(absl::string_view value);
  // Adds the options that determine the contents of every page of a pool.
  ExtraKeyBuilder& AddPoolOptions(const CacheOptions& options);
  // Returns the hash of `parent` and the accumulated inputs.
  PageKey BuildKey(const PageKey& parent = {}) const;

 private:
  std::string bytes_;
};

// Returns the key of a page of `tokens` whose preceding page has the key `parent`. All pages of a
// chain must have the same token count.
PageKey HashPageTokens(const PageKey& parent, absl::Span<const uint32_t> tokens);

}  // namespace kvkeep
