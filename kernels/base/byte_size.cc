#include "kernels/base/byte_size.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

constexpr absl::string_view kUnitPrefixes = "kmgtp";

// Returns the number of bytes in `unit`, or 0 if `unit` is unknown.
double GetUnitBytes(absl::string_view unit, int64_t total_bytes) {
  if (unit.empty() || unit == "b") return 1;
  if (unit == "%") return static_cast<double>(total_bytes) / 100;
  const size_t prefix = kUnitPrefixes.find(unit[0]);
  if (prefix == absl::string_view::npos) return 0;
  unit.remove_prefix(1);
  if (unit == "b") return std::pow(1000, prefix + 1);
  return unit.empty() || unit == "i" || unit == "ib" ? std::pow(1024, prefix + 1) : 0;
}

}  // namespace

absl::StatusOr<int64_t> ParseSize(absl::string_view text, int64_t total_bytes) {
  // Text that is copied from a web page may contain a no-break space.
  const std::string normalized = absl::AsciiStrToLower(
      absl::StrReplaceAll(absl::StripAsciiWhitespace(text), {{"\xC2\xA0", " "}}));
  const size_t digit_count =
      std::min(normalized.find_first_not_of("0123456789."), normalized.size());
  const double unit = GetUnitBytes(
      absl::StripAsciiWhitespace(absl::string_view(normalized).substr(digit_count)), total_bytes);
  double number = 0;
  if (!absl::SimpleAtod(normalized.substr(0, digit_count), &number) || number * unit < 1 ||
      number * unit > 0x1p62) {
    return InvalidArgument("%s is not a size; expected a value such as 8GiB, 500MB or 80%%",
                           Quote(text));
  }
  return static_cast<int64_t>(number * unit);
}

std::string FormatSize(int64_t bytes) {
  if (bytes < 1024) return absl::StrFormat("%d B", bytes);
  double value = static_cast<double>(bytes) / 1024;
  size_t prefix = 0;
  for (; value >= 1024 && prefix + 1 < kUnitPrefixes.size(); ++prefix) value /= 1024;
  return absl::StrFormat("%.4g %ciB", value, absl::ascii_toupper(kUnitPrefixes[prefix]));
}

}  // namespace kvkeep
