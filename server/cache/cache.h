// The metadata of one pool: pages, sequences, steps and the prefix index. It contains no CUDA, gRPC
// or clock calls, and never accesses the contents of a page.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "kernels/base/page_shortfall.h"
#include "server/cache/base/plan.h"
#include "server/cache/base/requests.h"
#include "server/cache/base/types.h"
#include "server/cache/index/prompt.h"
#include "server/cache/pages/lease_table.h"
#include "server/cache/pages/page_observer.h"

namespace kvkeep {

// Returns kInvalidArgument unless a Cache can be constructed with `options`.
absl::Status CheckCacheOptions(const CacheOptions& options);

// Not thread-safe. Deterministic: the same calls produce the same results and page ids, which
// journal replay relies on. A method that returns an error has changed nothing.
class Cache {
 public:
  struct SequenceEntry {
    ClientId client = {};
    SequenceId id = {};
    SequenceState state;
    ScopeTag scope = {};
    int64_t page_count = 0;
    int64_t pending_step_count = 0;
  };
  struct PinEntry {
    ScopeTag scope = {};
    absl::Time expiry_time;
    int64_t page_count = 0;
    uint64_t owner = 0;
  };
  struct StepFailure {
    StepId step = {};
    absl::Status cause;
  };
  struct RowRead {
    std::optional<StepId> blocked_by;  // If set, the other fields are empty.
    PageRefId id = {};
    std::vector<int32_t> slots;
  };
  struct TieredPrefix {
    int32_t token_count = 0;
    // The pages that an admission needs, in token order. A missing page has the id kNoPage.
    std::vector<KeyedPage> pages;
    int32_t missing_page_count = 0;
    int32_t evictable_page_count = 0;  // The number of indexed, unreferenced `pages`.
  };
  // One reference to each of `pages`, which ReleasePageRefs(id) releases.
  struct PageRefSet {
    PageRefId id = {};
    std::vector<PageId> pages;
  };

  // REQUIRES: CheckCacheOptions(options) succeeds.
  explicit Cache(CacheOptions options);
  Cache(Cache&&) noexcept;
  Cache& operator=(Cache&&) noexcept;
  ~Cache();

  // ---- Configuration and statistics ----

  const CacheOptions& options() const;
  // Returns the cache's statistics in constant time.
  CacheStats GetStats() const;
  // Returns, in constant time, the host memory of the sequences of `client`, or of all clients.
  int64_t GetSequenceBytes(std::optional<ClientId> client = {}) const;
  // Enables or disables the obsolete page marking described in sequence/resume_windows.h. The
  // setting defaults to true and is not stored in snapshots. Journals of state formats 1 and 2
  // replay to the same page ids only if marking is disabled.
  void SetObsoletePageMarking(bool enabled);
  // ListSequences, CountSequencesByClient and ListPins return their entries in unspecified order.
  std::vector<SequenceEntry> ListSequences() const;
  std::vector<std::pair<ClientId, int64_t>> CountSequencesByClient() const;
  std::vector<PinEntry> ListPins() const;

  // `observer` must outlive the last mutation of the cache. Snapshots do not include observers.
  void AddObserver(PageObserver& observer);
  void FlushObservers() const;
  // Reports the first `token_count` tokens of `prompt` to the observers. Must be called before
  // IndexLoadedPages.
  void NotifyPageTokens(const Prompt& prompt, int32_t token_count) const;
  void NotifyLeasedPageTokens(const LeasedPageTokens& page) const;

  // ---- Page leases ----

  LeaseTable& leases();
  const LeaseTable& leases() const;
  // Calls LeaseTable::AcquirePages for the keys of `key_list`, and counts the lookup.
  absl::StatusOr<std::vector<PageId>> AcquireKeys(ClientId client, const Prompt& key_list);

  // ---- Sequences ----

  // Returns the number of tokens that AdmitSequence would hit: a multiple of the page size, and
  // less than the prompt's length. For a key list, counts the tokens of all indexed keys.
  int32_t MatchPrefix(const Prompt& prompt) const;
  // Creates a sequence that starts with the longest cached prefix of `prompt`.
  absl::StatusOr<SequenceState> AdmitSequence(ClientId client, SequenceId id, Prompt prompt);
  // Creates `child` with the first `length` committed tokens of `parent`, or all of them, and with
  // no window. Allocates no page.
  absl::StatusOr<SequenceState> ForkSequence(ClientId client, SequenceId parent, SequenceId child,
                                             std::optional<int32_t> length);
  // TruncateSequence and PopTokens shorten a sequence and clear its failed state, without
  // allocating a page. Both return kFailedPrecondition while the sequence has an uncommitted step.
  absl::StatusOr<SequenceState> TruncateSequence(ClientId client, SequenceId id, int32_t length);
  absl::StatusOr<SequenceState> PopTokens(ClientId client, SequenceId id, int32_t count);
  // Keeps the path from a root of the open tree to `leaf`, or no node if `leaf` is -1. `token_ids`
  // is empty or has the path's ids. The sequence's next step compacts the rows; until then, reads
  // and forks use their original slots.
  absl::StatusOr<SequenceState> AcceptTreePath(ClientId client, SequenceId id, int32_t leaf,
                                               absl::Span<const uint32_t> token_ids);
  // Sets the window of a sequence that has none. Full pages shared through a fork extend the sink.
  absl::StatusOr<SequenceState> SetWindow(ClientId client, SequenceId id, Window window);
  absl::StatusOr<SequenceState> GetSequenceState(ClientId client, SequenceId id) const;
  absl::StatusOr<ScopeTag> GetScope(ClientId client, SequenceId id) const;
  // Returns a hash that is equal for two sequences, of any pools, only if their first `length` rows
  // are equal. The token ids must be known, but the rows need not be written yet.
  absl::StatusOr<PageKey> ComputeFingerprint(ClientId client, SequenceId id, int32_t length) const;
  // Indexes the sequence's pages that were skipped because another page had the same key.
  absl::Status ReindexSequence(ClientId client, SequenceId id);
  // Releases sequence `id`, whose indexed pages stay cached. `preempt` indicates that the sequence
  // will be admitted again soon.
  absl::Status ReleaseSequence(ClientId client, SequenceId id, bool preempt);
  // Releases all sequences of `client`, and optionally drops every scope.
  void ReleaseClientSequences(ClientId client, bool drop_all_scopes);
  // Releases the client's sequences, aborts its uncommitted steps and erases its record.
  void RemoveClient(ClientId client);

  // ---- Steps ----

  // Atomically reserves the slots of one forward pass, and overwrites `plan`, reusing its memory.
  // If too few pages are available, the error has a shortfall payload.
  absl::Status PlanStep(ClientId client, const StepRequest& request, Plan& plan);
  // The steps of a sequence must be committed in order. Full pages are indexed once their step is
  // both committed and finished. Returns kAborted, with the cause, for a failed or aborted step.
  absl::Status CommitStep(ClientId client, const CommitRequest& request);
  // Rolls back an uncommitted step and the later steps of its sequences, which remain usable.
  absl::Status AbortStep(ClientId client, StepId step);
  // Reports that the rows of `step` are invalid, and fails all steps and forks that depend on them.
  // The affected sequences roll back to their last valid length, and reject steps until they are
  // truncated.
  void FailStep(StepId step, const absl::Status& cause);
  // Reports that the rows of `step` are valid but do not match their page keys, which disables
  // indexing for its sequences and their forks. Returns false if any such sequence began with
  // indexed pages and so has both matching and mismatched rows; the caller must then fail the step.
  bool ExcludeFromIndex(StepId step);
  // Reports that no worker accesses the pages of `step` any more. Must be called exactly once for
  // every step, and after any FailStep.
  void FinishStep(StepId step);
  // Returns the unfinished steps that were cancelled since the last call: failed, aborted, or
  // uncommitted with all their sequences released. Workers may skip all of a cancelled step's plan
  // except the page table edits. A cancelled step still requires FinishStep.
  std::vector<StepId> TakeCancelledSteps();
  // Returns the steps that still require FinishStep, in increasing order.
  std::vector<StepId> ListUnfinishedSteps() const;
  // Returns the steps of `client` that failed since the last call, excluding aborted steps.
  std::vector<StepFailure> TakeFailures(ClientId client);

  // ---- Page access outside steps: row reads, tier and peer loads, and resizing ----

  // Returns the slots of committed tokens [begin, end) in layer group `group`, and references their
  // pages until ReleasePageRefs. Tokens that have left a window are omitted. If an unfinished step
  // writes the rows, references nothing and returns that step in `blocked_by`.
  absl::StatusOr<RowRead> BeginRead(ClientId client, SequenceId id, int32_t group, int32_t begin,
                                    std::optional<int32_t> end);
  // Releases the page references of a RowRead or a PageRefSet.
  void ReleasePageRefs(PageRefId id);
  // Returns the longest prefix, of at most `max_tokens`, in which every required page is indexed or
  // satisfies `is_in_external_source`.
  TieredPrefix MatchPrefixWithSources(
      const Prompt& prompt, int32_t max_tokens,
      absl::FunctionRef<bool(const PageKey&)> is_in_external_source) const;
  // References each indexed page in `pages`, and allocates a page for each kNoPage entry. If too
  // few pages are available, the error has a shortfall payload.
  absl::StatusOr<PageRefSet> AcquirePages(std::vector<PageId> pages);
  // Indexes the newly allocated pages at `indices` of `read`, which now have the contents of
  // `keys`.
  absl::Status IndexLoadedPages(PageRefId read, absl::Span<const int32_t> indices,
                                absl::Span<const PageKey> keys, ScopeTag scope);
  // Resizes an elastic cache. Shrinking evicts the pages that no longer fit, and returns the other
  // indexed pages above `page_count`: the unreferenced pages by increasing priority, then the
  // referenced pages. ReleasePageRefs discards the returned pages that RelocatePages has not moved.
  absl::StatusOr<PageRefSet> SetCapacity(int32_t page_count);
  // Moves the index entry and the pins of each of `source_pages` to the newly allocated page at the
  // same index of `destination`, into which the caller has copied its contents.
  absl::Status RelocatePages(absl::Span<const int32_t> source_pages, PageRefId destination);

  // ---- Eviction control ----

  // Protects the cached full pages of `prompt`, including its last, from eviction until
  // `expiry_time`. Replaces an earlier pin of the same prompt. Returns the number of pinned tokens.
  absl::StatusOr<int32_t> PinPrefix(const Prompt& prompt, absl::Time expiry_time,
                                    uint64_t owner = 0);
  // Removes the pins in `scope` that were created with this `owner`.
  void RemovePins(uint64_t owner, ScopeTag scope);
  // Removes the pins that have expired at `now`. Returns false, in constant time, if none has.
  bool ExpirePins(absl::Time now);
  // Sets the priority of the cached full pages of `prompt`, and returns their token count. Lower
  // priorities are evicted first; the default is 0.
  absl::StatusOr<int32_t> SetPriority(const Prompt& prompt, int32_t priority);
  // Unindexes the pages of `scope`, removes its pins and disables indexing for its existing
  // sequences. Returns the number of unindexed pages.
  int64_t DropScope(absl::string_view scope);

  // ---- Snapshots ----

  // Recomputes all counts and returns the first violated invariant. Linear in the capacity.
  absl::Status CheckInvariants() const;
  // Appends a snapshot to `output`. A cache loaded from it behaves identically in all later calls.
  // Rejected calls, const calls and blocked reads change no state, so a journal can omit them.
  void SaveSnapshot(std::string& output) const;
  // Returns kDataLoss if `snapshot` is truncated or inconsistent, or was saved with other options.
  static absl::StatusOr<Cache> LoadSnapshot(CacheOptions options, absl::string_view snapshot);

 private:
  // The components in Impl refer to each other, so Impl is heap-allocated: moving a Cache does not
  // change their addresses.
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvkeep
