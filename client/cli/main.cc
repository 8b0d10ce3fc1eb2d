// The entry point of `kvkeep`, which parses the command line and runs one command.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <clocale>
#include <optional>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "client/cli/command.h"
#include "client/cli/terminal.h"
#include "kernels/base/exit_code.h"
#include "kernels/base/fd.h"

namespace kvkeep::cli {
namespace {

int ReportError(const absl::Status& status) {
  absl::FPrintF(stderr, "kvkeep: %s\n", MakePrintableText(status.message()).text);
  return GetExitCode(status);
}

// Returns the exit code if parsing ends the program, as after --help or an error.
std::optional<int> ParseCommandLine(CLI::App& app, int argc, char** argv) {
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    return ReportError(absl::InvalidArgumentError(std::string(error.what()) + "; see --help"));
  }
  return std::nullopt;
}

// Flushes the output of a command that ended with `status`, and returns the exit code.
int FinishCommand(absl::Status status) {
  if (std::fflush(stdout) != 0 || std::ferror(stdout)) {
    status.Update(MakeErrnoError("cannot print to standard output"));
  }
  return status.ok() ? 0 : ReportError(status);
}

// Runs a command that needs no daemon, with a parser that has none of the connection flags.
int RunLibraryCommand(const Command& command, int argc, char** argv) {
  absl::Status status;
  CLI::App app("", GetRootCommand().name);
  command.add_to_parser(app, status);
  if (const std::optional<int> exit_code = ParseCommandLine(app, argc, argv)) return *exit_code;
  return FinishCommand(status);
}

void AddOption(CLI::App& app, const Option& option, Arguments& arguments) {
  const std::string names = std::string(option.aliases) + option.name;
  const auto store_values = [&arguments, name = option.name](const CLI::results_t& values) {
    arguments.values[name] = values;
    return true;
  };
  CLI::Option* const parser_option =
      *option.value == '\0'
          ? app.add_flag_callback(
                names, [store_values] { store_values({""}); }, option.help)
          : app.add_option(names, store_values, option.help)->type_name(option.value)->expected(1);
  parser_option->group(option.group)->required(option.count == Option::kRequired);
  if (option.count == Option::kMany) parser_option->take_all();
}

void AddCommand(CLI::App& app, const Command& command, Arguments& arguments,
                const Command*& selected_command) {
  const std::string examples = absl::StrReplaceAll(command.examples, {{"\n", "\n  "}});
  app.footer(examples.empty() ? "Each subcommand has --help, with examples."
                              : "Examples:\n  " + examples);
  if (&command != &GetRootCommand()) {
    for (const Option& option : command.options) AddOption(app, option, arguments);
  }
  for (const Option& option : GetRootCommand().options) AddOption(app, option, arguments);
  // If --token were unknown, the parser's error message would repeat the secret.
  const auto reject_token = [](const std::string& /*token*/) {
    throw CLI::ValidationError(
        "--token is not supported, because other users can see a command line; use --token-file or "
        "$KVKEEP_TOKEN");
  };
  app.add_option_function<std::string>("--token", reject_token)->group("");
  app.require_subcommand(0, 1);
  for (const Command& child : command.commands) {
    CLI::App& parser = *app.add_subcommand(child.name, child.summary);
    if (*child.alias != '\0') parser.alias(child.alias);
    parser.preparse_callback([&](size_t /*arguments*/) { selected_command = &child; });
    AddCommand(parser, child, arguments, selected_command);
  }
}

int RunCli(int argc, char** argv) {
  std::setlocale(LC_CTYPE, "");
  if (argc > 2 && argv[1] == std::string(kCompleteSubcommand)) {
    PrintCompletions({argv + 2, argv + argc});
    return 0;
  }
  const int command_index = argc > 2 && argv[1] == std::string("--json") ? 2 : 1;
  for (const Command& command : GetRootCommand().commands) {
    if (command.add_to_parser == nullptr || command_index >= argc ||
        argv[command_index] != command.name) {
      continue;
    }
    std::rotate(argv + 1, argv + command_index, argv + argc);  // Moves a leading --json to the end.
    return RunLibraryCommand(command, argc, argv);
  }

  const Command* selected_command = &GetRootCommand();
  CLI::App app(selected_command->summary, selected_command->name);
  app.set_version_flag("--version", KVKEEP_VERSION);
  Arguments arguments;
  AddCommand(app, *selected_command, arguments, selected_command);
  if (const std::optional<int> exit_code = ParseCommandLine(app, argc, argv)) return *exit_code;
  if (selected_command->add_to_parser != nullptr) {
    return ReportError(absl::InvalidArgumentError(
        selected_command->name + " needs no daemon, so it must be the first argument"));
  }
  if (selected_command->run == nullptr) {
    absl::FPrintF(stderr, "%s\n", app.help());
    return ReportError(
        absl::InvalidArgumentError("a subcommand is required after " + selected_command->name));
  }
  absl::Status status = selected_command->run(arguments);
  // gRPC reports an unknown method as kUnimplemented without a message.
  if (absl::IsUnimplemented(status) && status.message().empty()) {
    status = absl::UnimplementedError(
        "the daemon is older than this command; kvkeep restart starts the installed kvkeepd");
  }
  return FinishCommand(status);
}

}  // namespace
}  // namespace kvkeep::cli

int main(int argc, char** argv) { return kvkeep::cli::RunCli(argc, argv); }
