// Describes the commands of `kvkeep` as data, from which the parser, help and completion derive.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace CLI {
class App;
}  // namespace CLI

namespace kvkeep::cli {

// A flag, or an operand if its name does not start with a hyphen. Values are parsed as text.
struct Option {
  enum Count : uint8_t { kOptional, kRequired, kMany };

  const char* name;
  // The value's placeholder in the help, or empty if the flag takes no value. Completion recognizes
  // FILE, POOL, CLIENT, and choices such as "a|b".
  const char* value;
  const char* help;
  Count count = kOptional;
  const char* group = "Options";
  const char* aliases = "";  // Each alias is followed by a comma.

  bool is_operand() const { return name[0] != '-'; }
};

using Options = std::vector<Option>;

inline Options operator+(Options first, const Options& second) {
  first.append_range(second);
  return first;
}

// The values on the command line, keyed by Option::name. Error messages name the option.
struct Arguments {
  bool HasOption(const std::string& name) const { return values.contains(name); }
  bool json() const { return HasOption("--json"); }
  // Returns an empty string if the option is absent.
  std::string GetText(const std::string& name) const;
  absl::StatusOr<int64_t> GetInteger(const std::string& name, int64_t default_value,
                                     int64_t min_value, int64_t max_value) const;
  // Accepts values such as "90", "90s", "1.5h" and "7d".
  absl::StatusOr<absl::Duration> GetDuration(const std::string& name,
                                             absl::Duration default_value) const;

  std::map<std::string, std::vector<std::string>> values;
};

struct Command {
  std::string name;
  const char* summary;
  const char* examples = "";
  Options options;
  // `run` is null for a group of subcommands, and for a command that has `add_to_parser`.
  absl::Status (*run)(const Arguments&) = nullptr;
  std::vector<Command> commands;
  const char* alias = "";
  // `add_to_parser` is set for a command that a server library implements. Such a command defines
  // its own flags, runs while the command line is parsed, and stores its status in `result`.
  void (*add_to_parser)(CLI::App& app, absl::Status& result) = nullptr;
};

// Returns the `kvkeep` command itself. Its options apply to every subcommand.
const Command& GetRootCommand();

Command MakeStatusCommand();
Command MakeRestartCommand();
Command MakePoolCommand();
Command MakeCreatePoolCommand();
Command MakeResizePoolCommand();
Command MakeSequenceCommand();
Command MakeClientCommand();
Command MakePrefixCommand();
Command MakeTopCommand();
Command MakeDoctorCommand();
Command MakeBenchCommand();
Command MakeCompletionCommand();

// The hidden subcommand that the shell completion scripts call.
inline constexpr char kCompleteSubcommand[] = "__complete";
// Prints the completions of the last of `words`, one per line.
void PrintCompletions(const std::vector<std::string>& words);

inline constexpr Option kPoolOperand = {"pool", "POOL", "The pool's name", Option::kRequired};
inline constexpr Option kYesFlag = {"--yes",           "",        "Do not ask for confirmation",
                                    Option::kOptional, "Options", "-y,--force,"};
inline constexpr Option kLimitFlag = {"--limit", "N",
                                      "Maximum number of entries (default: 1000; 0 for all)"};

}  // namespace kvkeep::cli
