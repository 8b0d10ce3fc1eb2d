#include "server/auth/credentials.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"
#include "proto/cpp/tcp_access.h"

namespace kvkeep {
namespace {

constexpr std::array kRoleNames = {"peer", "observe", "schedule", "admin", "local"};
constexpr size_t kMaxDigestCount = 1024;
// Names are shorter than tokens, so a token that is written where the name belongs is rejected
// instead of being printed as a name.
constexpr size_t kMaxCredentialNameBytes = 31;
constexpr size_t kMinTokenBytes = 32;
constexpr size_t kMinDistinctCharacters = 8;

bool MatchesAnyPattern(const std::vector<std::string>& patterns, absl::string_view name) {
  return patterns.empty() || std::ranges::any_of(patterns, [&](absl::string_view pattern) {
           return absl::ConsumeSuffix(&pattern, "*") ? absl::StartsWith(name, pattern)
                                                     : name == pattern;
         });
}

std::array<unsigned char, 32> ComputeSha256(absl::string_view text) {
  std::array<unsigned char, 32> digest;
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return digest;
}

// Splits `line` at whitespace outside double quotes. A word that starts with '#' begins a comment.
absl::StatusOr<std::vector<std::string>> SplitWords(absl::string_view line) {
  std::vector<std::string> words;
  bool is_quoted = false;
  bool is_between_words = true;
  for (const char c : line) {
    if (is_between_words && c == '#') break;
    const bool is_separator = !is_quoted && absl::ascii_isspace(c);
    if (std::exchange(is_between_words, is_separator) && !is_separator) words.emplace_back();
    is_quoted ^= c == '"';
    if (!is_separator && c != '"') words.back() += c;
  }
  if (is_quoted) return absl::InvalidArgumentError("unterminated double quote");
  return words;
}

absl::Status CheckToken(const std::string& token) {
  if (!IsValidTokenText(token)) {
    return InvalidArgument("a token must have at most %d ASCII characters and no spaces",
                           kMaxTokenBytes);
  }
  const bool is_periodic = (token + token).find(token, 1) < token.size();
  if (token.size() < kMinTokenBytes || is_periodic ||
      std::set(token.begin(), token.end()).size() < kMinDistinctCharacters) {
    return InvalidArgument(
        "the token is weak: it must have at least %d characters, %d of them distinct, and must not "
        "be "
        "a repeated substring; generate one with `openssl rand -hex 32`",
        kMinTokenBytes, kMinDistinctCharacters);
  }
  return absl::OkStatus();
}

absl::Status AddPatterns(const std::string& list, std::vector<std::string>& patterns) {
  for (const absl::string_view pattern : absl::StrSplit(list, ',')) {
    if (pattern.empty() || pattern.find('*') < pattern.size() - 1) {
      return absl::InvalidArgumentError(
          "expected comma-separated names with no spaces, and '*' only at the end of a name");
    }
    patterns.emplace_back(pattern);
  }
  return absl::OkStatus();
}

}  // namespace

const char* GetRoleName(Role role) { return kRoleNames[std::to_underlying(role)]; }

const Credential& Credential::GetLocalCredential() {
  static const auto* const local = new Credential{.role = Role::kLocal};
  return *local;
}

bool Credential::AllowsPool(absl::string_view pool) const { return MatchesAnyPattern(pools, pool); }

bool Credential::AllowsScope(absl::string_view scope) const {
  return MatchesAnyPattern(scopes, scope);
}

uint64_t Credential::GetPinOwner() const {
  if (is_local()) return 0;
  uint64_t owner = 0;
  std::memcpy(&owner, ComputeSha256(name).data(), sizeof(owner));
  return owner | 1;
}

absl::Status CredentialSet::ParseAttribute(const std::string& word) {
  const auto [key, value] =
      std::pair<std::string, std::string>(absl::StrSplit(word, absl::MaxSplits('=', 1)));
  if (value.empty() || (key != "token" && key != "subject" && key != "pools" && key != "scopes")) {
    return absl::InvalidArgumentError(
        "expected token=, subject=, pools= or scopes=, with a value and no space before it");
  }
  if (key == "pools") return AddPatterns(value, credentials_.back().pools);
  if (key == "scopes") return AddPatterns(value, credentials_.back().scopes);
  if (key == "token") KVKEEP_RETURN_IF_ERROR(CheckToken(value));
  if (key == "subject" && value.contains("CN=")) {
    return absl::InvalidArgumentError("subject= must be the common name alone, without CN=");
  }
  std::vector<SecretDigest>& digests = key == "token" ? token_digests_ : subject_digests_;
  if (const Credential* const other = FindByDigest(digests, value)) {
    return InvalidArgument("credential %s already has this %s", other->name, key);
  }
  if (digests.size() >= kMaxDigestCount)
    return InvalidArgument("the credentials file exceeds the limit of %d %ss", kMaxDigestCount,
                           key);
  digests.push_back({ComputeSha256(value), credentials_.size() - 1});
  return absl::OkStatus();
}

absl::Status CredentialSet::ParseLine(const std::vector<std::string>& words) {
  const std::string& name = words[0];
  if (!IsValidName(name, kMaxCredentialNameBytes)) {
    return InvalidArgument(
        "expected NAME ROLE token=TOKEN, where NAME is up to %d letters, digits, '.', '_' and '-'",
        kMaxCredentialNameBytes);
  }
  if (FindByName(name) != nullptr) {
    return absl::InvalidArgumentError(
        "duplicate credential name: an earlier line has the same NAME");
  }
  const auto* const last = kRoleNames.end() - 1;
  const auto* const role = words.size() < 2 ? last : std::find(kRoleNames.begin(), last, words[1]);
  if (role == last) {
    return absl::InvalidArgumentError(
        "the second field must be the role: observe, schedule, admin or peer");
  }
  credentials_.push_back({name, static_cast<Role>(role - kRoleNames.begin())});
  const size_t previous_digest_count = token_digests_.size() + subject_digests_.size();
  for (size_t i = 2; i < words.size(); ++i) {
    KVKEEP_RETURN_IF_ERROR(AnnotateStatus(ParseAttribute(words[i]), absl::StrCat("field ", i + 1)));
  }
  if (token_digests_.size() + subject_digests_.size() == previous_digest_count) {
    return absl::InvalidArgumentError("a credential must specify token= or subject=");
  }
  if (credentials_.back().role == Role::kAdmin && !credentials_.back().scopes.empty()) {
    return absl::InvalidArgumentError(
        "scopes= cannot restrict the role admin, which can delete whole pools");
  }
  return absl::OkStatus();
}

absl::StatusOr<CredentialSet> CredentialSet::ParseText(absl::string_view text) {
  CredentialSet credential_set;
  int line_number = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    const absl::StatusOr<std::vector<std::string>> words = SplitWords(line);
    const absl::Status status =
        words.ok() && !words->empty() ? credential_set.ParseLine(*words) : words.status();
    KVKEEP_RETURN_IF_ERROR(AnnotateStatus(status, absl::StrCat("line ", ++line_number)));
  }
  if (credential_set.credentials_.empty()) {
    return absl::InvalidArgumentError(
        "the credentials file has no credential; add a line NAME ROLE token=TOKEN");
  }
  return credential_set;
}

const Credential* CredentialSet::FindByDigest(const std::vector<SecretDigest>& digests,
                                              absl::string_view text) const {
  const auto digest = ComputeSha256(text);
  const Credential* found = nullptr;
  for (const SecretDigest& candidate : digests) {
    if (CRYPTO_memcmp(candidate.digest.data(), digest.data(), digest.size()) == 0) {
      found = &credentials_[candidate.credential_index];
    }
  }
  return found;
}

const Credential* CredentialSet::FindByName(absl::string_view name) const {
  const auto found = std::ranges::find_if(
      credentials_, [&](const Credential& credential) { return credential.name == name; });
  return found == credentials_.end() ? nullptr : &*found;
}

const Credential* CredentialSet::FindByToken(absl::string_view token) const {
  return FindByDigest(token_digests_, token);
}

const Credential* CredentialSet::FindBySubject(absl::string_view common_name) const {
  return FindByDigest(subject_digests_, common_name);
}

}  // namespace kvkeep
