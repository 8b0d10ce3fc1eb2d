// `kvkeep prefix`, which matches, pins and drops cached prefixes.
#include <algorithm>
#include <array>
#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "client/cli/command_support.h"
#include "client/cli/scope_text.h"
#include "kernels/base/file_reader.h"
#include "proto/cpp/fields.h"

namespace kvkeep::cli {
namespace {

constexpr int64_t kMaxTokensFileBytes = 256 << 20;
constexpr std::array kPromptFlags = {"--tokens", "--tokens-file", "--keys", "--keys-file"};
constexpr Option kScopeFlag = {
    "--scope", "SCOPE", "The scope, as the engine passes it or as listed", Option::kRequired};

Options GetPromptOptions() {
  return {kPoolOperand,
          kScopeFlag,
          {"--tokens", "ID,...", "The prompt's token ids"},
          {"--tokens-file", "FILE",
           "File of token ids, as a JSON list or separated by spaces; - is standard input"},
          {"--keys", "HEX,...", "The keys of leased pages, in hexadecimal, instead of tokens"},
          {"--keys-file", "FILE", "File of such keys, as a JSON list or separated by spaces"},
          {"--max-tokens", "N", "The sequences' max_tokens, if the cos/sin table depends on it"},
          {"--rope-mode", "normal|none|inline",
           "The sequences' RoPE mode, if it differs from the pool's"}};
}

// Appends the key that `text` encodes in hexadecimal, with optional JSON quotes.
absl::Status AddPromptKey(absl::string_view text, v1::Prompt& prompt) {
  if (text.size() > 2 && text.front() == '"' && text.back() == '"') {
    text = text.substr(1, text.size() - 2);
  }
  if (text.size() % 2 != 0 || !std::ranges::all_of(text, absl::ascii_isxdigit)) {
    return InvalidArgument("key %d is \"%s\"; expected an even number of hexadecimal digits",
                           prompt.keys_size() + 1, text.substr(0, 40));
  }
  prompt.add_keys(absl::HexStringToBytes(text));
  return absl::OkStatus();
}

absl::Status AddPromptToken(absl::string_view text, v1::Prompt& prompt) {
  uint32_t id = 0;
  if (const auto result = std::from_chars(text.begin(), text.end(), id);
      result.ptr != text.end() || result.ec != std::errc()) {
    return InvalidArgument("token %d is \"%s\"; expected an unsigned 32-bit token id",
                           prompt.tokens_size() + 1, text.substr(0, 40));
  }
  prompt.add_tokens(id);
  return absl::OkStatus();
}

// Adds the tokens or keys of `flag`, which is one of kPromptFlags, to `prompt`.
absl::Status ReadPromptItems(const Arguments& arguments, const std::string& flag,
                             v1::Prompt& prompt) {
  const bool has_keys = flag.starts_with("--keys");
  std::string text = arguments.GetText(flag);
  if (flag.ends_with("-file")) {
    KVKEEP_ASSIGN_OR_RETURN(text,
                            ReadTextFile(text == "-" ? "/dev/stdin" : text, kMaxTokensFileBytes,
                                         has_keys ? "list of keys" : "list of tokens"));
  }
  // A tokenizer may have wrapped the list in a batch of size one.
  absl::string_view list = absl::StripAsciiWhitespace(text);
  while (list.size() >= 2 && list.front() == '[' && list.back() == ']') {
    list = absl::StripAsciiWhitespace(list.substr(1, list.size() - 2));
  }
  const auto is_separator = [](char c) { return c == ',' || absl::ascii_isspace(c); };
  for (const char* cursor = list.begin();
       (cursor = std::find_if_not(cursor, list.end(), is_separator)) != list.end();) {
    const char* const end = std::find_if(cursor, list.end(), is_separator);
    const absl::string_view item(cursor, end - cursor);
    KVKEEP_RETURN_IF_ERROR(has_keys ? AddPromptKey(item, prompt) : AddPromptToken(item, prompt));
    cursor = end;
  }
  if (!prompt.tokens().empty() || !prompt.keys().empty()) return absl::OkStatus();
  return InvalidArgument("%s is empty; expected at least one %s", flag,
                         has_keys ? "key" : "token id");
}

// Returns the prompt's length, in which each key counts as one page of `pool`.
int64_t CountPromptTokens(const v1::Prompt& prompt, const client::Pool& pool) {
  return prompt.tokens_size() + int64_t{prompt.keys_size()} * pool.info().page_tokens();
}

absl::StatusOr<v1::Prompt> ParsePrompt(const Arguments& arguments) {
  const auto is_given = [&](const char* flag) { return arguments.HasOption(flag); };
  if (std::ranges::count_if(kPromptFlags, is_given) != 1) {
    return InvalidArgument("specify exactly one of %s", absl::StrJoin(kPromptFlags, ", "));
  }
  v1::Prompt prompt;
  prompt.set_scope(UnescapeScope(arguments.GetText("--scope")));
  KVKEEP_RETURN_IF_ERROR(
      ReadPromptItems(arguments, *std::ranges::find_if(kPromptFlags, is_given), prompt));
  for (const auto& [flag, field] :
       {std::pair{"--max-tokens", "max_tokens"}, {"--rope-mode", "rope_mode"}}) {
    if (!arguments.HasOption(flag)) continue;
    KVKEEP_RETURN_IF_ERROR(SetFieldFromText(prompt, *prompt.GetDescriptor()->FindFieldByName(field),
                                            arguments.GetText(flag)));
  }
  return prompt;
}

absl::Status ListPins(const Arguments& arguments) {
  KVKEEP_ASSIGN_OR_RETURN(const int64_t limit, GetListLimit(arguments));
  v1::ListPinsRequest request;
  request.set_pool(arguments.GetText("pool"));
  request.set_scope(UnescapeScope(arguments.GetText("--scope")));
  request.set_limit(limit);
  KVKEEP_ASSIGN_OR_RETURN(const Client daemon, ConnectToDaemon(arguments));
  KVKEEP_ASSIGN_OR_RETURN(const v1::ListPinsResponse list, daemon.ListPins(request));
  if (arguments.json()) {
    PrintJsonArray(list.pins(), [](const v1::PinInfo& pin) {
      return JsonObject(pin).SetField("scope", EscapeScope(pin.scope())).ToJsonLine();
    });
  } else {
    Table table = {{"SCOPE", "PAGES", "ENDS-IN"}};
    for (const v1::PinInfo& pin : list.pins()) {
      table.push_back({FormatScope(pin.scope()), StrCat(pin.pages()),
                       FormatShortDuration(absl::Seconds(pin.seconds_left()))});
    }
    PrintTable(table);
  }
  PrintTruncationNotice(list.pins_size(), list.total());
  return absl::OkStatus();
}

absl::Status MatchPrefix(const Arguments& arguments) {
  KVKEEP_ASSIGN_OR_RETURN(const v1::Prompt prompt, ParsePrompt(arguments));
  KVKEEP_ASSIGN_OR_RETURN(const client::Pool pool, OpenPool(arguments));
  KVKEEP_ASSIGN_OR_RETURN(const int32_t cached_tokens, pool.Match(prompt));
  const int64_t prompt_tokens = CountPromptTokens(prompt, pool);
  return PrintResult(
      arguments,
      JsonObject().SetField("tokens", prompt_tokens).SetField("cached_tokens", cached_tokens),
      StrFormat("%d of %d tokens would be found cached.", cached_tokens, prompt_tokens));
}

absl::Status SetPinDuration(const Arguments& arguments, absl::Duration duration) {
  KVKEEP_ASSIGN_OR_RETURN(const v1::Prompt prompt, ParsePrompt(arguments));
  KVKEEP_ASSIGN_OR_RETURN(const client::Pool pool, OpenPool(arguments));
  KVKEEP_ASSIGN_OR_RETURN(const int32_t tokens,
                          (ProgressIndicator("Loading the prefix"), pool.Pin(prompt, duration)));
  if (tokens == 0) {
    return NotFound("pool %s has no whole page of this prompt cached in scope \"%s\"",
                    pool.info().name(), EscapeScope(prompt.scope()));
  }
  const int64_t prompt_tokens = CountPromptTokens(prompt, pool);
  return PrintResult(
      arguments,
      JsonObject()
          .SetField("tokens", prompt_tokens)
          .SetField("cached_tokens", tokens)
          .SetField("seconds", absl::ToDoubleSeconds(duration)),
      duration == absl::ZeroDuration()
          ? StrFormat("The prompt has no pin now; %d of its tokens are cached.", tokens)
          : StrFormat("Pinned %d of %d tokens for %s.", tokens, prompt_tokens,
                      FormatShortDuration(duration)));
}

absl::Status PinPrefix(const Arguments& arguments) {
  KVKEEP_ASSIGN_OR_RETURN(const absl::Duration duration,
                          arguments.GetDuration("--for", absl::Hours(1)));
  return SetPinDuration(arguments, duration);
}

absl::Status UnpinPrefix(const Arguments& arguments) {
  return SetPinDuration(arguments, absl::ZeroDuration());
}

absl::Status DropScope(const Arguments& arguments) {
  const std::string scope = UnescapeScope(arguments.GetText("--scope"));
  KVKEEP_ASSIGN_OR_RETURN(const client::Pool pool, OpenPool(arguments));
  const std::string description =
      StrFormat("scope \"%s\" from pool %s", EscapeScope(scope), pool.info().name());
  KVKEEP_RETURN_IF_ERROR(
      ConfirmAction(arguments.HasOption("--yes"), "drop " + description + " and its tiers"));
  KVKEEP_ASSIGN_OR_RETURN(const int64_t pages,
                          (ProgressIndicator("Dropping " + description), pool.DropScope(scope)));
  if (pages == 0) {
    return NotFound("pool %s and its tiers have no page of scope \"%s\"", pool.info().name(),
                    EscapeScope(scope));
  }
  return PrintResult(arguments,
                     JsonObject().SetField("dropped", EscapeScope(scope)).SetField("pages", pages),
                     StrFormat("Dropped %s: %s.", description, FormatCount(pages, "page")));
}

absl::Status FlushPrefixes(const Arguments& arguments) {
  KVKEEP_ASSIGN_OR_RETURN(const client::Pool pool, OpenPool(arguments));
  const std::string description = StrFormat("every cached prefix of pool %s", pool.info().name());
  KVKEEP_RETURN_IF_ERROR(
      ConfirmAction(arguments.HasOption("--yes"), "drop " + description + " and its tiers"));
  KVKEEP_RETURN_IF_ERROR((ProgressIndicator("Dropping " + description), pool.Clear()));
  return PrintResult(arguments, JsonObject().SetField("flushed", pool.info().name()),
                     "Dropped " + description + ".");
}

}  // namespace

Command MakePrefixCommand() {
  return {
      .name = "prefix",
      .summary = "Look up, pin, drop and flush cached prefixes",
      .commands = {{"list",
                    "Show a pool's pinned prefixes",
                    "kvkeep prefix list llama",
                    {kPoolOperand, {"--scope", "SCOPE", "Only the pins of this scope"}, kLimitFlag},
                    ListPins},
                   {"match", "Show how much of a prompt is cached",
                    "kvkeep prefix match llama --scope llama@v1 --tokens-file prompt.json\n"
                    "kvkeep prefix match raw --scope llama@v1 --keys 6b657931,6b657932",
                    GetPromptOptions(), MatchPrefix},
                   {"pin", "Keep a prompt's cached pages from being evicted",
                    "kvkeep prefix pin llama --scope llama@v1 --tokens-file system.json --for 12h",
                    GetPromptOptions() +
                        Options{{"--for", "TIME", "Duration of the pin (default: 1h)"}},
                    PinPrefix},
                   {"unpin", "Remove a prompt's pin",
                    "kvkeep prefix unpin llama --scope llama@v1 --tokens-file system.json",
                    GetPromptOptions(), UnpinPrefix},
                   {"drop",
                    "Invalidate the cached prefixes of one scope; live sequences are unaffected",
                    "kvkeep prefix drop llama --scope llama@v1 --yes",
                    {kPoolOperand, kScopeFlag, kYesFlag},
                    DropScope},
                   {"flush",
                    "Invalidate all cached prefixes of a pool; live sequences are unaffected",
                    "kvkeep prefix flush llama --yes",
                    {kPoolOperand, kYesFlag},
                    FlushPrefixes}},
      .alias = "prefixes"};
}

}  // namespace kvkeep::cli
