// The credentials file, which lists the callers that may use the TCP listener and their
// permissions.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvkeep {

// Each role includes the permissions of the preceding roles, except that only kPeer and kLocal may
// fetch pages. kLocal is the role of callers on the Unix sockets; the credentials file cannot grant
// it.
enum class Role : uint8_t { kPeer, kObserve, kSchedule, kAdmin, kLocal };

const char* GetRoleName(Role role);

struct Credential {
  // Returns the credential of all callers on the Unix sockets. Its name is empty.
  static const Credential& GetLocalCredential();

  bool is_local() const { return role == Role::kLocal; }
  bool AllowsPool(absl::string_view pool) const;
  bool AllowsScope(absl::string_view scope) const;
  // Returns the value for PinOrder.owner: a digest of `name`, or 0 for the local credential.
  uint64_t GetPinOwner() const;

  std::string name;
  Role role = Role::kObserve;
  // Patterns of the allowed names; an empty list allows all. A trailing '*' matches any suffix.
  std::vector<std::string> pools;
  std::vector<std::string> scopes;
};

// A parsed credentials file. Immutable, and therefore thread-safe.
class CredentialSet {
 public:
  // An error gives the line number but never quotes the line, which may contain a token.
  static absl::StatusOr<CredentialSet> ParseText(absl::string_view text);

  // The Find functions return null if no credential matches. Tokens are compared in constant time.
  const Credential* FindByToken(absl::string_view token) const;
  const Credential* FindBySubject(absl::string_view common_name) const;
  const Credential* FindByName(absl::string_view name) const;
  const std::vector<Credential>& credentials() const { return credentials_; }
  bool has_subjects() const { return !subject_digests_.empty(); }

 private:
  struct SecretDigest {
    std::array<unsigned char, 32> digest;
    size_t credential_index = 0;
  };

  const Credential* FindByDigest(const std::vector<SecretDigest>& digests,
                                 absl::string_view text) const;
  absl::Status ParseLine(const std::vector<std::string>& words);
  absl::Status ParseAttribute(const std::string& word);

  std::vector<Credential> credentials_;
  std::vector<SecretDigest> token_digests_;
  std::vector<SecretDigest> subject_digests_;
};

}  // namespace kvkeep
