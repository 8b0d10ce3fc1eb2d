// Converts scopes to and from the text that the CLI prints and --scope accepts. \xNN is one byte.
#pragma once

#include <string>

#include "absl/strings/string_view.h"

namespace kvkeep::cli {

// Escapes `scope` for JSON output. Only bytes that an argument cannot contain literally are
// escaped.
std::string EscapeScope(absl::string_view scope);
// Escapes `scope` as one word for a table. Returns "-" if the daemon has no name for the scope.
std::string FormatScope(absl::string_view scope);
std::string UnescapeScope(absl::string_view text);

}  // namespace kvkeep::cli
