// Runs random operations of every kind, and compares the cache with the reference model after each.
// KVKEEP_RANDOM_OPERATIONS sets the operation count, and KVKEEP_RANDOM_SEED the first pool's seed.
#include <cstdlib>
#include <functional>
#include <iostream>

#include "tests/support/status_testing.h"
#include "tests/unit/cache/simulation.h"

namespace kvkeep {
namespace {

using Kind = GroupOptions::Kind;
using SuccessCounts = std::map<std::string, int64_t>;

uint64_t GetEnvironmentInteger(const char* name, uint64_t default_value) {
  const char* text = std::getenv(name);
  return text == nullptr ? default_value : std::strtoull(text, nullptr, 10);
}

// Runs kOperationCount operations on one small pool. Token ids are 0 or 1, so prompts often share
// prefixes.
class RandomOperationRunner {
 public:
  static constexpr int32_t kOperationCount = 500;

  RandomOperationRunner(uint64_t seed, SuccessCounts& successes)
      : random_(seed), options_(DrawOptions()), sim_(options_, seed), successes_(successes) {}

  void RunOperations() {
    struct Operation {
      int32_t weight;
      const char* name;
      std::function<bool()> run;
    };
    const std::vector<Operation> operations = {
        {12, "admit", [&] { return AdmitRandomPrompt(); }},
        {50, "step", [&] { return PlanRandomStep(); }},
        {40, "commit", [&] { return CommitRandomStep(); }},
        {DrawIntBelow(3) * 15 + 30, "run plan", [&] { return RunRandomWorker(); }},
        {35, "report", [&] { return ReportRandomStep(); }},
        {3, "abort", [&] { return AbortRandomStep(); }},
        {12, "fork", [&] { return ForkRandomSequence(); }},
        {10, "truncate", [&] { return TruncateRandomSequence(); }},
        {5, "pop",
         [&] {
           return sim_.PopTokens(DrawExistingId(), DrawIntBelow(5) - SampleBernoulli(20)).ok();
         }},
        {16, "accept", [&] { return AcceptRandomPath(); }},
        {3, "window",
         [&] { return sim_.SetWindow(DrawExistingId(), DrawWindow(SampleBernoulli(3))).ok(); }},
        {16, "release", [&] { return ReleaseRandomSequence(); }},
        {6, "read", [&] { return BeginOrEndRandomRead(); }},
        {2, "pin", [&] { return sim_.PinPrefix(DrawPrompt(), now_ + DrawIntBelow(4)) > 0; }},
        {2, "priority", [&] { return sim_.SetPriority(DrawPrompt(), DrawIntBelow(3) - 1) > 0; }},
        {3, "expire", [&] { return sim_.ExpirePins(++now_), true; }},
        {12, "load", [&] { return sim_.BeginLoad(DrawPrompt()) > 0; }},
        {3, "resize", [&] { return BeginRandomResize(); }},
        {25, "transfer", [&] { return sim_.EndTransfer(); }},
        {1, "drop", [&] { return DropRandomScopeOrClient(); }},
    };
    std::vector<int32_t> weights(operations.size());
    std::ranges::transform(operations, weights.begin(), &Operation::weight);
    std::discrete_distribution<size_t> distribution(weights.begin(), weights.end());
    for (int32_t i = 0; i < kOperationCount; ++i) {
      const Operation& operation = operations[sim_.sequences().empty() ? 0 : distribution(random_)];
      successes_[operation.name] += operation.run();
      if (!sim_.sequences().empty()) {
        sim_.CheckContents(DrawExistingId(), DrawIntBelow(options_.groups.size()));
      }
      ASSERT_FALSE(testing::Test::HasFailure()) << "at operation " << i << ", " << operation.name;
    }
    successes_["eviction"] += sim_.cache().GetStats().evicted_pages;
    sim_.ReleaseAllResources();
  }

 private:
  // Returns a uniformly distributed integer in [0, bound).
  int32_t DrawIntBelow(size_t bound) { return static_cast<int32_t>(random_() % bound); }
  // Returns true with probability 1 / `one_in`.
  bool SampleBernoulli(int32_t one_in) { return DrawIntBelow(one_in) == 0; }
  template <typename T>
  T DrawElement(const std::vector<T>& values) {
    return values[DrawIntBelow(values.size())];
  }

  CacheOptions DrawOptions() {
    CacheOptions options = {.page_tokens = DrawElement<int32_t>({1, 2, 3, 4, 4, 8}),
                            .max_tokens = 80};
    const GroupOptions sliding = {Kind::kSliding, 1 + DrawIntBelow(12)};
    const GroupOptions chunked = {Kind::kChunked, 1 + DrawIntBelow(12)};
    options.groups = DrawElement<std::vector<GroupOptions>>(
        {{{}}, {{}}, {{}}, {{}, {}}, {sliding}, {chunked}, {sliding, {}}, {{}, chunked, sliding}});
    options.capacity_pages =
        DrawElement<int32_t>({40, 100, 200, 1000}) * options.groups.size() / options.page_tokens;
    if (SampleBernoulli(3))
      options.initial_capacity_pages = 1 + DrawIntBelow(options.capacity_pages);
    if (SampleBernoulli(4)) options.table_rows = {40, 80};
    options.position_axes = SampleBernoulli(4) ? 3 : 1;
    options.rope_mode = SampleBernoulli(5) ? RopeMode::kInline : RopeMode::kNormal;
    options.mla = SampleBernoulli(20);
    options.eviction = SampleBernoulli(4) ? EvictionKind::kLru : EvictionKind::kDefault;
    return options;
  }

  uint64_t DrawAnyId() { return SampleBernoulli(4) * 100 + DrawIntBelow(6); }
  // Returns the id of an existing sequence, except with a small probability.
  uint64_t DrawExistingId() {
    const auto& sequences = sim_.sequences();
    return sequences.empty() || SampleBernoulli(40)
               ? DrawAnyId()
               : std::next(sequences.begin(), DrawIntBelow(sequences.size()))->first;
  }
  template <typename Predicate>
  uint64_t DrawExistingId(Predicate is_preferred) {
    for (const auto& [id, sequence] : sim_.sequences()) {
      if (is_preferred(*sequence) && !SampleBernoulli(4)) return id;
    }
    return DrawExistingId();
  }
  const ReferenceSequence* FindReference(uint64_t id) const {
    return sim_.sequences().contains(id) ? sim_.sequences().at(id) : nullptr;
  }
  int32_t DrawLength(uint64_t id) {
    const int32_t length = FindReference(id) == nullptr ? 0 : FindReference(id)->length;
    return SampleBernoulli(2) ? length - DrawIntBelow(4) : DrawIntBelow(length + 2);
  }
  Window DrawWindow(bool relative) {
    const int32_t tokens = 1 + DrawIntBelow(20);
    return {tokens, DrawIntBelow(tokens), relative};
  }

  // Returns a random prompt, which often shares a prefix with an earlier sequence. The result is
  // valid until the next call.
  PromptSpec DrawPrompt() {
    if (const ReferenceSequence* reference = FindReference(DrawExistingId());
        reference != nullptr && !SampleBernoulli(3)) {
      seed_rows_ = reference->rows;
    }
    PromptSpec spec = {.scope = SampleBernoulli(6) ? "b" : "a"};
    const int32_t length = DrawIntBelow(30);
    tokens_.resize(length);
    positions_.resize(static_cast<size_t>(options_.position_axes) * length);
    const bool shifted = SampleBernoulli(2);
    for (int32_t i = 0; i < length; ++i) {
      const bool seeded = i < std::ssize(seed_rows_);
      tokens_[i] = seeded ? seed_rows_[i].token : DrawIntBelow(2);
      for (int32_t axis = 0; axis < options_.position_axes; ++axis) {
        positions_[axis * length + i] =
            seeded ? seed_rows_[i].position[axis] % 40 : i + shifted * (DrawIntBelow(3) - i / 3);
      }
    }
    spec.tokens = tokens_;
    if (SampleBernoulli(options_.position_axes == 3 ? 2 : 10)) spec.positions = positions_;
    if (length >= 12 && SampleBernoulli(5)) {
      spec.media = {{8, 1 + 3 * DrawIntBelow(2), SampleBernoulli(2) ? "x" : "y"}};
    }
    if (length >= 7 && SampleBernoulli(8)) spec.media.push_back({2, 5, "z"});
    if (!options_.table_rows.empty() || SampleBernoulli(4))
      spec.max_tokens = SampleBernoulli(3) ? 40 : 80;
    if (SampleBernoulli(20)) spec.rope_mode = RopeMode::kNone;
    if (options_.groups.back().window_tokens + options_.groups[0].window_tokens == 0 &&
        SampleBernoulli(6)) {
      const bool inline_rope = spec.rope_mode.value_or(options_.rope_mode) == RopeMode::kInline;
      spec.window =
          SampleBernoulli(2) ? Window{12, 5} : DrawWindow(inline_rope && spec.positions.empty());
    }
    return spec;
  }

  bool AdmitRandomPrompt() {
    const absl::StatusOr<SequenceState> state = sim_.AdmitSequence(DrawAnyId(), DrawPrompt());
    successes_["hit"] += state.ok() && state->cached_tokens > 0;
    return state.ok();
  }

  BatchEntry DrawBatchEntry(uint64_t id) {
    BatchEntry entry = {.id = id,
                        .count = SampleBernoulli(2) ? 1 : DrawIntBelow(14) + !SampleBernoulli(10),
                        .clip_to_prompt = SampleBernoulli(12)};
    if (SampleBernoulli(6)) entry.lookahead = DrawIntBelow(10);
    const int32_t node_count = FindReference(id) == nullptr ? 0 : FindReference(id)->tree.size();
    if (SampleBernoulli(node_count > 0 ? 1 : 5) && !SampleBernoulli(30)) {
      entry.count = 1 + DrawIntBelow(7);
      for (int32_t i = 0; i < entry.count; ++i) {
        entry.parents.push_back(DrawIntBelow(node_count + i + 1) - !SampleBernoulli(100));
      }
    }
    return entry;
  }

  bool PlanRandomStep() {
    const uint64_t first =
        DrawExistingId([](auto& sequence) { return !sequence.failed && sequence.reserved() < 8; });
    std::vector<BatchEntry> batch = {DrawBatchEntry(first)};
    for (const auto& [id, sequence] : sim_.sequences()) {
      if (id / 100 != first / 100 || !SampleBernoulli(id == first || sequence->failed ? 50 : 4))
        continue;
      batch.push_back(DrawBatchEntry(id));
    }
    const bool keeps_worker_group = FindReference(first) != nullptr &&
                                    FindReference(first)->reserved() > 0 && !SampleBernoulli(8);
    const absl::StatusOr<StepId> step = sim_.PlanStep(
        batch, keeps_worker_group ? static_cast<int32_t>(FindReference(first)->worker_group)
                                  : DrawIntBelow(2));
    successes_["shortfall"] += GetPageShortfall(step.status()).has_value();
    if (!step.ok()) return false;
    successes_["copy"] += !sim_.plan().copies.empty();
    successes_["move"] += !sim_.plan().moves.empty();
    const std::vector<int32_t>& dropped = sim_.plan().groups[0].dropped_tokens;
    successes_["window drop"] += !dropped.empty() && dropped[0] > 0;
    return true;
  }

  // Usually returns the oldest step that matches `filter`, and occasionally any recent step.
  std::optional<StepId> DrawStep(Simulation::StepFilter filter) {
    const std::vector<StepId> steps =
        sim_.ListSteps(SampleBernoulli(15) ? Simulation::StepFilter::kRecent : filter);
    if (steps.empty()) return std::nullopt;
    return SampleBernoulli(3) ? DrawElement(steps) : steps[0];
  }

  bool CommitRandomStep() {
    using enum Simulation::CommitIds;
    const std::optional<StepId> step = DrawStep(Simulation::StepFilter::kOpen);
    return step && sim_.CommitStep(*step, SampleBernoulli(15)  ? kNone
                                          : SampleBernoulli(3) ? kBySequence
                                                               : kByRow)
                       .ok();
  }

  bool AbortRandomStep() {
    const std::optional<StepId> step = DrawStep(Simulation::StepFilter::kOpen);
    return step && sim_.AbortStep(*step).ok();
  }

  bool ReportRandomStep() {
    const std::optional<StepId> step = DrawStep(Simulation::StepFilter::kUnreported);
    if (step) sim_.ReportStep(*step);
    return step.has_value();
  }

  bool ReleaseRandomSequence() {
    const bool is_near_capacity = sim_.sequences().size() > 4 ||
                                  sim_.GetPageCounts().held > sim_.GetPageCounts().capacity / 2;
    return (is_near_capacity || SampleBernoulli(4)) &&
           sim_.ReleaseSequence(DrawExistingId(), SampleBernoulli(4)).ok();
  }

  bool RunRandomWorker() {
    using enum Simulation::WorkerOutcome;
    sim_.RunNextPlan(DrawIntBelow(2), SampleBernoulli(25)  ? kFail
                                      : SampleBernoulli(2) ? kSucceed
                                                           : kSkipIfCancelled);
    return true;
  }

  bool ForkRandomSequence() {
    const uint64_t parent = DrawExistingId();
    const std::optional<int32_t> length =
        SampleBernoulli(2) ? std::nullopt : std::optional(DrawLength(parent));
    return sim_.ForkSequence(parent, parent / 100 * 100 + DrawIntBelow(6), length).ok();
  }

  bool TruncateRandomSequence() {
    const uint64_t id = DrawExistingId([](auto& sequence) { return sequence.failed; });
    const bool failed = FindReference(id) != nullptr && FindReference(id)->failed;
    const bool is_truncated = sim_.TruncateSequence(id, DrawLength(id)).ok();
    successes_["truncate after failure"] += failed && is_truncated;
    return is_truncated;
  }

  bool AcceptRandomPath() {
    const uint64_t id = DrawExistingId([](auto& sequence) {
      return !sequence.tree.empty() && sequence.length == sequence.reserved();
    });
    return sim_
        .AcceptTreePath(
            id, DrawIntBelow((FindReference(id) ? FindReference(id)->tree.size() : 0) + 2) - 1,
            SampleBernoulli(2))
        .ok();
  }

  bool BeginOrEndRandomRead() {
    if (sim_.read_count() > 0 && SampleBernoulli(2)) return sim_.ReleasePageRefs(), false;
    const uint64_t id = DrawExistingId();
    return sim_.BeginRead(id, DrawIntBelow(options_.groups.size()), DrawIntBelow(6),
                          DrawLength(id)) > 0;
  }

  bool BeginRandomResize() {
    const int32_t max_capacity = options_.capacity_pages / (SampleBernoulli(2) ? 1 : 4);
    return options_.initial_capacity_pages > 0 &&
           sim_.BeginResize(1 + DrawIntBelow(max_capacity)) > 0;
  }

  bool DropRandomScopeOrClient() {
    if (SampleBernoulli(2)) return sim_.DropScope(SampleBernoulli(3) ? "a" : "b") > 0;
    const ClientId client = ToClientId(DrawAnyId());
    SampleBernoulli(2) ? sim_.RemoveClient(client)
                       : sim_.ReleaseClientSequences(client, SampleBernoulli(3));
    return false;
  }

  std::mt19937_64 random_;
  CacheOptions options_;
  Simulation sim_;
  SuccessCounts& successes_;
  int64_t now_ = 0;
  std::vector<ReferenceRow> seed_rows_;
  std::vector<uint32_t> tokens_;
  std::vector<int32_t> positions_;
};

TEST(CacheRandomTest, MatchesTheReferenceModel) {
  const uint64_t first = GetEnvironmentInteger("KVKEEP_RANDOM_SEED", 1);
  const uint64_t operations = GetEnvironmentInteger("KVKEEP_RANDOM_OPERATIONS", 200'000);
  SuccessCounts successes;
  for (uint64_t i = 0; i * RandomOperationRunner::kOperationCount < operations; ++i) {
    RandomOperationRunner(first + i, successes).RunOperations();
    ASSERT_FALSE(HasFailure()) << "KVKEEP_RANDOM_SEED=" << first + i;
  }
  for (const auto& [name, count] : successes) {
    std::cout << name << ": " << count << "\n";
    EXPECT_GE(count, operations / 10'000) << name << " succeeded too rarely to be tested";
  }
}

}  // namespace
}  // namespace kvkeep
