// Utilities for the benchmarks of this directory: a stopwatch, and a report of named samples.
#pragma once

#include <chrono>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace kvkeep {

class Stopwatch {
 public:
  // Returns the microseconds since the previous call, or since construction.
  double TakeElapsedUs() {
    const Clock::time_point last = std::exchange(last_, Clock::now());
    return std::chrono::duration<double, std::micro>(last_ - last).count();
  }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point last_ = Clock::now();
};

class Report {
 public:
  // A sample is in microseconds, unless its name states another unit.
  void AddSample(const std::string& name, double sample);
  std::string FormatTable() const;
  // Returns a JSON object that maps each name to all of its samples.
  std::string FormatJson() const;

 private:
  std::vector<std::pair<std::string, std::vector<double>>> rows_;
};

// Parses the flags, runs the benchmark and prints its report, or its error. Returns the exit code.
int RunBenchmarkMain(int argc, char** argv, absl::FunctionRef<absl::Status(Report&)> run);

}  // namespace kvkeep
