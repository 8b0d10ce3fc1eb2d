#include <numeric>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/examples/demo/forward.h"
#include "client/examples/demo/roles.h"
#include "kernels/base/status_macros.h"

namespace kvkeep::demo {
namespace {

constexpr int kPromptTokens = 257;
constexpr int kGeneratedTokens = 10;

// Derives the next token from all keys and values of `sequence`, so any corruption changes the
// token.
absl::StatusOr<uint32_t> SampleToken(const client::Sequence& sequence, int32_t layers) {
  uint32_t hash = 0;
  for (int32_t layer = 0; layer < layers; ++layer) {
    KVKEEP_ASSIGN_OR_RETURN(const client::KeysAndValues layer_rows, sequence.Read(layer));
    for (const Tensor& rows : {layer_rows.keys.tensor, layer_rows.values.tensor}) {
      hash = std::accumulate(rows.as<uint32_t>(), rows.as<uint32_t>() + rows.element_count() / 2,
                             hash, [](uint32_t sum, uint32_t word) { return sum * 31 + word; });
    }
  }
  return hash % 9973;
}

}  // namespace

absl::StatusOr<Generation> RunEngine(const client::Pool& pool, const Model& model,
                                     absl::FunctionRef<absl::Status()> on_midpoint) {
  KVKEEP_ASSIGN_OR_RETURN(const auto worker, client::Worker::Attach(pool));
  std::vector<uint32_t> ids(kPromptTokens);
  std::ranges::iota(ids, 0);
  KVKEEP_ASSIGN_OR_RETURN(const client::Sequence sequence,
                          pool.Admit(client::MakePrompt("engine", ids)));
  Generation generation = {kPromptTokens, sequence.cached_tokens()};
  for (int32_t position = generation.cached_tokens;
       ids.size() < kPromptTokens + kGeneratedTokens;) {
    const client::TokenIds new_tokens = client::TokenIds(ids).subspan(position);
    KVKEEP_ASSIGN_OR_RETURN(const client::Step step,
                            pool.Step({{sequence.id(), static_cast<int32_t>(new_tokens.size())}}));
    if (ids.size() == kPromptTokens + kGeneratedTokens / 2) KVKEEP_RETURN_IF_ERROR(on_midpoint());
    std::vector<Token> tokens;
    for (const uint32_t id : new_tokens) tokens.push_back({id, position++});
    KVKEEP_RETURN_IF_ERROR(RunForwardPass(model, pool.info(), *worker, step, tokens));
    KVKEEP_RETURN_IF_ERROR(step.Commit(new_tokens));
    KVKEEP_ASSIGN_OR_RETURN(const uint32_t next, SampleToken(sequence, pool.info().layers_size()));
    ids.push_back(next);
    absl::StrAppend(&generation.text, " ", next);
  }
  return generation;
}

}  // namespace kvkeep::demo
