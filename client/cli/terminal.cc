#include "client/cli/terminal.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cwchar>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "kernels/base/status_macros.h"

namespace kvkeep::cli {
namespace {

std::atomic<bool> received_interrupt = false;

bool IsPrintableAscii(absl::string_view text) {
  return std::ranges::all_of(text, [](char c) { return absl::ascii_isprint(c); });
}

int GetDisplayWidth(const std::string& text) {
  return IsPrintableAscii(text) ? text.size() : MakePrintableText(text).width;
}

constexpr size_t kColumnGap = 2;

std::string TruncateCell(const std::string& text, size_t width) {
  return text.size() <= width ? text : text.substr(0, std::max<size_t>(width, 1) - 1) + "~";
}

size_t GetColumnWidth(const Table& table, size_t column) {
  size_t width = 0;
  for (const Row& row : table) width = std::max(width, row[column].size());
  return width;
}

}  // namespace

PrintableText MakePrintableText(absl::string_view text) {
  PrintableText result;
  while (!text.empty()) {
    wchar_t character = 0;
    std::mbstate_t state = {};
    const size_t bytes = std::mbrtowc(&character, text.data(), text.size(), &state);
    const int width = bytes <= text.size() ? wcwidth(character) : 0;
    result.text += width > 0 ? std::string(text.substr(0, bytes))
                             : absl::StrFormat("\\x%02x", static_cast<unsigned char>(text[0]));
    result.width += width > 0 ? width : 4;
    text.remove_prefix(width > 0 ? bytes : 1);
  }
  return result;
}

std::string FormatTable(const Table& table) {
  std::vector<int> widths;
  for (const Row& row : table) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i + 1 < row.size(); ++i) {
      widths[i] = std::max(widths[i], GetDisplayWidth(row[i]));
    }
  }
  std::string text;
  for (const Row& row : table) {
    for (size_t i = 0; i < row.size(); ++i) {
      IsPrintableAscii(row[i]) ? text += row[i] : text += MakePrintableText(row[i]).text;
      if (i + 1 < row.size()) text.append(widths[i] + kColumnGap - GetDisplayWidth(row[i]), ' ');
    }
    text += '\n';
  }
  return text;
}

std::string FormatTableToWidth(const Table& table, size_t width) {
  const size_t column_count = table.front().size();
  const size_t key_width = std::min(GetColumnWidth(table, 0), column_count > 1 ? width / 2 : width);
  const size_t max_cell_width = width - std::min(width, key_width + kColumnGap);
  std::string text;
  size_t column = 1;
  do {
    Table part;
    for (const Row& row : table) part.push_back({TruncateCell(row[0], key_width)});
    for (size_t used_width = key_width; column < column_count; ++column) {
      used_width += kColumnGap + GetColumnWidth(table, column);
      if (used_width > width && part.front().size() > 1) break;
      for (size_t row = 0; row < table.size(); ++row) {
        part[row].push_back(TruncateCell(table[row][column], max_cell_width));
      }
    }
    text += (text.empty() ? "" : "\n") + FormatTable(part);
  } while (column < column_count);
  return text;
}

void PrintTable(const Table& table) { std::fputs(FormatTable(table).c_str(), stdout); }

void PrintTruncationNotice(int64_t shown_count, int64_t total_count) {
  if (shown_count == total_count) return;
  std::fflush(stdout);
  absl::FPrintF(stderr, "These are the largest %d of %d; --limit 0 shows all.\n", shown_count,
                total_count);
}

std::string FormatCount(int64_t count, const char* noun) {
  return absl::StrFormat("%d %s%s", count, noun, count == 1 ? "" : "s");
}

std::string FormatPercent(double part, double whole) {
  return whole > 0 ? absl::StrFormat("%.1f%%", 100 * part / whole) : "-";
}

std::string FormatShortDuration(absl::Duration time) {
  if (time >= absl::Minutes(1)) {
    return absl::FormatDuration(
        absl::Trunc(time, time >= absl::Hours(1) ? absl::Minutes(1) : absl::Seconds(1)));
  }
  const double micros = absl::ToDoubleMicroseconds(time);
  if (micros >= 999'500 || micros <= 0) return absl::StrFormat("%.3gs", micros / 1e6);
  return micros >= 999.5 ? absl::StrFormat("%.3gms", micros / 1e3)
                         : absl::StrFormat("%.3gus", micros);
}

absl::Status ConfirmAction(bool is_confirmed, const std::string& action) {
  if (is_confirmed) return absl::OkStatus();
  if (!isatty(STDIN_FILENO) || !isatty(STDERR_FILENO)) {
    return FailedPrecondition("this would %s; pass --yes to confirm", action);
  }
  absl::FPrintF(stderr, "This will %s. Continue? [y/N] ", MakePrintableText(action).text);
  std::array<char, 64> line = {};
  const std::string response = absl::AsciiStrToLower(
      absl::StripAsciiWhitespace(std::fgets(line.data(), line.size(), stdin) ? line.data() : ""));
  if (response == "y" || response == "yes") return absl::OkStatus();
  return absl::CancelledError("the request to " + action +
                              " was not confirmed; nothing was changed");
}

void InstallInterruptHandlers() {
  // SA_RESETHAND lets a second signal terminate the process, in case the daemon is unresponsive.
  struct sigaction action = {};
  action.sa_handler = [](int /*signal*/) { received_interrupt = true; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) sigaction(signal, &action, nullptr);
}

bool IsInterrupted() { return received_interrupt; }

std::function<bool()> MakeInterruptCheck(absl::Duration grace_period) {
  return [grace_period, end = absl::InfiniteFuture()]() mutable {
    if (IsInterrupted()) end = std::min(end, absl::Now() + grace_period);
    return absl::Now() >= end;
  };
}

}  // namespace kvkeep::cli
