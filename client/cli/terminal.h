// Formats human-readable output. Control characters are escaped, so printed text cannot move the
// cursor or start a new line.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace kvkeep::cli {

struct PrintableText {
  std::string text;
  int width = 0;  // In terminal columns.
};
// Escapes as \xNN each byte that is not part of a visible character in the current locale.
PrintableText MakePrintableText(absl::string_view text);

using Row = std::vector<std::string>;
using Table = std::vector<Row>;
// Formats `table` with aligned columns. A row's last cell does not affect the column widths.
std::string FormatTable(const Table& table);
// Formats a table of ASCII cells in lines of at most `width` characters. Columns that do not fit
// are moved to further tables, which repeat the first column. A cell that is too long is truncated.
std::string FormatTableToWidth(const Table& table, size_t width);
void PrintTable(const Table& table);
// Prints a notice to standard error if a list shows only `shown_count` of `total_count` entries.
void PrintTruncationNotice(int64_t shown_count, int64_t total_count);

// Returns, for example, "1 page" or "2 pages".
std::string FormatCount(int64_t count, const char* noun);
// Formats `part` as a percentage of `whole`. Returns "-" if `whole` is 0.
std::string FormatPercent(double part, double whole);
// Returns, for example, "12.3us", "4s" or "2h5m".
std::string FormatShortDuration(absl::Duration time);

// Prompts the user to confirm `action`, unless `is_confirmed` is set. Fails without a terminal.
absl::Status ConfirmAction(bool is_confirmed, const std::string& action);

// Makes the first SIGINT, SIGTERM or SIGHUP only set IsInterrupted, so that a command can clean up.
void InstallInterruptHandlers();
bool IsInterrupted();
// Returns a predicate for client::InterruptScope, which returns true once `grace_period` has
// elapsed since the first call during which IsInterrupted was true.
std::function<bool()> MakeInterruptCheck(absl::Duration grace_period = absl::ZeroDuration());

}  // namespace kvkeep::cli
