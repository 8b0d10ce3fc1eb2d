// `kvkeep completion`. The scripts call `kvkeep __complete`, so they are version-independent.
#include <unistd.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "client/cli/command_support.h"

namespace kvkeep::cli {
namespace {

// Each script falls back to file names if there is no completion.
constexpr char kBashScript[] = R"sh(_kvkeep() {
  local -a words
  read -ra words <<< "${COMP_LINE:0:COMP_POINT}"
  [[ ${COMP_LINE:COMP_POINT-1:1} == ' ' ]] && words+=('')
  mapfile -t COMPREPLY < <("${words[0]/#\~/$HOME}" __complete "${words[@]:1}" 2>/dev/null)
}
complete -o default -F _kvkeep kvkeep
)sh";
constexpr char kZshScript[] = R"sh(#compdef kvkeep
_kvkeep() {
  local -a found
  found=(${(f)"$(${~words[1]} __complete "${(@)words[2,CURRENT]}" 2>/dev/null)"})
  if (( $#found )); then compadd -a found; else _files; fi
}
if [[ $funcstack[1] == _kvkeep ]]; then _kvkeep; else compdef _kvkeep kvkeep; fi
)sh";
constexpr char kFishScript[] = R"sh(function __kvkeep_complete
    set -l words (commandline -opc)
    set -l word (commandline -ct)
    set -l found ($words[1] __complete $words[2..] "$word" 2>/dev/null)
    string join \n -- $found
    set -q found[1]; or __fish_complete_path "$word"
end
complete -c kvkeep -f -a '(__kvkeep_complete)'
)sh";

absl::Status PrintCompletionScript(const Arguments& arguments) {
  const std::string shell = arguments.GetText("shell");
  for (const auto& [name, script] : {std::pair<std::string, std::string>{"bash", kBashScript},
                                     {"zsh", kZshScript},
                                     {"fish", kFishScript}}) {
    if (!absl::EqualsIgnoreCase(shell, name)) continue;
    arguments.json() ? JsonObject().SetField("script", script).PrintIndentedJson()
                     : (void)std::fputs(script.c_str(), stdout);
    return absl::OkStatus();
  }
  return InvalidArgument("shell must be bash, zsh or fish, not \"%s\"", shell);
}

std::vector<std::string> ListOptionValues(const Option& option, const Arguments& arguments) {
  const absl::string_view kind = option.value;
  if (absl::StrContains(kind, '|')) return absl::StrSplit(kind, '|');
  std::vector<std::string> names;
  if (kind != "POOL" && kind != "CLIENT") return names;
  alarm(2);  // An unresponsive daemon must not block the shell.
  const absl::StatusOr<Client> daemon = ConnectToDaemon(arguments);
  if (!daemon.ok()) return names;
  if (kind == "POOL") {
    for (const auto& pool : daemon->ListPools().value_or(std::vector<v1::PoolStatus>())) {
      names.push_back(pool.info().name());
    }
  } else if (const auto list = daemon->ListClients({}); list.ok()) {
    for (const v1::ClientInfo& client : list->clients()) names.push_back(client.name());
  }
  return names;
}

std::vector<std::string> ListCompletions(const std::vector<std::string>& words) {
  const Command* command = &GetRootCommand();
  Options options = command->options;
  Arguments arguments;
  int operand_count = 0;
  for (size_t i = 0; i + 1 < words.size(); ++i) {
    const std::string& word = words[i];
    const auto flag = std::ranges::find_if(
        options, [&](const Option& candidate) { return word == candidate.name; });
    const auto child = std::ranges::find_if(command->commands, [&](const Command& candidate) {
      return word == candidate.name || word == candidate.alias;
    });
    if (child != command->commands.end()) {
      command = &*child;
      options = command->add_to_parser != nullptr ? Options()
                                                  : command->options + GetRootCommand().options;
    } else if (!word.starts_with('-')) {
      ++operand_count;
    } else if (flag != options.end() && *flag->value != '\0') {
      if (i + 2 == words.size()) return ListOptionValues(*flag, arguments);
      arguments.values[word] = {words[++i]};
    }
  }
  std::vector<std::string> names;
  if (words.back().starts_with('-')) {
    names.emplace_back("--help");
    for (const Option& option : options) names.emplace_back(option.name);
    return names;
  }
  if (command->name == "model" && operand_count == 0) return {"inspect", "fit"};
  for (const Option& option : options) {
    if (option.is_operand() && operand_count-- == 0) return ListOptionValues(option, arguments);
  }
  for (const Command& child : command->commands) names.push_back(child.name);
  return names;
}

}  // namespace

void PrintCompletions(const std::vector<std::string>& words) {
  for (const std::string& name : ListCompletions(words)) {
    // The shell inserts a completion into its command line, and a remote daemon controls some
    // completions.
    const bool is_shell_safe = std::ranges::all_of(
        name, [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("._-", c); });
    if (is_shell_safe && name.starts_with(words.back())) std::puts(name.c_str());
  }
}

Command MakeCompletionCommand() {
  return {"completion",
          "Print a shell script that completes commands, flags and names",
          "source <(kvkeep completion bash)\n"
          "kvkeep completion fish > ~/.config/fish/completions/kvkeep.fish",
          {{"shell", "bash|zsh|fish", "The shell", Option::kRequired}},
          PrintCompletionScript};
}

}  // namespace kvkeep::cli
