// Stores a prompt's keys and values in a new pool, and prints how many tokens a second admission
// finds cached.
#include <iostream>
#include <numeric>
#include <vector>

#include "client/cpp/client.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

constexpr int kTokenCount = 100;
constexpr int kHeadDim = 64;

absl::StatusOr<int32_t> AdmitPromptTwice() {
  v1::PoolSpec spec;
  spec.mutable_shape()->set_layers(1);
  spec.mutable_shape()->set_kv_heads(1);
  spec.mutable_shape()->set_head_dim(kHeadDim);
  spec.mutable_shape()->set_rotary_dim(kHeadDim);
  spec.set_pairing(v1::PAIRING_HALF);
  spec.set_dtype("fp32");
  spec.set_pages(16);
  KVKEEP_ASSIGN_OR_RETURN(const client::Client client, client::Client::Connect());
  KVKEEP_ASSIGN_OR_RETURN(const client::Pool pool, client.CreatePool("tiny", spec));
  KVKEEP_ASSIGN_OR_RETURN(const auto worker, client::Worker::Attach(pool));

  std::vector<uint32_t> ids(kTokenCount);
  std::iota(ids.begin(), ids.end(), 0);
  std::vector<float> rows(size_t{3} * kTokenCount * kHeadDim, 1);
  const Tensor qkv = Tensor::Dense(rows.data(), DType::kFloat32, {}, {3, kTokenCount, 1, kHeadDim});
  KVKEEP_ASSIGN_OR_RETURN(const client::Sequence first,
                          pool.Admit(client::MakePrompt("tiny@v1", ids)));
  KVKEEP_ASSIGN_OR_RETURN(const client::Step step, pool.Step({{first.id(), kTokenCount}}));
  KVKEEP_RETURN_IF_ERROR(worker->Begin(step));
  KVKEEP_RETURN_IF_ERROR(
      worker->RopeAppend(0, {.q = qkv.Select(0, 0), .k = qkv.Select(0, 1), .v = qkv.Select(0, 2)}));
  KVKEEP_RETURN_IF_ERROR(worker->End());
  KVKEEP_RETURN_IF_ERROR(step.Commit());
  KVKEEP_ASSIGN_OR_RETURN(const client::Sequence second,
                          pool.Admit(client::MakePrompt("tiny@v1", ids)));
  return second.cached_tokens();
}

}  // namespace
}  // namespace kvkeep

int main() {
  const absl::StatusOr<int32_t> cached_tokens = kvkeep::AdmitPromptTwice();
  if (!cached_tokens.ok()) {
    std::cerr << cached_tokens.status() << "\n";
    return 1;
  }
  std::cout << *cached_tokens << " tokens were cached\n";
}
