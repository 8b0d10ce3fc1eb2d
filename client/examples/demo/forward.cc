#include "client/examples/demo/forward.h"

#include "kernels/base/status_macros.h"
#include "kernels/device/device.h"

namespace kvkeep::demo {
namespace {

// The q, k or v tensor of one layer, in the worker's device memory.
class Activations {
 public:
  static absl::StatusOr<Activations> Create(Device& device, TensorKind part, int64_t tokens,
                                            int64_t heads, int64_t dim) {
    KVKEEP_ASSIGN_OR_RETURN(DeviceResource memory, device.AllocateMemory(tokens * heads * dim * 2));
    const Tensor tensor =
        Tensor::Dense(memory.data(), DType::kBFloat16, device.id(), {tokens, heads, dim});
    return Activations(device, part, std::move(memory), tensor);
  }

  absl::StatusOr<Tensor> GenerateValues(const std::vector<Token>& tokens) {
    host_copy_.resize(tokens.size() * tensor_.strides[0]);
    for (size_t i = 0; i < tokens.size(); ++i) GenerateActivations(tokens[i], part_, GetHostRow(i));
    KVKEEP_RETURN_IF_ERROR(
        device_.CopyMemory(tensor_.data, host_copy_.data(), host_copy_.size() * 2, {}));
    return tensor_;
  }

  absl::Status CheckRotatedQueries(const Model& model, const std::vector<Token>& tokens) {
    KVKEEP_RETURN_IF_ERROR(
        device_.CopyMemory(host_copy_.data(), tensor_.data, host_copy_.size() * 2, {}));
    for (size_t i = 0; i < tokens.size(); ++i) {
      if (CountMismatches(model, tokens[i], part_, tensor_.shape[2], GetHostRow(i)) > 0) {
        return Internal("the rotated query at position %d differs from the reference",
                        tokens[i].position);
      }
    }
    return absl::OkStatus();
  }

 private:
  Activations(Device& device, TensorKind part, DeviceResource memory, const Tensor& tensor)
      : device_(device), part_(part), memory_(std::move(memory)), tensor_(tensor) {}

  absl::Span<uint16_t> GetHostRow(size_t token) {
    return absl::MakeSpan(host_copy_).subspan(token * tensor_.strides[0], tensor_.strides[0]);
  }

  Device& device_;
  TensorKind part_;
  DeviceResource memory_;
  Tensor tensor_;
  std::vector<uint16_t> host_copy_;
};

}  // namespace

absl::Status RunForwardPass(const Model& model, const v1::PoolInfo& pool, client::Worker& worker,
                            const client::Step& step, std::vector<Token> tokens) {
  KVKEEP_ASSIGN_OR_RETURN(Device* const device, Device::Open(worker.device()));
  const auto allocate = [&](TensorKind part, int64_t heads, int64_t dim) {
    return Activations::Create(*device, part, tokens.size(), heads, dim);
  };
  KVKEEP_ASSIGN_OR_RETURN(auto queries, allocate(TensorKind::kQuery, model.q_heads, model.q_dim));
  KVKEEP_ASSIGN_OR_RETURN(auto keys, allocate(TensorKind::kKey, pool.kv_heads(), pool.head_dim()));
  KVKEEP_ASSIGN_OR_RETURN(auto values,
                          allocate(TensorKind::kValue, pool.kv_heads(), pool.head_dim()));
  KVKEEP_RETURN_IF_ERROR(worker.Begin(step));
  for (int32_t layer = 0; layer < pool.layers_size(); ++layer) {
    for (Token& token : tokens) token.layer = layer;
    KVKEEP_ASSIGN_OR_RETURN(const Tensor q, queries.GenerateValues(tokens));
    KVKEEP_ASSIGN_OR_RETURN(const Tensor k, keys.GenerateValues(tokens));
    if (model.mla) {
      KVKEEP_RETURN_IF_ERROR(worker.MlaRopeAppend(layer, {.q = q, .latent = k}));
    } else {
      KVKEEP_ASSIGN_OR_RETURN(const Tensor v, values.GenerateValues(tokens));
      KVKEEP_RETURN_IF_ERROR(worker.RopeAppend(layer, {.q = q, .k = k, .v = v}));
    }
    // A real engine runs attention after the append, on worker.Pages(layer) and worker.Plan(layer).
    KVKEEP_RETURN_IF_ERROR(queries.CheckRotatedQueries(model, tokens));
  }
  return worker.End();
}

}  // namespace kvkeep::demo
