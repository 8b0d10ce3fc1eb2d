#include "tests/bench/steps/engine.h"

#include "kernels/base/status_macros.h"
#include "tests/bench/steps/report.h"

namespace kvkeep {
namespace {

constexpr char kScope[] = "benchmark";
constexpr uint32_t kVocabularySize = 128256;
constexpr int kFillerPages = 250;

}  // namespace

absl::StatusOr<client::Pool> Engine::CreateFullPool(const client::Client& client,
                                                    const std::string& name, int32_t pages) {
  v1::PoolSpec spec;
  spec.mutable_shape()->set_layers(1);
  spec.mutable_shape()->set_kv_heads(1);
  spec.mutable_shape()->set_head_dim(8);
  spec.set_dtype("fp16");
  spec.set_page_tokens(kPageTokens);
  spec.set_pages(pages);
  spec.set_max_tokens(kLongPromptTokens);
  KVKEEP_ASSIGN_OR_RETURN(client::Pool pool, client.CreatePool(name, spec));
  KVKEEP_ASSIGN_OR_RETURN(const auto engine, AttachWorker(pool));
  for (int32_t filled = 0; filled < pages; filled += kFillerPages) {
    KVKEEP_RETURN_IF_ERROR(
        engine->ServePrompt(engine->GenerateTokens(kFillerPages * kPageTokens), 0).status());
  }
  KVKEEP_ASSIGN_OR_RETURN(const v1::PoolStatus status, pool.Describe());
  if (status.stats().cached() == status.stats().capacity()) return pool;
  return Internal("the pool is not full: %s", status.stats().ShortDebugString());
}

absl::StatusOr<std::unique_ptr<Engine>> Engine::AttachWorker(const client::Pool& pool) {
  std::unique_ptr<Engine> engine(new Engine(pool));
  // Page zeroing is disabled, because the cpu device would count this GPU work as host time.
  KVKEEP_ASSIGN_OR_RETURN(
      engine->worker_, client::Worker::Attach(pool, {.zero_rows = false, .external_writes = true}));
  return engine;
}

std::vector<uint32_t> Engine::GenerateTokens(int count) {
  std::vector<uint32_t> tokens(count);
  for (uint32_t& token : tokens) token = random_() % kVocabularySize;
  return tokens;
}

absl::StatusOr<double> Engine::RunWorkerStep(const client::Step& step) {
  Stopwatch stopwatch;
  KVKEEP_RETURN_IF_ERROR(worker_->Begin(step));
  KVKEEP_RETURN_IF_ERROR(worker_->End());
  return stopwatch.TakeElapsedUs();
}

absl::StatusOr<client::Sequence> Engine::PrefillPrompt(client::TokenIds prompt, Latency& latency) {
  Stopwatch stopwatch;
  client::Sequence sequence = batch_.Admit(client::MakePrompt(kScope, prompt));
  const auto tokens = static_cast<int32_t>(prompt.size());
  KVKEEP_ASSIGN_OR_RETURN(const client::Step step,
                          batch_.Step({{sequence.id(), tokens, /*clip_to_prompt=*/true}}));
  latency.scheduler_us = stopwatch.TakeElapsedUs();
  KVKEEP_ASSIGN_OR_RETURN(latency.worker_us, RunWorkerStep(step));
  stopwatch.TakeElapsedUs();
  KVKEEP_RETURN_IF_ERROR(batch_.Commit(step));
  KVKEEP_RETURN_IF_ERROR(batch_.Send());
  latency.scheduler_us += stopwatch.TakeElapsedUs();
  return sequence;
}

absl::StatusOr<Engine::Latency> Engine::ServePrompt(client::TokenIds prompt,
                                                    int32_t cached_tokens) {
  Latency latency;
  KVKEEP_ASSIGN_OR_RETURN(const client::Sequence sequence, PrefillPrompt(prompt, latency));
  KVKEEP_ASSIGN_OR_RETURN(const int32_t length, sequence.Length());
  if (sequence.cached_tokens() != cached_tokens || length != std::ssize(prompt)) {
    return Internal("%d of %d tokens hit; expected %d of %d", sequence.cached_tokens(), length,
                    cached_tokens, prompt.size());
  }
  KVKEEP_RETURN_IF_ERROR(sequence.Release());
  return latency;
}

absl::Status Engine::StartDecodeBatch(int sequences, int context_tokens) {
  for (int i = 0; i < sequences; ++i) {
    const std::vector<uint32_t> prompt = GenerateTokens(context_tokens + i % kPageTokens);
    Latency latency;
    KVKEEP_ASSIGN_OR_RETURN(const client::Sequence sequence, PrefillPrompt(prompt, latency));
    decode_batch_.push_back({sequence.id()});
    if (i == 0) first_sequence_tokens_ = prompt;
  }
  return RunDecodeStep().status();
}

absl::StatusOr<Engine::Latency> Engine::RunDecodeStep() {
  const std::vector<uint32_t> ids = GenerateTokens(decode_batch_.size());
  if (last_step_) first_sequence_tokens_.push_back(ids[0]);
  Latency latency;
  Stopwatch stopwatch;
  if (last_step_) KVKEEP_RETURN_IF_ERROR(batch_.Commit(*last_step_, ids));
  KVKEEP_ASSIGN_OR_RETURN(last_step_, batch_.Step(decode_batch_));
  latency.scheduler_us = stopwatch.TakeElapsedUs();
  KVKEEP_ASSIGN_OR_RETURN(latency.worker_us, RunWorkerStep(*last_step_));
  return latency;
}

absl::Status Engine::VerifyDecodedPages() {
  KVKEEP_ASSIGN_OR_RETURN(const int32_t hit,
                          pool_.Match(client::MakePrompt(kScope, first_sequence_tokens_)));
  const int32_t expected = (std::ssize(first_sequence_tokens_) - 1) / kPageTokens * kPageTokens;
  return hit == expected ? absl::OkStatus()
                         : Internal("%d decoded tokens hit; expected %d", hit, expected);
}

absl::StatusOr<double> Engine::TimeEmptyRequest() {
  Stopwatch stopwatch;
  KVKEEP_RETURN_IF_ERROR(batch_.Send());
  return stopwatch.TakeElapsedUs();
}

}  // namespace kvkeep
