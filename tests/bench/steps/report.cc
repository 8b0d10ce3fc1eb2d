#include "tests/bench/steps/report.h"

#include <algorithm>
#include <iostream>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

ABSL_FLAG(bool, json, false, "Print every sample as JSON");

namespace kvkeep {

void Report::AddSample(const std::string& name, double sample) {
  auto row = std::ranges::find(rows_, name, [](const auto& entry) { return entry.first; });
  if (row == rows_.end()) row = rows_.insert(row, {name, {}});
  row->second.push_back(sample);
}

std::string Report::FormatTable() const {
  std::string text =
      absl::StrFormat("%-56s%10s%10s%10s%10s\n", "microseconds", "median", "p10", "p90", "p99");
  for (auto [name, samples] : rows_) {
    std::ranges::sort(samples);
    absl::StrAppendFormat(&text, "%-56s", name);
    for (const int percent : {50, 10, 90, 99}) {
      absl::StrAppendFormat(&text, "%10.1f", samples[samples.size() * percent / 100]);
    }
    text += "\n";
  }
  return text;
}

std::string Report::FormatJson() const {
  const auto format = [](std::string* out, const auto& row) {
    absl::StrAppendFormat(out, "\"%s\": [%s]", row.first, absl::StrJoin(row.second, ", "));
  };
  return absl::StrFormat("{%s}\n", absl::StrJoin(rows_, ",\n", format));
}

int RunBenchmarkMain(int argc, char** argv, absl::FunctionRef<absl::Status(Report&)> run) {
  absl::ParseCommandLine(argc, argv);
  Report report;
  const absl::Status status = run(report);
  std::cout << (absl::GetFlag(FLAGS_json) ? report.FormatJson() : report.FormatTable());
  if (!status.ok()) std::cerr << argv[0] << ": " << status.message() << "\n";
  return status.ok() ? 0 : 1;
}

}  // namespace kvkeep
