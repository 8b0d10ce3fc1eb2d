// Escapes untrusted text for error and log messages, so that it cannot inject control characters.
#pragma once

#include <string>

#include "absl/strings/escaping.h"
#include "absl/strings/string_view.h"

namespace kvkeep {

// Returns the first 4096 bytes of `text`, escaped as ASCII.
inline std::string EscapeText(absl::string_view text) {
  return absl::CHexEscape(text.substr(0, 4096));
}

// Returns the first 128 bytes of `text`, escaped as ASCII and enclosed in double quotes.
inline std::string Quote(absl::string_view text) {
  return '"' + EscapeText(text.substr(0, 128)) + '"';
}

// Returns the first 1024 bytes of `path` with control characters escaped. UTF-8 is preserved.
inline std::string EscapePath(absl::string_view path) {
  return absl::Utf8SafeCHexEscape(path.substr(0, 1024));
}

}  // namespace kvkeep
