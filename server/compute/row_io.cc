#include "server/compute/row_io.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/ops/gather.h"
#include "kernels/ops/named_arguments.h"
#include "server/compute/device_plan.h"

namespace kvkeep {
namespace {

// The bytes of keys in one message. Keys and values together stay below gRPC's default size limit.
constexpr int64_t kChunkBytes = 1 << 20;

// The size of a row, and the distribution of its heads over the shards.
struct RowShape {
  RowShape(const v1::PoolInfo& pool, DType dtype)
      : pool(pool),
        head_bytes(pool.head_dim() * GetElementBytes(dtype)),
        bytes(pool.kv_heads() * head_bytes),
        shard_bytes(pool.shard_kv_heads() * head_bytes) {}

  int64_t GetFirstHead(int64_t shard) const {
    return shard * pool.kv_heads() / pool.devices_size();
  }
  // Returns true if the previous shard has the same heads, because there are more shards than
  // heads.
  bool IsReplica(int64_t shard) const {
    return shard > 0 && GetFirstHead(shard) == GetFirstHead(shard - 1);
  }

  const v1::PoolInfo& pool;
  int64_t head_bytes;
  int64_t bytes;
  int64_t shard_bytes;
};

// Parses the dtype of transferred rows. An empty `name` selects `fallback`.
absl::StatusOr<DType> ParseRowDType(const std::string& name, DType fallback) {
  if (name.empty()) return fallback;
  KVKEEP_ASSIGN_OR_RETURN(const DType dtype, ParseDType(name));
  if (dtype == DType::kInt32 || dtype == DType::kInt64 || dtype == DType::kUInt8) {
    return InvalidArgument("the dtype of rows must be fp16, bf16, fp32 or fp8, not %s",
                           GetName(dtype));
  }
  return dtype;
}

// Copies the rows at `slots` of one layer into `rows`, for the heads of one shard.
absl::Status GatherShardRows(const Shard& shard, int64_t first_head, const RowShape& row,
                             int32_t layer, absl::Span<const int32_t> slots, DType dtype,
                             v1::Rows& rows, DeviceExecutor::ExecutionContext& context) {
  const PoolGeometry& geometry = shard.view.geometry();
  const int64_t token_count = slots.size();
  const bool has_all_heads = row.shard_bytes == row.bytes;
  std::string shard_rows(has_all_heads ? 0 : token_count * row.shard_bytes, '\0');
  GatherArgs args = {.error_flag = context.GetErrorFlag()};
  KVKEEP_ASSIGN_OR_RETURN(args.slots, context.UploadIndices(slots));
  KVKEEP_ASSIGN_OR_RETURN(args.out, context.AllocateScratch(dtype, {token_count, geometry.kv_heads,
                                                                    geometry.head_dim}));
  for (int part = 0; part < geometry.kv_tensor_count(); ++part) {
    std::string& output = part == 0 ? *rows.mutable_keys() : *rows.mutable_values();
    output.resize(token_count * row.bytes);
    args.cache = shard.view.GetLayerCache(layer, part);
    args.scale = part == 0 ? geometry.layers[layer].k_scale : geometry.layers[layer].v_scale;
    KVKEEP_RETURN_IF_ERROR(Gather(args, context.stream()));
    // A copy to pageable memory has completed when it returns.
    KVKEEP_RETURN_IF_ERROR(context.device().CopyMemory(
        has_all_heads ? output.data() : shard_rows.data(), args.out.data,
        token_count * row.shard_bytes, context.stream()));
    for (int64_t token = 0; token < token_count && !has_all_heads; ++token) {
      std::memcpy(&output[token * row.bytes + first_head * row.head_bytes],
                  &shard_rows[token * row.shard_bytes], row.shard_bytes);
    }
  }
  return absl::OkStatus();
}

// Copies the rows at `slots` of one layer from all shards into `rows`.
absl::Status GatherChunk(const Pool& pool, int32_t layer, absl::Span<const int32_t> slots,
                         DType dtype, v1::Rows& rows) {
  const RowShape row(pool.info(), dtype);
  for (size_t index = 0; index < pool.memory().shards().size(); ++index) {
    if (row.IsReplica(index)) continue;
    const Shard& shard = pool.memory().shards()[index];
    KVKEEP_RETURN_IF_ERROR(shard.executor.RunAndSynchronize([&](auto& context) {
      return GatherShardRows(shard, row.GetFirstHead(index), row, layer, slots, dtype, rows,
                             context);
    }));
  }
  return absl::OkStatus();
}

// Converts fp8 `rows` to the fp32 values that an append quantizes back to the same bytes. The
// append kernels take no fp8 input.
absl::StatusOr<std::string> DequantizeRows(const std::string& rows, int64_t head_dim, float scale) {
  const int64_t head_count = std::ssize(rows) / head_dim;
  std::string dequantized(rows.size() * sizeof(float), '\0');
  if (rows.empty()) return dequantized;
  int32_t page = 0;
  KVKEEP_RETURN_IF_ERROR(
      Gather({.cache = Tensor::Dense(const_cast<char*>(rows.data()), DType::kFloat8E4M3, {},
                                     {1, head_count, head_dim}),
              .out = Tensor::Dense(dequantized.data(), DType::kFloat32, {}, {head_count, head_dim}),
              .scale = scale,
              .page_table = Tensor::Dense(&page, DType::kInt32, {}, {1})},
             {}));
  return dequantized;
}

// Uploads `rows` with all their heads, and appends the heads of one shard to `slots` of one layer.
absl::Status AppendShardRows(const Shard& shard, int64_t first_head, const RowShape& row,
                             int32_t layer, absl::Span<const int32_t> slots, DType dtype,
                             const v1::Rows& rows, DeviceExecutor::ExecutionContext& context) {
  const PoolGeometry& geometry = shard.view.geometry();
  const int64_t token_count = slots.size();
  KVKEEP_ASSIGN_OR_RETURN(const Tensor uploaded, context.UploadIndices(slots));
  StepIndices indices = {.token_count = static_cast<int32_t>(token_count),
                         .slots = Tensor::Dense(uploaded.data, uploaded.dtype, uploaded.device,
                                                {geometry.group_count, token_count}),
                         .error_flag = context.GetErrorFlag()};
  indices.slots.strides[0] = 0;  // The kernel reads only the slots of this layer's group.
  KVKEEP_ASSIGN_OR_RETURN(
      const Tensor keys_and_values,
      context.AllocateScratch(dtype, {2, token_count, row.pool.kv_heads(), geometry.head_dim}));
  for (int part = 0; part < geometry.kv_tensor_count(); ++part) {
    KVKEEP_RETURN_IF_ERROR(context.device().CopyMemory(
        keys_and_values.Select(0, part).data, (part == 0 ? rows.keys() : rows.values()).data(),
        token_count * row.bytes, context.stream()));
  }
  const Tensor shard_heads = keys_and_values.Slice(2, first_head, first_head + geometry.kv_heads);
  const auto launch_append = [&](auto args) {
    KVKEEP_RETURN_IF_ERROR(shard.view.BindArguments(layer, indices, /*skip_rope=*/true, args));
    return LaunchKernel(args, context.stream());
  };
  if (geometry.mla) return launch_append(MlaRopeAppendArgs{.latent = shard_heads.Select(0, 0)});
  return launch_append(
      RopeAppendArgs{.k = shard_heads.Select(0, 0), .v = shard_heads.Select(0, 1)});
}

// Writes `rows` to `slots` of one layer, on all shards.
absl::Status AppendChunk(const Pool& pool, int32_t layer, absl::Span<const int32_t> slots,
                         DType dtype, const v1::Rows& rows) {
  const RowShape row(pool.info(), dtype);
  for (size_t index = 0; index < pool.memory().shards().size(); ++index) {
    const Shard& shard = pool.memory().shards()[index];
    KVKEEP_RETURN_IF_ERROR(shard.executor.RunAndSynchronize([&](auto& context) {
      return AppendShardRows(shard, row.GetFirstHead(index), row, layer, slots, dtype, rows,
                             context);
    }));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ReadRows(Pool& pool, const v1::ReadSequenceRequest& request,
                      const WaitOptions& wait_options,
                      absl::FunctionRef<bool(const v1::ReadSequenceResponse&)> send) {
  KVKEEP_RETURN_IF_ERROR(pool.CheckHasSequences("ReadSequence"));
  const PoolView& view = pool.memory().shards()[0].view;
  KVKEEP_RETURN_IF_ERROR(view.CheckLayer(request.layer()));
  const DType pool_dtype = view.geometry().dtype;
  KVKEEP_ASSIGN_OR_RETURN(
      const DType dtype,
      ParseRowDType(request.dtype(),
                    pool_dtype == DType::kFloat8E4M3 ? DType::kFloat32 : pool_dtype));
  if (dtype == DType::kFloat8E4M3 && pool_dtype != dtype) {
    return InvalidArgument("only an fp8 pool can be read as fp8, but the pool's dtype is %s",
                           GetName(pool_dtype));
  }

  v1::Record::Read range;
  range.set_sequence(request.sequence());
  range.set_group(view.geometry().layers[request.layer()].group);
  range.set_begin(request.begin());
  if (request.has_end()) range.set_end(request.end());
  KVKEEP_ASSIGN_OR_RETURN(
      const DaemonOperations::RowRead read,
      pool.daemon_operations().BeginRead(ClientId{request.client()}, range, wait_options));

  v1::ReadSequenceResponse response;
  response.set_tokens(read.slots.size());
  response.set_dtype(GetName(dtype));
  const size_t chunk_token_count =
      std::max<int64_t>(1, kChunkBytes / RowShape(pool.info(), dtype).bytes);
  absl::Span<const int32_t> remaining_slots = read.slots;
  do {
    const absl::Span<const int32_t> slots = remaining_slots.subspan(0, chunk_token_count);
    if (!slots.empty()) {
      KVKEEP_RETURN_IF_ERROR(
          GatherChunk(pool, request.layer(), slots, dtype, *response.mutable_rows()));
    }
    if (!send(response)) {
      return absl::CancelledError(absl::StrFormat(
          "the client closed the stream during the read of sequence %d", request.sequence()));
    }
    remaining_slots.remove_prefix(slots.size());
  } while (!remaining_slots.empty());
  return absl::OkStatus();
}

absl::Status WriteRows(Pool& pool, const v1::Plan& plan, const std::string& dtype_name,
                       absl::FunctionRef<const v1::Rows*()> receive) {
  const PoolGeometry& geometry = pool.memory().shards()[0].view.geometry();
  KVKEEP_ASSIGN_OR_RETURN(const DType dtype, ParseRowDType(dtype_name, geometry.dtype));
  for (const Shard& shard : pool.memory().shards()) {
    KVKEEP_RETURN_IF_ERROR(shard.executor.RunAndSynchronize(
        [&](DeviceExecutor::ExecutionContext& context) -> absl::Status {
          KVKEEP_ASSIGN_OR_RETURN(const DevicePlan uploaded,
                                  DevicePlan::UploadPlan(plan, 0, context));
          return shard.view.RunPageOperations(uploaded.page_operations, context.GetErrorFlag(),
                                              context.stream());
        }));
  }
  const size_t row_bytes = RowShape(pool.info(), dtype).bytes;
  for (int32_t layer = 0; layer < std::ssize(geometry.layers); ++layer) {
    absl::Span<const int32_t> remaining_slots = plan.groups(geometry.layers[layer].group).slots();
    while (!remaining_slots.empty()) {
      const v1::Rows* rows = receive();
      if (rows == nullptr) {
        return InvalidArgument("unexpected end of the row stream: %d rows of layer %d are missing",
                               remaining_slots.size(), layer);
      }
      const size_t bytes = rows->keys().size();
      const size_t token_count = bytes / row_bytes;
      if (token_count == 0 || bytes % row_bytes != 0 || token_count > remaining_slots.size() ||
          rows->values().size() != (geometry.mla ? 0 : bytes)) {
        return InvalidArgument(
            "got %d bytes of keys and %d of values for layer %d; expected 1 to %d rows of %d bytes",
            bytes, rows->values().size(), layer, remaining_slots.size(), row_bytes);
      }
      v1::Rows dequantized;
      const bool is_fp8 = dtype == DType::kFloat8E4M3;
      if (is_fp8) {
        const LayerGeometry& scales = geometry.layers[layer];
        KVKEEP_ASSIGN_OR_RETURN(*dequantized.mutable_keys(),
                                DequantizeRows(rows->keys(), geometry.head_dim, scales.k_scale));
        KVKEEP_ASSIGN_OR_RETURN(*dequantized.mutable_values(),
                                DequantizeRows(rows->values(), geometry.head_dim, scales.v_scale));
      }
      KVKEEP_RETURN_IF_ERROR(AppendChunk(pool, layer, remaining_slots.subspan(0, token_count),
                                         is_fp8 ? DType::kFloat32 : dtype,
                                         is_fp8 ? dequantized : *rows));
      remaining_slots.remove_prefix(token_count);
    }
  }
  if (receive() == nullptr) return absl::OkStatus();
  return InvalidArgument("received more rows after all %d layers were complete",
                         geometry.layers.size());
}

}  // namespace kvkeep
