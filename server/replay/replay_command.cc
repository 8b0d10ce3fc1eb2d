#include "server/replay/replay_command.h"

#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cmath>
#include <memory>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"
#include "server/cache/base/limits.h"
#include "server/replay/replayer.h"

namespace kvkeep {
namespace {

constexpr std::array kTierFlags = {"--host-tokens", "--disk-tokens"};

struct ReplayArguments {
  std::string trace;
  std::string capacity_tokens;
  std::array<std::string, 2> tier_tokens;
  std::string page_tokens = "16";
  std::string policy = "default";
  bool json = false;
};

// Parses a decimal token count with an optional suffix k, M or G, which are powers of 1000.
absl::StatusOr<int64_t> ParseTokenCount(const char* flag, const std::string& text,
                                        int64_t max_value) {
  const std::string lower = absl::AsciiStrToLower(text);
  absl::string_view number = absl::StripAsciiWhitespace(lower);
  const double multiplier = absl::ConsumeSuffix(&number, "k")   ? 1e3
                            : absl::ConsumeSuffix(&number, "m") ? 1e6
                            : absl::ConsumeSuffix(&number, "g") ? 1e9
                                                                : 1;
  double value = 0;
  const bool parsed = absl::SimpleAtod(number, &value);
  value *= multiplier;
  if (parsed && value >= 1 && value <= static_cast<double>(max_value) &&
      (multiplier > 1 || value == std::floor(value))) {
    return std::llround(value);
  }
  return InvalidArgument("%s is %s, not a count from 1 to %d such as 512, 500k or 1.5M", flag,
                         Quote(text), max_value);
}

void PrintReplayReport(const ReplayArguments& arguments, int32_t page_tokens,
                       const ReplayResult& result) {
  const int64_t capacity_tokens = result.capacity_pages * page_tokens;
  const auto [host_hit_tokens, disk_hit_tokens] = result.loaded_tokens;
  const int64_t pool_hit_tokens = result.hit_tokens - host_hit_tokens - disk_hit_tokens;
  if (arguments.json) {
    absl::PrintF(
        R"({"policy": "%s", "capacity_tokens": %d, "page_tokens": %d, "requests": %d, )"
        R"("oversized_requests": %d, "input_tokens": %d, "hit_tokens": %d, "evicted_pages": %d, )"
        R"("hit_tokens_by_tier": {"pool": %d, "host": %d, "disk": %d}, )"
        "\"hit_rate\": %.8f}\n",
        arguments.policy, capacity_tokens, page_tokens, result.requests, result.oversized_requests,
        result.input_tokens, result.hit_tokens, result.evicted_pages, pool_hit_tokens,
        host_hit_tokens, disk_hit_tokens, result.hit_rate());
    return;
  }
  absl::PrintF("policy         %s\n", arguments.policy);
  absl::PrintF("capacity       %d tokens, in %d pages of %d\n", capacity_tokens,
               result.capacity_pages, page_tokens);
  absl::PrintF("requests       %d\n", result.requests);
  if (result.oversized_requests > 0) {
    absl::PrintF("too large      %d, counted as misses\n", result.oversized_requests);
  }
  absl::PrintF("input tokens   %d\n", result.input_tokens);
  absl::PrintF("hit tokens     %d\n", result.hit_tokens);
  const auto print_tier_hits = [&](const char* label, int64_t tokens) {
    absl::PrintF("  %-12s %d, %.2f%% of the input\n", label, tokens,
                 100.0 * static_cast<double>(tokens) /
                     static_cast<double>(std::max<int64_t>(result.input_tokens, 1)));
  };
  if (arguments.tier_tokens != decltype(arguments.tier_tokens)()) {
    print_tier_hits("in the pool", pool_hit_tokens);
    print_tier_hits("from host", host_hit_tokens);
    print_tier_hits("from disk", disk_hit_tokens);
  }
  absl::PrintF("evicted pages  %d\n", result.evicted_pages);
  absl::PrintF("hit rate       %.2f%%\n", 100 * result.hit_rate());
}

absl::Status RunReplay(const ReplayArguments& arguments) {
  ReplayOptions options;
  KVKEEP_ASSIGN_OR_RETURN(options.page_tokens,
                          ParseTokenCount("--page-tokens", arguments.page_tokens, kMaxPageTokens));
  KVKEEP_ASSIGN_OR_RETURN(options.capacity_tokens,
                          ParseTokenCount("--capacity-tokens", arguments.capacity_tokens,
                                          Replayer::kMaxPages * options.page_tokens));
  for (size_t i = 0; i < kTierFlags.size(); ++i) {
    if (arguments.tier_tokens[i].empty()) continue;
    KVKEEP_ASSIGN_OR_RETURN(options.tier_tokens[i],
                            ParseTokenCount(kTierFlags[i], arguments.tier_tokens[i],
                                            Replayer::kMaxPages * options.page_tokens));
  }
  options.eviction = arguments.policy == "lru" ? EvictionKind::kLru : EvictionKind::kDefault;
  KVKEEP_ASSIGN_OR_RETURN(Replayer replayer, Replayer::Create(options));
  const bool shows_progress = isatty(STDERR_FILENO);
  const absl::Status replay_status = ReadTrace(arguments.trace, [&](const TraceRequest& request) {
    if (const ReplayResult& result = replayer.result();
        shows_progress && result.requests % 4096 == 4095) {
      absl::FPrintF(stderr, "\r%d requests, %.1f%% hit\033[K", result.requests,
                    100 * result.hit_rate());
    }
    return replayer.ServeRequest(request);
  });
  if (shows_progress) std::fputs("\r\033[K", stderr);
  KVKEEP_RETURN_IF_ERROR(replay_status);
  if (replayer.result().requests == 0) {
    return InvalidArgument("%s: the trace has no requests", EscapeText(arguments.trace));
  }
  PrintReplayReport(arguments, options.page_tokens, replayer.result());
  return absl::OkStatus();
}

}  // namespace

void AddReplayCommand(CLI::App& app, absl::Status& result) {
  auto arguments = std::make_shared<ReplayArguments>();
  CLI::App& command =
      *app.add_subcommand("replay", "Compute a trace's hit rate for a given pool capacity");
  command.footer("Example:\n  kvkeep replay trace.jsonl.xz --capacity-tokens 3M --page-tokens 16");
  command.add_option("TRACE", arguments->trace, "Mooncake-format JSON lines, .xz, or - for stdin")
      ->required();
  command
      .add_option("--capacity-tokens", arguments->capacity_tokens,
                  "The pool's capacity in tokens, such as 500000, 500k or 1.5M")
      ->type_name("N")
      ->required();
  command
      .add_option(kTierFlags[0], arguments->tier_tokens[0], "The host tier's capacity in tokens")
      ->type_name("N");
  command
      .add_option(kTierFlags[1], arguments->tier_tokens[1], "The disk tier's capacity in tokens")
      ->type_name("N");
  command.add_option("--page-tokens", arguments->page_tokens, "The number of tokens per page")
      ->type_name("N")
      ->capture_default_str();
  command.add_option("--policy", arguments->policy, "The eviction policy")
      ->transform(CLI::IsMember({"default", "lru"}, CLI::ignore_case))
      ->capture_default_str();
  command.add_flag("--json", arguments->json, "Print one JSON object");
  command.callback([arguments, &result] { result = RunReplay(*arguments); });
}

}  // namespace kvkeep
