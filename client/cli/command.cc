#include "client/cli/command.h"

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"
#include "server/model/model_command.h"
#include "server/replay/replay_command.h"

namespace kvkeep::cli {
namespace {

Option MakeTcpOption(const char* name, const char* value, const char* help) {
  return {name, value, help, Option::kOptional, "Over TCP"};
}

}  // namespace

std::string Arguments::GetText(const std::string& name) const {
  return HasOption(name) ? values.at(name).back() : "";
}

absl::StatusOr<int64_t> Arguments::GetInteger(const std::string& name, int64_t default_value,
                                              int64_t min_value, int64_t max_value) const {
  int64_t value = default_value;
  if (!HasOption(name) ||
      (absl::SimpleAtoi(GetText(name), &value) && value >= min_value && value <= max_value)) {
    return value;
  }
  return InvalidArgument("%s is %s; expected an integer from %d to %d", name, Quote(GetText(name)),
                         min_value, max_value);
}

absl::StatusOr<absl::Duration> Arguments::GetDuration(const std::string& name,
                                                      absl::Duration default_value) const {
  if (!HasOption(name)) return default_value;
  std::string text = absl::StrReplaceAll(absl::AsciiStrToLower(GetText(name)), {{" ", ""}});
  const bool is_in_days = text.ends_with('d');
  if (is_in_days) text.back() = 'h';
  if (!text.empty() && absl::ascii_isdigit(text.back())) text += 's';
  absl::Duration duration;
  if (absl::ParseDuration(text, &duration) && duration >= absl::ZeroDuration() &&
      duration < absl::InfiniteDuration()) {
    return is_in_days ? 24 * duration : duration;
  }
  return InvalidArgument("%s is %s; expected a duration such as 500ms, 90s, 10m, 2h or 7d", name,
                         Quote(GetText(name)));
}

const Command& GetRootCommand() {
  static const Command root = {
      .name = "kvkeep",
      .summary =
          "Administers a kvkeep daemon. Without --address, it connects to the daemon in "
          "$KVKEEP_RUNTIME_DIR, or else /tmp/kvkeep-UID.",
      .examples =
          "kvkeep pool create llama --config Llama-3.1-8B/ --size 8GiB\n"
          "kvkeep top\n"
          "kvkeep pool resize --help",
      .options =
          {{"--json", "", "Print JSON"},
           MakeTcpOption("--address", "HOST:PORT", "Address of the daemon ($KVKEEP_ADDRESS)"),
           MakeTcpOption("--token-file", "FILE",
                         "File with the bearer token ($KVKEEP_TOKEN_FILE, or $KVKEEP_TOKEN)"),
           MakeTcpOption("--ca", "FILE", "CA of the daemon's certificate ($KVKEEP_CA)"),
           MakeTcpOption("--cert", "FILE", "Client certificate ($KVKEEP_CERT)"),
           MakeTcpOption("--key", "FILE", "Private key of the client certificate ($KVKEEP_KEY)")},
      .commands = {
          MakeStatusCommand(),
          MakeTopCommand(),
          MakePoolCommand(),
          MakeSequenceCommand(),
          MakeClientCommand(),
          MakePrefixCommand(),
          MakeRestartCommand(),
          MakeDoctorCommand(),
          MakeBenchCommand(),
          {.name = "model",
           .summary = "Show a model's KV cache geometry, and how many tokens fit in a pool",
           .add_to_parser = AddModelCommand},
          {.name = "replay",
           .summary = "Compute a trace's hit rate at a given capacity",
           .add_to_parser = AddReplayCommand},
          MakeCompletionCommand()}};
  return root;
}

}  // namespace kvkeep::cli
