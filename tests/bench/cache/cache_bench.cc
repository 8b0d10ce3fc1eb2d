// Times the cache's methods in a full pool that is evicting, and measures its host memory per page.
// Usage: cache_bench [--json]
#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "server/cache/cache.h"

namespace kvkeep {
namespace {

constexpr ClientId kClient{1};
constexpr int32_t kPageCount = 200'000;
constexpr int32_t kPageTokens = 16;
constexpr int32_t kContextTokens = 1024;
constexpr int32_t kLongPromptTokens = 128 * 1024;
constexpr int32_t kDecodeSteps = 640;
constexpr int32_t kAdmissionCount = 60;
constexpr int32_t kSnapshotCount = 5;

template <typename... Args>
void ExitOnFailure(bool condition, const absl::FormatSpec<Args...>& format, const Args&... args) {
  if (condition) return;
  absl::FPrintF(stderr, "cache_bench: %s\n", absl::StrFormat(format, args...));
  std::exit(1);
}

void ExitOnFailure(const absl::Status& status) {
  if (!status.ok()) ExitOnFailure(false, "%s", status.ToString());
}

double GetTimeUs() {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration<double, std::micro>(now).count();
}

double GetHeapBytes() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<double>(heap.uordblks + heap.hblkhd);
}

// Collects latency samples by name, in microseconds.
class Timings {
 public:
  void StartTimer() { start_us_ = GetTimeUs(); }
  double RecordElapsedTime(const std::string& name) {
    const double elapsed = GetTimeUs() - start_us_;
    AddSample(name, elapsed);
    StartTimer();
    return elapsed;
  }
  void AddSample(const std::string& name, double value) { samples_[name].push_back(value); }
  double ComputeQuantile(const std::string& name, double fraction) {
    std::vector<double>& samples = samples_.at(name);
    std::ranges::sort(samples);
    return samples[static_cast<size_t>(fraction * static_cast<double>(samples.size() - 1))];
  }
  std::vector<std::string> ListNames() const {
    std::vector<std::string> sample_names;
    sample_names.reserve(samples_.size());
    for (const auto& [name, samples] : samples_) sample_names.push_back(name);
    return sample_names;
  }

 private:
  double start_us_ = 0;
  std::map<std::string, std::vector<double>> samples_;
};

// Drives a Cache as an inference engine's scheduler does.
class Engine {
 public:
  explicit Engine(int32_t pages)
      : cache_({.capacity_pages = pages, .page_tokens = kPageTokens, .max_tokens = 1 << 20}) {}

  Cache& cache() { return cache_; }

  std::vector<uint32_t> GenerateTokens(int32_t count) {
    std::vector<uint32_t> tokens(count);
    std::ranges::iota(tokens, next_token_);
    next_token_ += count;
    return tokens;
  }

  uint64_t PrefillSequence(int32_t tokens) {
    const uint64_t id = ++last_id_;
    const std::vector<uint32_t> ids = GenerateTokens(tokens);
    ExitOnFailure(cache_.AdmitSequence(kClient, SequenceId{id}, MakePrompt(ids)).status());
    ExitOnFailure(cache_.PlanStep(kClient, {{id}, {tokens}}, plan_));
    ExitOnFailure(cache_.CommitStep(kClient, {plan_.step}));
    cache_.FinishStep(plan_.step);
    return id;
  }

  void ExtendSequences(const std::vector<uint64_t>& ids, int32_t count) {
    ExitOnFailure(cache_.PlanStep(kClient, {ids, std::vector(ids.size(), count)}, plan_));
    ExitOnFailure(
        cache_.CommitStep(kClient, {plan_.step, GenerateTokens(std::ssize(ids) * count)}));
    cache_.FinishStep(plan_.step);
  }

  // Fills the pool with cached pages in a fragmented eviction order, as after long use: sequences
  // grow concurrently by one page at a time, and are released in round-robin order.
  void FillWithCachedPages() {
    constexpr size_t kBatchSize = 256;
    std::vector<uint64_t> ids;
    while (cache_.GetStats().evicted_pages < cache_.GetStats().pages.capacity) {
      while (ids.size() < kBatchSize) ids.push_back(PrefillSequence(100));
      ExtendSequences(ids, kPageTokens);
      for (int32_t i = 0; i < 8; ++i) ReleaseSequence(ids[i]);
      ids.erase(ids.begin(), ids.begin() + 8);
    }
    for (const uint64_t id : ids) ReleaseSequence(id);
  }

  // Keeps two steps in flight, as an engine does that overlaps scheduling with the forward pass.
  void TimeDecodeSteps(int32_t batch, int32_t context, const std::string& name, Timings& timings) {
    std::vector<uint64_t> ids(batch);
    for (int32_t i = 0; i < batch; ++i) ids[i] = PrefillSequence(context + i % kPageTokens);
    const int64_t initial_evicted_pages = cache_.GetStats().evicted_pages;
    ExitOnFailure(cache_.PlanStep(kClient, {ids}, plan_));
    for (int32_t i = 0; i < kDecodeSteps; ++i) {
      const StepId previous_step = plan_.step;
      const std::vector<uint32_t> sampled = GenerateTokens(batch);
      timings.StartTimer();
      ExitOnFailure(cache_.CommitStep(kClient, {previous_step, sampled}));
      ExitOnFailure(cache_.PlanStep(kClient, {ids}, plan_));
      cache_.FinishStep(previous_step);
      timings.RecordElapsedTime(name);
    }
    const int64_t filled_pages = int64_t{batch} * kDecodeSteps / kPageTokens;
    const int32_t expected_length = context + kDecodeSteps + 1;
    ExitOnFailure(plan_.lengths[0] == expected_length,
                  "the first sequence has %d tokens; expected %d", plan_.lengths[0],
                  expected_length);
    const int64_t evicted_pages = cache_.GetStats().evicted_pages - initial_evicted_pages;
    ExitOnFailure(evicted_pages >= filled_pages - batch,
                  "decoding evicted %d pages; expected at least %d", evicted_pages,
                  filled_pages - batch);
    const int64_t held_pages = cache_.GetStats().pages.held;
    const int64_t initial_cached_pages = cache_.GetStats().pages.cached;
    cache_.FinishStep(plan_.step);
    for (const uint64_t id : ids) ReleaseSequence(id);
    const int64_t cached_pages = cache_.GetStats().pages.cached - initial_cached_pages;
    ExitOnFailure(cached_pages >= held_pages - 2 * batch,
                  "releasing the sequences cached %d pages; expected at least %d", cached_pages,
                  held_pages - 2 * batch);
  }

  // Times each phase of one long request, from hashing to release.
  void TimeRequest(const std::vector<uint32_t>& tokens, int32_t expected_hit_tokens,
                   const std::string& name, Timings& timings) {
    const uint64_t id = ++last_id_;
    timings.StartTimer();
    const Prompt prompt = MakePrompt(tokens);
    double total = timings.RecordElapsedTime(name + ".hash");
    const int32_t hit_tokens =
        cache_.AdmitSequence(kClient, SequenceId{id}, prompt).value().cached_tokens;
    total += timings.RecordElapsedTime(name + ".admit");
    ExitOnFailure(cache_.PlanStep(kClient, {{id}, {prompt.length() - hit_tokens}}, plan_));
    total += timings.RecordElapsedTime(name + ".step");
    ExitOnFailure(cache_.CommitStep(kClient, {plan_.step}));
    timings.RecordElapsedTime(name + ".commit");
    cache_.FinishStep(plan_.step);
    timings.RecordElapsedTime(name + ".finish");
    ReleaseSequence(id);
    timings.RecordElapsedTime(name + ".release");
    timings.AddSample(name, total);
    ExitOnFailure(hit_tokens == expected_hit_tokens, "the admission hit %d tokens; expected %d",
                  hit_tokens, expected_hit_tokens);
  }

  void ReleaseSequence(uint64_t id) {
    ExitOnFailure(cache_.ReleaseSequence(kClient, SequenceId{id}, false));
  }

 private:
  Prompt MakePrompt(const std::vector<uint32_t>& tokens) const {
    return Prompt::Create(cache_.options(), {.scope = "bench", .tokens = tokens}).value();
  }

  Cache cache_;
  Plan plan_;
  uint64_t last_id_ = 0;
  uint32_t next_token_ = 0;
};

void RunPoolBenchmarks(int32_t pages, const std::string& suffix, Timings& timings) {
  Engine engine(pages);
  engine.FillWithCachedPages();
  for (const int32_t batch : {256, 1024}) {
    engine.TimeDecodeSteps(batch, kContextTokens, absl::StrFormat("decode_%d%s", batch, suffix),
                           timings);
  }
  // Only the 10x pool has the capacity for 1024 sequences of 10x length.
  for (const int32_t batch : {256, 1024}) {
    if (int64_t{batch} * 11 * kContextTokens > int64_t{pages} * kPageTokens) continue;
    engine.TimeDecodeSteps(batch, 10 * kContextTokens,
                           absl::StrFormat("decode_%d_context_10x%s", batch, suffix), timings);
  }
  for (int32_t i = 0; i < kAdmissionCount; ++i) {
    const std::vector<uint32_t> tokens = engine.GenerateTokens(kLongPromptTokens);
    engine.TimeRequest(tokens, 0, "admit_128k_cold" + suffix, timings);
    engine.TimeRequest(tokens, kLongPromptTokens - kPageTokens, "admit_128k_cached" + suffix,
                       timings);
  }
  ExitOnFailure(engine.cache().CheckInvariants());
  for (int32_t i = 0; i < kSnapshotCount && pages == kPageCount; ++i) {
    std::string bytes;
    timings.StartTimer();
    engine.cache().SaveSnapshot(bytes);
    timings.RecordElapsedTime("snapshot.save");
    ExitOnFailure(Cache::LoadSnapshot(engine.cache().options(), bytes).status());
    timings.RecordElapsedTime("snapshot.load");
  }
}

// Returns the heap bytes per page in two states: all pages cached, and all pages referenced by
// sequences whose tokens are half prompt and half generated.
std::pair<double, double> MeasureHeapBytesPerPage() {
  const double before = GetHeapBytes();
  Engine engine(kPageCount);
  engine.FillWithCachedPages();
  const double cached_bytes = GetHeapBytes() - before;
  std::vector<uint64_t> ids(kPageCount * kPageTokens / (2 * kContextTokens));
  for (uint64_t& id : ids) id = engine.PrefillSequence(kContextTokens);
  for (int32_t i = 0; i < kContextTokens; ++i) engine.ExtendSequences(ids, 1);
  return {cached_bytes / kPageCount, (GetHeapBytes() - before) / kPageCount};
}

void RunBenchmarks(bool json) {
  const auto [cached_bytes, held_bytes] = MeasureHeapBytesPerPage();
  Timings timings;
  RunPoolBenchmarks(kPageCount, "", timings);
  RunPoolBenchmarks(10 * kPageCount, "_pool_10x", timings);

  std::vector<std::string> rows;
  for (const std::string& name : timings.ListNames()) {
    const double p50 = timings.ComputeQuantile(name, 0.5);
    const double p99 = timings.ComputeQuantile(name, 0.99);
    rows.push_back(json ? absl::StrFormat(R"("%s": {"p50": %.2f, "p99": %.2f})", name, p50, p99)
                        : absl::StrFormat("%-40s %9.1f %9.1f", name, p50, p99));
  }
  if (json) {
    absl::PrintF(R"({"pages": %d, "page_tokens": %d, "context_tokens": %d, )"
                 R"("bytes_per_page": {"cached": %.1f, "held": %.1f}, "microseconds": {%s}})"
                 "\n",
                 kPageCount, kPageTokens, kContextTokens, cached_bytes, held_bytes,
                 absl::StrJoin(rows, ", "));
    return;
  }
  absl::PrintF("%d pages of %d tokens; decoding from %d tokens\n", kPageCount, kPageTokens,
               kContextTokens);
  absl::PrintF("%-40s %9s %9s\n%s\n", "", "p50 us", "p99 us", absl::StrJoin(rows, "\n"));
  absl::PrintF("bookkeeping: %.0f bytes a page when cached, %.0f when held\n", cached_bytes,
               held_bytes);
}

}  // namespace
}  // namespace kvkeep

int main(int argc, char** argv) {
  const bool json = argc == 2 && std::string(argv[1]) == "--json";
  kvkeep::ExitOnFailure(json || argc == 1, "usage: cache_bench [--json]");
  kvkeep::RunBenchmarks(json);
}
