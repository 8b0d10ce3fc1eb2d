#include "server/cache/cache.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_join.h"
#include "kernels/base/status_macros.h"
#include "server/cache/base/archive.h"
#include "server/cache/base/limits.h"
#include "server/cache/pages/page_ref_table.h"
#include "server/cache/pages/pin_set.h"
#include "server/cache/pages/prefix_match.h"
#include "server/cache/sequence/row_locations.h"
#include "server/cache/sequence/sequence_registry.h"
#include "server/cache/step/step_planner.h"
#include "server/cache/step/step_tracker.h"

namespace kvkeep {
namespace {

// Increment kSnapshotVersion with any change to the output of a SerializeState method, except
// within the eviction policy's section, which has its own version.
constexpr uint32_t kSnapshotVersion = 3;

// Hashes the options that a snapshot depends on, which exclude the eviction kind.
PageKey HashCacheOptions(const CacheOptions& options) {
  ExtraKeyBuilder builder;
  builder.AddPoolOptions(options).AddInt(options.capacity_pages).AddInt(options.max_tokens);
  builder.AddInt(static_cast<int32_t>(options.rope_mode));
  for (const int32_t row_count : options.table_rows) builder.AddInt(row_count);
  return builder.BuildKey();
}

// Reports the tokens of key `index` of `key_list`, which must have tokens.
void NotifyKeyTokens(const PageAllocator& allocator, const PromptContent& key_list,
                     int32_t page_tokens, int32_t index) {
  const int32_t begin = index * page_tokens;
  std::vector<MediaSpan> media;
  const auto get_end = [](const MediaSpan& span) { return span.begin + span.length; };
  for (auto span = std::ranges::upper_bound(key_list.media, begin, {}, get_end);
       span != key_list.media.end() && span->begin < begin + page_tokens; ++span) {
    media.push_back({span->begin - begin, span->length, span->digest});
  }
  allocator.NotifyLeasedPageTokens(
      {key_list.scope, key_list.keys[index],
       index == 0 ? std::nullopt : std::optional(key_list.keys[index - 1]),
       absl::MakeConstSpan(key_list.tokens).subspan(begin, page_tokens), media});
}

}  // namespace

absl::Status CheckCacheOptions(const CacheOptions& options) {
  if (options.page_tokens < 1 || options.page_tokens > kMaxPageTokens) {
    return InvalidArgument("page_tokens must be 1 to %d; got %d", kMaxPageTokens,
                           options.page_tokens);
  }
  // Slot numbers are 32-bit, and the padding page has slots too.
  const int32_t max_pages = INT32_MAX / options.page_tokens - 1;
  if (options.capacity_pages < 1 || options.capacity_pages > max_pages) {
    return InvalidArgument("a pool must have 1 to %d pages of %d tokens; got %d", max_pages,
                           options.page_tokens, options.capacity_pages);
  }
  if (options.initial_capacity_pages < 0 ||
      options.initial_capacity_pages > options.capacity_pages) {
    return InvalidArgument("the initial capacity is %d pages; expected at most max_pages=%d",
                           options.initial_capacity_pages, options.capacity_pages);
  }
  if (options.max_tokens < 1 || options.max_tokens > kMaxSequenceTokens) {
    return InvalidArgument("max_tokens is %d; expected 1 to %d", options.max_tokens,
                           kMaxSequenceTokens);
  }
  if (options.groups.empty() || options.groups.size() > kMaxGroups) {
    return InvalidArgument("a pool must have 1 to %d layer groups; got %d", kMaxGroups,
                           options.groups.size());
  }
  for (const GroupOptions& group : options.groups) {
    if (group.kind != GroupOptions::Kind::kFull && group.window_tokens < 1) {
      return InvalidArgument("a layer group has a window of %d tokens; expected 1 or more",
                             group.window_tokens);
    }
  }
  if (options.position_axes != 1 && options.position_axes != 3) {
    return InvalidArgument("position_axes must be 1 or 3; got %d", options.position_axes);
  }
  const std::vector<int32_t>& rows = options.table_rows;
  if (!rows.empty() && (rows.front() < 1 || rows.back() < options.max_tokens ||
                        std::ranges::adjacent_find(rows, std::greater_equal()) != rows.end() ||
                        std::accumulate(rows.begin(), rows.end(), int64_t{0}) > INT32_MAX)) {
    return InvalidArgument(
        "the RoPE tables' row counts must increase to max_tokens=%d and sum to less than 2^31; got "
        "%s",
        options.max_tokens, absl::StrJoin(rows, ", "));
  }
  return absl::OkStatus();
}

struct Cache::Impl {
  explicit Impl(CacheOptions options) : context(std::move(options)) {}

  PrefixMatch FindPrefix(const Prompt& prompt, int32_t max_tokens) const {
    return FindLongestPrefix(context.options, context.allocator, prompt.content(), max_tokens);
  }

  // Applies `mutate`, which returns a status, to a sequence, and propagates the change to its
  // steps.
  template <typename Function>
  absl::StatusOr<SequenceState> MutateSequence(ClientId client, SequenceId id, Function mutate) {
    KVKEEP_ASSIGN_OR_RETURN(Sequence* const sequence, sequences.FindSequence(client, id));
    if (absl::Status status = mutate(*sequence); !status.ok()) {
      return AddSequenceContext(id, status);
    }
    steps.HandleSequenceChange(*sequence);
    return sequence->state();
  }

  void ReleaseSequence(ClientId client, Sequence& sequence, bool preempt) {
    sequences.UnregisterSequence(client, sequence.id());
    sequence.ReleaseSequence(preempt);
    steps.HandleSequenceChange(sequence);
  }

  // Drops `scope`, or every scope. Returns the number of unindexed pages.
  int64_t DropScopes(std::optional<ScopeTag> scope) {
    sequences.ForEachSequence([&](Sequence& sequence) {
      if (!scope || sequence.scope() == *scope) sequence.DisableIndexing();
    });
    pins.RemovePins(scope);
    leases.InvalidateScope(scope);
    return context.allocator.UnindexScope(scope);
  }

  PageArray<PageRefCounts> CountRefs() const {
    PageArray<PageRefCounts> refs(context.options.capacity_pages);
    sequences.ForEachSequence([&](const Sequence& sequence) { sequence.CountRefs(refs); });
    pins.CountRefs(refs);
    reads.CountRefs(refs);
    leases.CountRefs(refs);
    return refs;
  }

  // Loading checks the range of each field; CheckInvariants checks their consistency afterwards.
  void SerializeState(Archive& archive) {
    uint32_t version = kSnapshotVersion;
    archive.SerializeRaw(version);
    archive.CheckCondition(version >= 1 && version <= kSnapshotVersion,
                           "its format version is %d; expected 1 to %d", version, kSnapshotVersion);
    archive.set_version(version);
    const PageKey expected_hash = HashCacheOptions(context.options);
    PageKey options_hash = expected_hash;
    archive.SerializeRaw(options_hash);
    archive.CheckCondition(options_hash == expected_hash,
                           "it was saved by a pool with other options: hash %016x, expected %016x",
                           options_hash.words[0], expected_hash.words[0]);
    reads.SerializeLastId(archive);
    archive.SerializeCounter(queried_tokens);
    archive.SerializeCounter(hit_tokens);
    steps.SerializeState(archive);
    pins.SerializeState(archive);
    reads.SerializeState(archive);
    if (version >= 3) leases.SerializeState(archive);
    if (archive.ok()) context.allocator.SerializeState(archive, CountRefs());
  }

  SequenceContext context;
  SequenceRegistry sequences;
  StepPlanner planner{context};
  StepTracker steps{context, sequences};
  PinSet pins{context.allocator};
  PageRefTable reads{context.allocator};
  LeaseTable leases{context.allocator, context.options.capacity_pages};
  int64_t queried_tokens = 0;
  int64_t hit_tokens = 0;
};

Cache::Cache(CacheOptions options) : impl_(std::make_unique<Impl>(std::move(options))) {}
Cache::Cache(Cache&&) noexcept = default;
Cache& Cache::operator=(Cache&&) noexcept = default;
Cache::~Cache() = default;

const CacheOptions& Cache::options() const { return impl_->context.options; }

CacheStats Cache::GetStats() const {
  const PageAllocator& allocator = impl_->context.allocator;
  return {.pages = allocator.GetCounts(),
          .sequences = impl_->sequences.registered_count(),
          .sequence_tokens = impl_->context.sequence_tokens,
          .steps = impl_->steps.created_step_count(),
          .queried_tokens = impl_->queried_tokens,
          .hit_tokens = impl_->hit_tokens,
          .evicted_pages = allocator.evicted_page_count(),
          .usable_pages = allocator.page_limit()};
}

int64_t Cache::GetSequenceBytes(std::optional<ClientId> client) const {
  const SequenceMemory& memory = impl_->sequences.memory();
  return client ? memory.GetClientBytes(*client) : memory.total_bytes();
}

void Cache::SetObsoletePageMarking(bool enabled) {
  impl_->context.marks_obsolete_pages = enabled && impl_->context.has_windowed_groups;
}

std::vector<Cache::SequenceEntry> Cache::ListSequences() const {
  std::vector<SequenceEntry> entries;
  entries.reserve(impl_->sequences.registered_count());
  for (const auto& [client, record] : impl_->sequences.clients()) {
    for (const auto& [id, sequence] : record.sequences) {
      entries.push_back({client, id, sequence->state(), sequence->scope(), sequence->CountPages(),
                         std::ssize(sequence->pending_steps())});
    }
  }
  return entries;
}

std::vector<std::pair<ClientId, int64_t>> Cache::CountSequencesByClient() const {
  std::vector<std::pair<ClientId, int64_t>> counts;
  for (const auto& [client, record] : impl_->sequences.clients()) {
    counts.emplace_back(client, record.sequences.size());
  }
  return counts;
}

std::vector<Cache::PinEntry> Cache::ListPins() const {
  std::vector<PinEntry> entries;
  for (const PinSet::Pin& pin : impl_->pins.pins()) {
    entries.push_back({pin.scope, pin.expiry_time, std::ssize(pin.pages), pin.owner});
  }
  return entries;
}

void Cache::AddObserver(PageObserver& observer) { impl_->context.allocator.AddObserver(observer); }

void Cache::FlushObservers() const { impl_->context.allocator.FlushObservers(); }

void Cache::NotifyPageTokens(const Prompt& prompt, int32_t token_count) const {
  const int32_t page_tokens = options().page_tokens;
  if (prompt.is_key_list()) {
    for (int32_t i = 0; i < prompt.content().length() / page_tokens; ++i) {
      NotifyKeyTokens(impl_->context.allocator, prompt.content(), page_tokens, i);
    }
    return;
  }
  impl_->context.allocator.NotifyPageTokens(TokenHistory(prompt, page_tokens), 0,
                                            token_count / page_tokens);
}

void Cache::NotifyLeasedPageTokens(const LeasedPageTokens& page) const {
  impl_->context.allocator.NotifyLeasedPageTokens(page);
}

LeaseTable& Cache::leases() { return impl_->leases; }

const LeaseTable& Cache::leases() const { return impl_->leases; }

absl::StatusOr<std::vector<PageId>> Cache::AcquireKeys(ClientId client, const Prompt& key_list) {
  const PromptContent& content = key_list.content();
  KVKEEP_ASSIGN_OR_RETURN(std::vector<PageId> pages,
                          impl_->leases.AcquirePages(client, content.keys));
  const int32_t page_tokens = options().page_tokens;
  impl_->queried_tokens += key_list.length();
  for (int32_t i = 0; i < std::ssize(pages); ++i) {
    if (pages[i] == kNoPage) continue;
    impl_->hit_tokens += page_tokens;
    if (!content.tokens.empty()) NotifyKeyTokens(impl_->context.allocator, content, page_tokens, i);
  }
  return pages;
}

int32_t Cache::MatchPrefix(const Prompt& prompt) const {
  return impl_->FindPrefix(prompt, prompt.max_hit_tokens()).page_count * options().page_tokens;
}

absl::StatusOr<SequenceState> Cache::AdmitSequence(ClientId client, SequenceId id, Prompt prompt) {
  if (prompt.is_key_list()) {
    return InvalidArgument("a prompt with `keys` cannot be admitted; acquire its pages instead");
  }
  KVKEEP_RETURN_IF_ERROR(impl_->sequences.ValidateNewSequence(client, id));
  PrefixMatch match = impl_->FindPrefix(prompt, prompt.max_hit_tokens());
  impl_->queried_tokens += prompt.length();
  const Sequence& sequence = impl_->sequences.CreateSequence(client, id, impl_->context,
                                                             std::move(prompt), std::move(match));
  impl_->hit_tokens += sequence.state().cached_tokens;
  return sequence.state();
}

absl::StatusOr<SequenceState> Cache::ForkSequence(ClientId client, SequenceId parent,
                                                  SequenceId child, std::optional<int32_t> length) {
  KVKEEP_ASSIGN_OR_RETURN(Sequence* const source, impl_->sequences.FindSequence(client, parent));
  KVKEEP_RETURN_IF_ERROR(impl_->sequences.ValidateNewSequence(client, child));
  const absl::StatusOr<int32_t> fork_length = source->ValidateFork(length);
  if (!fork_length.ok()) return AddSequenceContext(parent, fork_length.status());
  Sequence& fork = impl_->sequences.CreateSequence(client, child, *source, *fork_length);
  impl_->steps.HandleSequenceChange(fork);
  return fork.state();
}

absl::StatusOr<SequenceState> Cache::TruncateSequence(ClientId client, SequenceId id,
                                                      int32_t length) {
  return impl_->MutateSequence(
      client, id, [&](Sequence& sequence) { return sequence.TruncateSequence(length); });
}

absl::StatusOr<SequenceState> Cache::PopTokens(ClientId client, SequenceId id, int32_t count) {
  return impl_->MutateSequence(client, id, [&](Sequence& sequence) {
    if (count < 0 || count > sequence.length()) {
      return OutOfRange("cannot pop %d tokens: the sequence has %d committed tokens", count,
                        sequence.length());
    }
    if (count == 0 && !sequence.is_failed()) return absl::OkStatus();
    return sequence.TruncateSequence(sequence.length() - count);
  });
}

absl::StatusOr<SequenceState> Cache::AcceptTreePath(ClientId client, SequenceId id, int32_t leaf,
                                                    absl::Span<const uint32_t> token_ids) {
  return impl_->MutateSequence(
      client, id, [&](Sequence& sequence) { return sequence.AcceptTreePath(leaf, token_ids); });
}

absl::StatusOr<SequenceState> Cache::SetWindow(ClientId client, SequenceId id, Window window) {
  return impl_->MutateSequence(client, id,
                               [&](Sequence& sequence) { return sequence.SetWindow(window); });
}

absl::StatusOr<SequenceState> Cache::GetSequenceState(ClientId client, SequenceId id) const {
  KVKEEP_ASSIGN_OR_RETURN(const Sequence* sequence, impl_->sequences.FindSequence(client, id));
  return sequence->state();
}

absl::StatusOr<ScopeTag> Cache::GetScope(ClientId client, SequenceId id) const {
  KVKEEP_ASSIGN_OR_RETURN(const Sequence* sequence, impl_->sequences.FindSequence(client, id));
  return sequence->scope();
}

absl::StatusOr<PageKey> Cache::ComputeFingerprint(ClientId client, SequenceId id,
                                                  int32_t length) const {
  KVKEEP_ASSIGN_OR_RETURN(const Sequence* sequence, impl_->sequences.FindSequence(client, id));
  absl::StatusOr<PageKey> fingerprint = sequence->ComputeFingerprint(length);
  return fingerprint.ok() ? fingerprint : AddSequenceContext(id, fingerprint.status());
}

absl::Status Cache::ReindexSequence(ClientId client, SequenceId id) {
  KVKEEP_ASSIGN_OR_RETURN(Sequence* const sequence, impl_->sequences.FindSequence(client, id));
  sequence->ReindexSequence();
  return absl::OkStatus();
}

absl::Status Cache::ReleaseSequence(ClientId client, SequenceId id, bool preempt) {
  KVKEEP_ASSIGN_OR_RETURN(Sequence* const sequence, impl_->sequences.FindSequence(client, id));
  impl_->ReleaseSequence(client, *sequence, preempt);
  return absl::OkStatus();
}

void Cache::ReleaseClientSequences(ClientId client, bool drop_all_scopes) {
  for (Sequence* sequence : impl_->sequences.ListSequences(client)) {
    impl_->ReleaseSequence(client, *sequence, /*preempt=*/false);
  }
  if (drop_all_scopes) impl_->DropScopes(std::nullopt);
}

void Cache::RemoveClient(ClientId client) {
  ReleaseClientSequences(client, /*drop_all_scopes=*/false);
  impl_->sequences.RemoveClient(client);
}

// Inlining the whole call tree saves several calls for each sequence of the batch.
[[gnu::flatten]] absl::Status Cache::PlanStep(ClientId client, const StepRequest& request,
                                              Plan& plan) {
  ClientRecord* owner = impl_->sequences.FindClient(client);
  KVKEEP_RETURN_IF_ERROR(impl_->steps.CheckStepLimits(owner));
  KVKEEP_RETURN_IF_ERROR(impl_->planner.ValidateRequest(owner, request));
  // A valid request has at least one sequence of the client, so `owner` is not null.
  StepRecord& step = impl_->steps.CreateStep(client, *owner);
  impl_->planner.ReserveBatch(request, step, plan);
  return absl::OkStatus();
}

absl::Status Cache::CommitStep(ClientId client, const CommitRequest& request) {
  return impl_->steps.CommitStep(client, request);
}

absl::Status Cache::AbortStep(ClientId client, StepId step) {
  return impl_->steps.AbortStep(client, step);
}

void Cache::FailStep(StepId step, const absl::Status& cause) { impl_->steps.FailStep(step, cause); }

bool Cache::ExcludeFromIndex(StepId step) { return impl_->steps.ExcludeFromIndex(step); }

void Cache::FinishStep(StepId step) { impl_->steps.FinishStep(step); }

std::vector<StepId> Cache::TakeCancelledSteps() { return impl_->steps.TakeCancelledSteps(); }

std::vector<StepId> Cache::ListUnfinishedSteps() const {
  return impl_->steps.ListUnfinishedSteps();
}

std::vector<Cache::StepFailure> Cache::TakeFailures(ClientId client) {
  ClientRecord* owner = impl_->sequences.FindClient(client);
  if (owner == nullptr || owner->failures.empty()) return {};
  std::vector<StepFailure> failures;
  failures.reserve(owner->failures.size());
  for (auto& [step, cause] : owner->failures) failures.push_back({step, std::move(cause)});
  owner->failures.clear();
  return failures;
}

absl::StatusOr<Cache::RowRead> Cache::BeginRead(ClientId client, SequenceId id, int32_t group,
                                                int32_t begin, std::optional<int32_t> end) {
  KVKEEP_ASSIGN_OR_RETURN(const Sequence* sequence, impl_->sequences.FindSequence(client, id));
  KVKEEP_RETURN_IF_ERROR(impl_->reads.CheckCapacity());
  absl::StatusOr<RowLocations> rows =
      LocateRows(*sequence, options().page_tokens, group, begin, end.value_or(sequence->length()));
  if (!rows.ok()) return AddSequenceContext(id, rows.status());
  if (rows->blocked_by) return RowRead{.blocked_by = rows->blocked_by};
  for (const PageId page : rows->pages) impl_->context.allocator.AddRef(page);
  return RowRead{.id = impl_->reads.AdoptPages(std::move(rows->pages)),
                 .slots = std::move(rows->slots)};
}

void Cache::ReleasePageRefs(PageRefId id) { impl_->reads.ReleasePageRefs(id); }

Cache::TieredPrefix Cache::MatchPrefixWithSources(
    const Prompt& prompt, int32_t max_tokens,
    absl::FunctionRef<bool(const PageKey&)> is_in_external_source) const {
  const PageAllocator& allocator = impl_->context.allocator;
  const PromptContent& content = prompt.content();
  const PrefixMatch match =
      FindLongestPrefix(options(), allocator, content, max_tokens, is_in_external_source);
  TieredPrefix prefix = {.token_count = match.page_count * options().page_tokens};
  for (int32_t i = 0; i < match.page_count; ++i) {
    for (int32_t group = 0; group < std::ssize(match.group_pages); ++group) {
      const std::vector<PageId>& pages = match.group_pages[group];
      const int64_t offset = i - (match.page_count - std::ssize(pages));
      if (offset < 0) continue;
      const bool is_missing = pages[offset] == kExternalPage;
      prefix.missing_page_count += is_missing;
      prefix.evictable_page_count += !is_missing && !allocator.IsReferenced(pages[offset]);
      const PageKey& key = content.keys[content.is_key_list ? match.key_indices[i] : i];
      prefix.pages.push_back(
          {is_missing ? kNoPage : pages[offset], key.DeriveGroupKey(group), content.scope});
    }
  }
  return prefix;
}

absl::StatusOr<Cache::PageRefSet> Cache::AcquirePages(std::vector<PageId> pages) {
  KVKEEP_ASSIGN_OR_RETURN(const PageRefId id, impl_->reads.AcquirePages(pages));
  return PageRefSet{id, std::move(pages)};
}

absl::Status Cache::IndexLoadedPages(PageRefId read, absl::Span<const int32_t> indices,
                                     absl::Span<const PageKey> keys, ScopeTag scope) {
  if (indices.size() != keys.size()) {
    return Internal("cannot index loaded pages: got %d indices and %d keys", indices.size(),
                    keys.size());
  }
  std::vector<PageId> pages;
  for (const int32_t index : indices) {
    KVKEEP_ASSIGN_OR_RETURN(pages.emplace_back(), impl_->reads.GetWritablePage(read, index));
  }
  for (size_t i = 0; i < pages.size(); ++i) {
    impl_->context.allocator.IndexPage(pages[i], keys[i], scope);
    impl_->context.allocator.RecordLoad(pages[i]);
  }
  return absl::OkStatus();
}

absl::StatusOr<Cache::PageRefSet> Cache::SetCapacity(int32_t page_count) {
  if (options().initial_capacity_pages == 0 || page_count < 1 ||
      page_count > options().capacity_pages) {
    return Internal("cannot set the capacity to %d pages; expected an elastic pool and 1 to %d",
                    page_count, options().capacity_pages);
  }
  KVKEEP_RETURN_IF_ERROR(impl_->reads.CheckCapacity());
  std::vector<PageId> pages_to_relocate = impl_->context.allocator.SetPageLimit(page_count);
  return PageRefSet{impl_->reads.AdoptPages(pages_to_relocate), std::move(pages_to_relocate)};
}

absl::Status Cache::RelocatePages(absl::Span<const int32_t> source_pages, PageRefId destination) {
  PageAllocator& allocator = impl_->context.allocator;
  std::vector<std::pair<PageId, PageId>> copies;
  for (const int32_t number : source_pages) {
    KVKEEP_ASSIGN_OR_RETURN(const PageId copy,
                            impl_->reads.GetWritablePage(destination, std::ssize(copies)));
    if (!allocator.IsValidPage(PageId{number}) || !allocator.IsReferenced(PageId{number})) {
      return Internal("cannot relocate page %d: it is not referenced", number);
    }
    copies.emplace_back(PageId{number}, copy);
  }
  absl::flat_hash_map<PageId, PageId> relocations;
  for (const auto& [source, copy] : copies) {
    if (allocator.RelocatePage(source, copy)) relocations[source] = copy;
  }
  impl_->pins.RelocatePages(relocations);
  return absl::OkStatus();
}

absl::StatusOr<int32_t> Cache::PinPrefix(const Prompt& prompt, absl::Time expiry_time,
                                         uint64_t owner) {
  const PromptContent& content = prompt.content();
  if (content.keys.empty()) return 0;
  const PrefixMatch match = impl_->FindPrefix(prompt, prompt.length());
  KVKEEP_RETURN_IF_ERROR(impl_->pins.AddPin(
      content.keys.back(), {content.scope, expiry_time, match.ListPagesInReverse(), owner}));
  return match.page_count * options().page_tokens;
}

void Cache::RemovePins(uint64_t owner, ScopeTag scope) { impl_->pins.RemovePins(scope, owner); }

bool Cache::ExpirePins(absl::Time now) { return impl_->pins.ExpirePins(now); }

absl::StatusOr<int32_t> Cache::SetPriority(const Prompt& prompt, int32_t priority) {
  if (priority < -kMaxPriority || priority > kMaxPriority) {
    return InvalidArgument("priority is %d; expected %d to %d", priority, -kMaxPriority,
                           kMaxPriority);
  }
  const PrefixMatch match = impl_->FindPrefix(prompt, prompt.length());
  for (const PageId page : match.ListPagesInReverse()) {
    impl_->context.allocator.SetPriority(page, priority);
  }
  return match.page_count * options().page_tokens;
}

int64_t Cache::DropScope(absl::string_view scope) {
  return impl_->DropScopes(ComputeScopeTag(scope));
}

absl::Status Cache::CheckInvariants() const {
  absl::Status status = impl_->steps.CheckInvariants();
  int64_t sequence_count = 0;
  int64_t token_count = 0;
  impl_->sequences.ForEachSequence([&](const Sequence& sequence) {
    if (absl::Status violation = sequence.CheckInvariants(); !violation.ok()) {
      status.Update(AddSequenceContext(sequence.id(), violation));
    }
    if (sequence.is_released()) return;
    ++sequence_count;
    token_count += sequence.length();
  });
  KVKEEP_RETURN_IF_ERROR(status);
  if (const CacheStats stats = GetStats();
      sequence_count != stats.sequences || token_count != stats.sequence_tokens) {
    return Internal("there are %d sequences with %d tokens, but the counters are %d and %d",
                    sequence_count, token_count, stats.sequences, stats.sequence_tokens);
  }
  return impl_->context.allocator.CheckInvariants(impl_->CountRefs());
}

void Cache::SaveSnapshot(std::string& output) const {
  Archive archive = Archive::CreateWriter(output);
  impl_->SerializeState(archive);
}

absl::StatusOr<Cache> Cache::LoadSnapshot(CacheOptions options, absl::string_view snapshot) {
  KVKEEP_RETURN_IF_ERROR(CheckCacheOptions(options));
  Archive archive = Archive::CreateReader(snapshot, options.capacity_pages);
  Cache cache(std::move(options));
  cache.impl_->SerializeState(archive);
  if (archive.ok()) archive.CheckStatus(cache.CheckInvariants());
  KVKEEP_RETURN_IF_ERROR(archive.FinishLoading());
  return cache;
}

}  // namespace kvkeep
