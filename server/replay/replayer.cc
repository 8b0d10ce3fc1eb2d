#include "server/replay/replayer.h"

#include <algorithm>
#include <utility>

#include "kernels/base/status_macros.h"
#include "server/cache/base/limits.h"
#include "server/tiers/prefix_load.h"
#include "server/tiers/tier.h"

namespace kvkeep {
namespace {

constexpr ClientId kClient{1};
constexpr uint64_t kSequence = 1;

// A trace has no token ids. The hash id of a page's last block identifies the whole prefix up to
// it, so each page is represented by two tokens: the halves of that 64-bit id.
constexpr int32_t kTokensPerPage = 2;

// A backend that stores no page contents. Every copy succeeds immediately.
class NullStorageBackend final : public StorageBackend {
 public:
  explicit NullStorageBackend(int64_t slot_count) : slot_table_(slot_count) {}

  absl::Span<SlotEntry> slot_table() override { return absl::MakeSpan(slot_table_); }
  int32_t batch_page_count() const override { return 4096; }
  absl::Status WriteSlots(absl::Span<SlotCopy> copies,
                          const std::atomic<int>& /*waiter_count*/) override {
    return ReadSlots(copies, IsNeverCancelled);
  }
  absl::Status DiscardSlots(absl::Span<const int32_t> /*slots*/) override {
    return absl::OkStatus();
  }
  absl::Status ReadSlots(absl::Span<SlotCopy> copies, CancelCheck /*is_cancelled*/) override {
    for (SlotCopy& copy : copies) copy.is_copied = true;
    return absl::OkStatus();
  }
  void FillStatus(v1::TierStatus& /*status*/) const override {}

 private:
  std::vector<SlotEntry> slot_table_;
};

absl::StatusOr<int32_t> ComputeCapacityPages(int64_t tokens, int32_t page_tokens) {
  const int64_t pages = tokens / page_tokens;
  if (pages >= 1 && pages <= Replayer::kMaxPages) return static_cast<int32_t>(pages);
  return InvalidArgument("a capacity of %d tokens is %d pages of %d tokens; expected 1 to %d pages",
                         tokens, pages, page_tokens, Replayer::kMaxPages);
}

}  // namespace

absl::StatusOr<Replayer> Replayer::Create(const ReplayOptions& options) {
  if (options.page_tokens < 1 || options.page_tokens > kMaxPageTokens) {
    return InvalidArgument("page_tokens must be 1 to %d; got %d", kMaxPageTokens,
                           options.page_tokens);
  }
  KVKEEP_ASSIGN_OR_RETURN(const int32_t pages,
                          ComputeCapacityPages(options.capacity_tokens, options.page_tokens));
  Replayer replayer({.capacity_pages = pages,
                     .page_tokens = kTokensPerPage,
                     .max_tokens = kMaxTraceRequestTokens * kTokensPerPage,
                     .eviction = options.eviction},
                    options.page_tokens);
  for (size_t i = 0; i < options.tier_tokens.size(); ++i) {
    if (options.tier_tokens[i] == 0) continue;
    KVKEEP_ASSIGN_OR_RETURN(const int32_t slot_count,
                            ComputeCapacityPages(options.tier_tokens[i], options.page_tokens));
    replayer.tiers_[i] = std::make_unique<Tier>(std::make_unique<NullStorageBackend>(slot_count),
                                                "", pages, options.eviction);
    replayer.cache_.AddObserver(replayer.tiers_[i]->pool_observer());
  }
  return replayer;
}

Replayer::Replayer(Replayer&&) noexcept = default;
Replayer::~Replayer() = default;

Replayer::Replayer(CacheOptions options, int32_t page_tokens)
    : cache_(std::move(options)),
      page_tokens_(page_tokens),
      result_{.capacity_pages = cache_.options().capacity_pages} {}

void Replayer::EncodeTokens(const TraceRequest& request) {
  const int32_t full_pages = request.tokens / page_tokens_;
  tokens_.resize(static_cast<size_t>(full_pages) * kTokensPerPage);
  for (int32_t page = 0; page < full_pages; ++page) {
    const uint64_t id = request.blocks[((page + 1) * page_tokens_ - 1) / kTraceBlockTokens];
    tokens_[2 * page] = static_cast<uint32_t>(id);
    tokens_[2 * page + 1] = static_cast<uint32_t>(id >> 32);
  }
  if (request.tokens % page_tokens_ != 0) tokens_.push_back(0);
}

absl::StatusOr<SequenceState> Replayer::LoadPrefixAndAdmitPrompt(Prompt prompt) {
  const SequenceId id{kSequence};
  if (!tiers_[0] && !tiers_[1]) return cache_.AdmitSequence(kClient, id, std::move(prompt));
  const auto is_in_tier = [&](const PageKey& key) {
    return std::ranges::any_of(tiers_,
                               [&](const auto& tier) { return tier && tier->ContainsKey(key); });
  };
  PrefixLoad load(cache_.MatchPrefixWithSources(prompt, prompt.max_hit_tokens(), is_in_tier));
  if (load.prefix().missing_page_count == 0) {
    return cache_.AdmitSequence(kClient, id, std::move(prompt));
  }
  KVKEEP_ASSIGN_OR_RETURN(const Cache::PageRefSet refs,
                          cache_.AcquirePages(load.ListPagesToAcquire()));
  load.AssignPages(refs.pages);
  int64_t previous_count = 0;
  for (size_t i = 0; i < tiers_.size(); ++i) {
    if (tiers_[i]) tiers_[i]->LoadPages(load.page_loads(), IsNeverCancelled);
    const int64_t loaded_count = std::ranges::count(load.page_loads(), true, &PageLoad::is_loaded);
    result_.loaded_tokens[i] += (loaded_count - previous_count) * page_tokens_;
    previous_count = loaded_count;
  }
  const auto [indices, keys] = load.ListLoadedPages();
  KVKEEP_RETURN_IF_ERROR(cache_.IndexLoadedPages(refs.id, indices, keys, prompt.content().scope));
  absl::StatusOr<SequenceState> state = cache_.AdmitSequence(kClient, id, std::move(prompt));
  cache_.ReleasePageRefs(refs.id);
  return state;
}

absl::Status Replayer::ServeRequest(const TraceRequest& request) {
  ++result_.requests;
  result_.input_tokens += request.tokens;
  if (request.tokens > result_.capacity_pages * page_tokens_) {
    ++result_.oversized_requests;
    return absl::OkStatus();
  }
  if (request.tokens == 0) return absl::OkStatus();
  EncodeTokens(request);
  KVKEEP_ASSIGN_OR_RETURN(Prompt prompt,
                          Prompt::Create(cache_.options(), {.scope = "replay", .tokens = tokens_}));
  KVKEEP_ASSIGN_OR_RETURN(const SequenceState state, LoadPrefixAndAdmitPrompt(std::move(prompt)));
  const int32_t uncached_tokens = static_cast<int32_t>(tokens_.size()) - state.cached_tokens;
  KVKEEP_RETURN_IF_ERROR(cache_.PlanStep(
      kClient, {.sequences = {&kSequence, 1}, .counts = {&uncached_tokens, 1}}, plan_));
  KVKEEP_RETURN_IF_ERROR(cache_.CommitStep(kClient, {.step = plan_.step}));
  cache_.FinishStep(plan_.step);
  result_.hit_tokens += int64_t{state.cached_tokens / kTokensPerPage} * page_tokens_;
  result_.evicted_pages = cache_.GetStats().evicted_pages;
  KVKEEP_RETURN_IF_ERROR(cache_.ReleaseSequence(kClient, SequenceId{kSequence}, /*preempt=*/false));
  cache_.FlushObservers();
  for (const auto& tier : tiers_) {
    if (tier) tier->WriteRequestedPages();
  }
  return absl::OkStatus();
}

}  // namespace kvkeep
