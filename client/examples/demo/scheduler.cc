#include <numeric>
#include <vector>

#include "client/examples/demo/roles.h"
#include "kernels/base/status_macros.h"

namespace kvkeep::demo {
namespace {

constexpr int kSharedTokens = 64;
constexpr int kUniqueTokens = 21;
constexpr int kForkCount = 4;

struct Request {
  client::Sequence sequence;
  std::vector<uint64_t> writers;  // The id of the sequence that computed each token.
};

class Scheduler {
 public:
  Scheduler(const client::Pool& pool, uint64_t worker) : pool_(pool), worker_(worker) {}

  // Admits and prefills a prompt. Returns the number of tokens that were found cached.
  absl::StatusOr<int32_t> RunPrefill(const std::string& scope) {
    std::vector<uint32_t> prompt(kSharedTokens + kUniqueTokens);
    std::iota(prompt.begin(), prompt.begin() + kSharedTokens, 0);
    std::iota(prompt.begin() + kSharedTokens, prompt.end(), 1000 * (requests_.size() + 1));
    KVKEEP_ASSIGN_OR_RETURN(const client::Sequence sequence,
                            pool_.Admit(client::MakePrompt(scope, prompt)));
    const int32_t cached = sequence.cached_tokens();
    Request request = {sequence,
                       requests_.empty() ? std::vector<uint64_t>() : requests_[0].writers};
    request.writers.resize(cached);
    request.writers.resize(prompt.size(), sequence.id());
    requests_.push_back(request);
    const int32_t count = prompt.size() - cached;
    KVKEEP_ASSIGN_OR_RETURN(const client::Step step,
                            pool_.Step({{sequence.id(), count}}, {worker_}));
    KVKEEP_RETURN_IF_ERROR(step.Wait());
    KVKEEP_RETURN_IF_ERROR(step.Commit());
    return cached;
  }

  // Each step sends one message, which also contains the commit of the previous step.
  absl::Status RunDecodeSteps() {
    client::Batch batch(pool_);
    for (int i = 0; i < kDecodeSteps; ++i) {
      std::vector<client::Extend> extends;
      std::vector<uint32_t> sampled;
      for (Request& request : requests_) {
        extends.push_back({request.sequence.id(), 1});
        sampled.push_back(next_token_++);
        request.writers.push_back(request.sequence.id());
      }
      KVKEEP_ASSIGN_OR_RETURN(const client::Step step, batch.Step(extends, {worker_}));
      KVKEEP_RETURN_IF_ERROR(batch.Commit(step, sampled));
    }
    return batch.Send();
  }

  absl::Status ForkFirstRequest() {
    for (int i = 0; i < kForkCount; ++i) {
      KVKEEP_ASSIGN_OR_RETURN(const client::Sequence child, requests_[0].sequence.Fork());
      requests_.push_back({child, requests_[0].writers});
    }
    return absl::OkStatus();
  }

  // Verifies and releases all sequences. Returns the number of values compared.
  absl::StatusOr<int64_t> CheckAndReleaseSequences(const Model& model) {
    int64_t checked_count = 0;
    for (const Request& request : requests_) {
      for (int32_t layer = 0; layer < pool_.info().layers_size(); ++layer) {
        KVKEEP_ASSIGN_OR_RETURN(const client::KeysAndValues held_rows,
                                request.sequence.Read(layer));
        for (const TensorKind part : {TensorKind::kKey, TensorKind::kValue}) {
          const Tensor& rows =
              (part == TensorKind::kKey ? held_rows.keys : held_rows.values).tensor;
          if (model.mla && part == TensorKind::kValue) continue;
          KVKEEP_RETURN_IF_ERROR(CheckRows(model, request, layer, part, rows));
          checked_count += rows.element_count();
        }
      }
      KVKEEP_RETURN_IF_ERROR(request.sequence.Release());
    }
    return checked_count;
  }

 private:
  absl::Status CheckRows(const Model& model, const Request& request, int32_t layer, TensorKind part,
                         const Tensor& rows) const {
    if (rows.shape[0] != std::ssize(request.writers)) {
      return Internal("Read returned %d rows; expected %d, the sequence's token count",
                      rows.shape[0], request.writers.size());
    }
    for (int32_t position = 0; position < rows.shape[0]; ++position) {
      const absl::Span<const uint16_t> row(rows.Select(0, position).as<uint16_t>(),
                                           rows.strides[0]);
      const Token token = {request.writers[position], position, layer};
      if (const int64_t mismatch_count =
              CountMismatches(model, token, part, pool_.info().head_dim(), row)) {
        return Internal("%d values differ from the reference in layer %d at position %d",
                        mismatch_count, layer, position);
      }
    }
    return absl::OkStatus();
  }

  const client::Pool& pool_;
  uint64_t worker_;
  std::vector<Request> requests_;
  uint32_t next_token_ = 5000;
};

}  // namespace

absl::Status RunScheduler(const client::Pool& pool, const Model& model, uint64_t worker,
                          const std::string& scope) {
  Scheduler scheduler(pool, worker);
  KVKEEP_RETURN_IF_ERROR(scheduler.RunPrefill(scope).status());
  KVKEEP_ASSIGN_OR_RETURN(const int32_t cached, scheduler.RunPrefill(scope));
  absl::PrintF("    prefill  2 prompts of %d tokens; the second found %d cached\n",
               kSharedTokens + kUniqueTokens, cached);
  KVKEEP_RETURN_IF_ERROR(scheduler.RunDecodeSteps());
  KVKEEP_ASSIGN_OR_RETURN(const v1::PoolStatus before, pool.Describe());
  KVKEEP_RETURN_IF_ERROR(scheduler.ForkFirstRequest());
  KVKEEP_RETURN_IF_ERROR(scheduler.RunDecodeSteps());
  KVKEEP_ASSIGN_OR_RETURN(const int64_t checked_count, scheduler.CheckAndReleaseSequences(model));
  absl::PrintF("    decode   %d steps, a %d-way fork, then %d steps of all\n", kDecodeSteps,
               kForkCount, kDecodeSteps);
  KVKEEP_ASSIGN_OR_RETURN(const v1::PoolStatus after, pool.Describe());
  if (before.stats().held() == 0 || after.stats().held() != 0) {
    return Internal(
        "%d pages were held while serving and %d afterwards; expected more than 0, then 0",
        before.stats().held(), after.stats().held());
  }
  absl::PrintF("    check    all %.1f million values in the pool match float64\n",
               checked_count / 1e6);
  return absl::OkStatus();
}

}  // namespace kvkeep::demo
