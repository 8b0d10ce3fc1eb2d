#include "client/cli/scope_text.h"

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"

namespace kvkeep::cli {

std::string EscapeScope(absl::string_view scope) {
  return absl::StrReplaceAll(scope, {{"\\x", "\\x5cx"}, {absl::string_view("\0", 1), "\\x00"}});
}

std::string FormatScope(absl::string_view scope) {
  if (scope.empty()) return "-";
  return scope == "-" ? "\\x2d" : absl::StrReplaceAll(EscapeScope(scope), {{" ", "\\x20"}});
}

std::string UnescapeScope(absl::string_view text) {
  std::string scope;
  while (!text.empty()) {
    const bool escape = text.size() >= 4 && text.substr(0, 2) == "\\x" &&
                        absl::ascii_isxdigit(text[2]) && absl::ascii_isxdigit(text[3]);
    scope += escape ? absl::HexStringToBytes(text.substr(2, 2)) : std::string(1, text[0]);
    text.remove_prefix(escape ? 4 : 1);
  }
  return scope;
}

}  // namespace kvkeep::cli
