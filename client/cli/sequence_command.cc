// `kvkeep sequence`, which lists, describes and releases sequences.
#include "absl/strings/numbers.h"
#include "client/cli/command_support.h"
#include "client/cli/scope_text.h"

namespace kvkeep::cli {
namespace {

constexpr Option kClientFilter = {"--client", "CLIENT", "Only the sequences of this client"};
constexpr Option kScopeFilter = {"--scope", "SCOPE", "Only the sequences of this scope"};

absl::StatusOr<v1::ListSequencesRequest> MakeListSequencesRequest(const Arguments& arguments,
                                                                  int64_t limit) {
  v1::ListSequencesRequest request;
  request.set_limit(limit);
  v1::SequenceFilter& filter = *request.mutable_filter();
  filter.set_pool(arguments.GetText("pool"));
  filter.set_client(arguments.GetText("--client"));
  filter.set_scope(UnescapeScope(arguments.GetText("--scope")));
  // An empty flag value, such as an unset shell variable, would make the filter match more
  // sequences.
  for (const char* flag : {"--client", "--scope"}) {
    if (arguments.HasOption(flag) && arguments.GetText(flag).empty()) {
      return InvalidArgument("%s is empty", flag);
    }
  }
  if (!arguments.HasOption("id")) return request;
  uint64_t id = 0;
  if (!absl::SimpleAtoi(arguments.GetText("id"), &id)) {
    return InvalidArgument("sequence id \"%s\" is not an unsigned 64-bit integer",
                           arguments.GetText("id"));
  }
  filter.set_id(id);
  return request;
}

// Returns the first sequences that match `request`, and the total count. A filter with an id must
// match exactly one sequence.
absl::StatusOr<v1::ListSequencesResponse> FindSequences(const Client& daemon,
                                                        const v1::ListSequencesRequest& request) {
  KVKEEP_ASSIGN_OR_RETURN(v1::ListSequencesResponse list, daemon.ListSequences(request));
  const v1::SequenceFilter& filter = request.filter();
  if (list.total() == 0)
    return NotFound(
        "pool %s has no sequence that matches id=%s, --client=\"%s\" and --scope=\"%s\"",
        filter.pool(), filter.has_id() ? StrCat(filter.id()) : "any", filter.client(),
        EscapeScope(filter.scope()));
  if (!filter.has_id() || list.total() == 1) return list;
  return InvalidArgument("%d clients have a sequence %d; choose one with --client", list.total(),
                         filter.id());
}

const char* GetSequenceState(const v1::SequenceInfo& sequence) {
  return sequence.failed() ? "failed" : sequence.pending_steps() > 0 ? "stepping" : "idle";
}

// Formats the JSON directly, because JsonObject is five times slower. The id is a string, because
// jq would round a 64-bit number.
std::string FormatSequenceJson(const std::string& pool, const v1::SequenceInfo& sequence) {
  return StrCat(R"({"pool":)", QuoteJsonString(pool), R"(,"id":")", sequence.id(), R"(","client":)",
                QuoteJsonString(sequence.client()), R"(,"scope":)",
                QuoteJsonString(EscapeScope(sequence.scope())), R"(,"scope_tag":)",
                QuoteJsonString(sequence.scope_tag()), R"(,"length":)", sequence.length(),
                R"(,"reserved":)", sequence.reserved(), R"(,"cached_tokens":)",
                sequence.cached_tokens(), R"(,"pages":)", sequence.pages(), R"(,"pending_steps":)",
                sequence.pending_steps(), R"(,"failed":)", sequence.failed() ? "true}" : "false}");
}

absl::Status ListSequences(const Arguments& arguments) {
  KVKEEP_ASSIGN_OR_RETURN(const int64_t limit, GetListLimit(arguments));
  KVKEEP_ASSIGN_OR_RETURN(v1::ListSequencesRequest request,
                          MakeListSequencesRequest(arguments, limit));
  KVKEEP_ASSIGN_OR_RETURN(const Client daemon, ConnectToDaemon(arguments));
  std::vector<std::string> pools = {arguments.GetText("pool")};
  if (!arguments.HasOption("pool")) {
    KVKEEP_ASSIGN_OR_RETURN(const std::vector<v1::PoolStatus> pool_statuses, daemon.ListPools());
    pools.clear();
    for (const v1::PoolStatus& pool : pool_statuses) pools.push_back(pool.info().name());
  }
  std::vector<v1::ListSequencesResponse> lists(pools.size());
  std::vector<std::pair<const std::string*, const v1::SequenceInfo*>> entries;
  int64_t total = 0;
  for (size_t i = 0; i < pools.size(); ++i) {
    request.mutable_filter()->set_pool(pools[i]);
    absl::StatusOr<v1::ListSequencesResponse> list = daemon.ListSequences(request);
    // The pool may have been deleted since it was listed.
    if (absl::IsNotFound(list.status()) && !arguments.HasOption("pool")) continue;
    KVKEEP_ASSIGN_OR_RETURN(lists[i], std::move(list));
    total += lists[i].total();
    for (const v1::SequenceInfo& sequence : lists[i].sequences())
      entries.emplace_back(&pools[i], &sequence);
  }
  if (arguments.json()) {
    PrintJsonArray(entries, [](const auto& sequence) {
      return FormatSequenceJson(*sequence.first, *sequence.second);
    });
  } else {
    Table table = {{"POOL", "ID", "CLIENT", "SCOPE", "TOKENS", "CACHED", "PAGES", "STATE"}};
    for (const auto& [pool, sequence] : entries) {
      table.push_back({*pool, StrCat(sequence->id()), sequence->client(),
                       FormatScope(sequence->scope()), StrCat(sequence->length()),
                       StrCat(sequence->cached_tokens()), StrCat(sequence->pages()),
                       GetSequenceState(*sequence)});
    }
    PrintTable(table);
  }
  PrintTruncationNotice(std::ssize(entries), total);
  return absl::OkStatus();
}

absl::Status DescribeSequence(const Arguments& arguments) {
  KVKEEP_ASSIGN_OR_RETURN(const v1::ListSequencesRequest request,
                          MakeListSequencesRequest(arguments, 1));
  KVKEEP_ASSIGN_OR_RETURN(const Client daemon, ConnectToDaemon(arguments));
  KVKEEP_ASSIGN_OR_RETURN(const v1::ListSequencesResponse list, FindSequences(daemon, request));
  const v1::SequenceInfo& sequence = list.sequences(0);
  if (arguments.json()) {
    std::puts(FormatSequenceJson(request.filter().pool(), sequence).c_str());
    return absl::OkStatus();
  }
  PrintTable(
      {{"Id", StrCat(sequence.id())},
       {"Pool", request.filter().pool()},
       {"Client", sequence.client()},
       {"Scope", FormatScope(sequence.scope())},
       {"Tokens", StrFormat("%d committed, %d in flight, %d found cached", sequence.length(),
                            sequence.reserved() - sequence.length(), sequence.cached_tokens())},
       {"Pages", StrCat(sequence.pages())},
       {"State", StrFormat("%s, with %s", GetSequenceState(sequence),
                           FormatCount(sequence.pending_steps(), "open step"))}});
  return absl::OkStatus();
}

absl::Status ReleaseSequences(const Arguments& arguments) {
  if (!arguments.HasOption("id") && !arguments.HasOption("--client") &&
      !arguments.HasOption("--scope")) {
    return absl::InvalidArgumentError("specify a sequence's id, --client or --scope");
  }
  KVKEEP_ASSIGN_OR_RETURN(const v1::ListSequencesRequest request,
                          MakeListSequencesRequest(arguments, 1));
  KVKEEP_ASSIGN_OR_RETURN(const Client daemon, ConnectToDaemon(arguments));
  KVKEEP_ASSIGN_OR_RETURN(const v1::ListSequencesResponse list, FindSequences(daemon, request));
  v1::SequenceFilter filter = request.filter();
  if (filter.has_id()) filter.set_client(list.sequences(0).client());
  const std::string description =
      FormatCount(list.total(), "live sequence") + " of pool " + filter.pool();
  KVKEEP_RETURN_IF_ERROR(ConfirmAction(arguments.HasOption("--yes"), "release " + description));
  KVKEEP_ASSIGN_OR_RETURN(const int64_t released, (ProgressIndicator("Releasing " + description),
                                                   daemon.ReleaseSequences(filter)));
  return PrintResult(arguments, JsonObject().SetField("released", released),
                     StrFormat("Released %s.", FormatCount(released, "sequence")));
}

}  // namespace

Command MakeSequenceCommand() {
  return {.name = "sequence",
          .summary = "List, describe and release sequences",
          .commands = {{"list",
                        "Show each pool's sequences, those with most pages first",
                        "kvkeep sequence list llama --scope llama@v1 --limit 10",
                        {{"pool", "POOL", "Only the sequences of this pool"},
                         kClientFilter,
                         kScopeFilter,
                         kLimitFlag},
                        ListSequences},
                       {"describe",
                        "Show one sequence",
                        "kvkeep sequence describe llama 8125531907264410113",
                        {kPoolOperand,
                         {"id", "ID", "The id of the sequence", Option::kRequired},
                         kClientFilter},
                        DescribeSequence},
                       {"release",
                        "Release sequences of any client; their indexed pages stay cached",
                        "kvkeep sequence release llama 8125531907264410113\n"
                        "kvkeep sequence release llama --client 3f9a1c07b2e4 --yes",
                        {kPoolOperand,
                         {"id", "ID", "Only the sequence with this id"},
                         kClientFilter,
                         kScopeFilter,
                         kYesFlag},
                        ReleaseSequences}},
          .alias = "sequences"};
}

}  // namespace kvkeep::cli
