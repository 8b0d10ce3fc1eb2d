// A scheduler and a worker on one pool of a cpu daemon. The pool's rows are minimal and no layer
// runs, so the timings contain only metadata updates and requests. The worker consumes each plan
// between the scheduler's calls, as in a single-GPU engine.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "client/cpp/client.h"

namespace kvkeep {

class Engine {
 public:
  static constexpr int kPageTokens = 16;
  static constexpr int kLongPromptTokens = 128 << 10;

  struct Latency {
    double scheduler_us = 0;
    double worker_us = 0;
  };

  // Creates a pool in which every page is cached.
  static absl::StatusOr<client::Pool> CreateFullPool(const client::Client& client,
                                                     const std::string& name, int32_t pages);
  static absl::StatusOr<std::unique_ptr<Engine>> AttachWorker(const client::Pool& pool);

  // Returns `count` random token ids.
  std::vector<uint32_t> GenerateTokens(int count);
  // Admits `prompt` and reserves its uncached tokens in one request, and commits them in a second
  // request. Returns an error unless the prefix hit is exactly `cached_tokens` tokens. The release
  // is not timed.
  absl::StatusOr<Latency> ServePrompt(client::TokenIds prompt, int32_t cached_tokens);

  // Prefills the sequences with staggered lengths, so that 1/16 of them fill a page in each step.
  absl::Status StartDecodeBatch(int sequences, int context_tokens);
  // Sends one request with the previous step's commit and the next step, and runs that step.
  absl::StatusOr<Latency> RunDecodeStep();
  // Returns an error unless the first sequence's decoded pages are in the prefix index.
  absl::Status VerifyDecodedPages();

  // Returns the round-trip time, in microseconds, of a request with no operations.
  absl::StatusOr<double> TimeEmptyRequest();

 private:
  explicit Engine(const client::Pool& pool) : pool_(pool), batch_(pool) {}

  absl::StatusOr<double> RunWorkerStep(const client::Step& step);
  absl::StatusOr<client::Sequence> PrefillPrompt(client::TokenIds prompt, Latency& latency);

  client::Pool pool_;
  client::Batch batch_;
  std::unique_ptr<client::Worker> worker_;
  std::minstd_rand random_{std::random_device()()};
  std::vector<client::Extend> decode_batch_;
  std::vector<uint32_t> first_sequence_tokens_;
  std::optional<client::Step> last_step_;
};

}  // namespace kvkeep
