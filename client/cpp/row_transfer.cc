#include "client/cpp/row_transfer.h"

#include <sys/mman.h>

#include <algorithm>
#include <string>
#include <utility>

#include "kernels/device/device.h"
#include "proto/cpp/conversions.h"

namespace kvkeep::client {
namespace {

constexpr int64_t kKeyBytesPerMessage = 1 << 20;

absl::StatusOr<Array> AllocateHostRows(const v1::PoolInfo& pool, DType dtype, int64_t token_count) {
  Tensor tensor =
      Tensor::Dense(nullptr, dtype, {}, {token_count, pool.kv_heads(), pool.head_dim()});
  KVKEEP_ASSIGN_OR_RETURN(
      DeviceResource memory,
      GetCpuDevice().AllocateMemory(tensor.element_count() * GetElementBytes(dtype)));
  // Without huge pages, the page faults take longer than the transfer.
  madvise(memory.data(), memory.bytes(), MADV_HUGEPAGE);
  tensor.data = memory.data();
  return Array{pool.mla() ? tensor.Select(1, 0) : tensor,
               std::make_shared<DeviceResource>(std::move(memory))};
}

// Returns `argument` as [layers, tokens, kv_heads, head_dim].
absl::StatusOr<Tensor> ValidateRowShape(const char* name, const Tensor& argument,
                                        const v1::PoolInfo& pool) {
  Tensor rows = argument;
  if (pool.mla() && rows.rank == 3) {
    rows.rank = 4;
    rows.shape[3] = std::exchange(rows.shape[2], 1);
    rows.strides[3] = rows.strides[2];
  }
  if (rows.rank != 4 || rows.shape[0] != pool.layers_size() || rows.shape[2] != pool.kv_heads() ||
      rows.shape[3] != pool.head_dim() || rows.strides[3] != 1 || rows.shape[1] > INT32_MAX) {
    return InvalidArgument("%s is %s; pool %s expects [%d, tokens, %d, %d] with a last stride of 1",
                           name, DescribeTensor(argument), pool.name(), pool.layers_size(),
                           pool.kv_heads(), pool.head_dim());
  }
  return rows;
}

// Copies `rows`, which is [tokens, heads, dim] on a GPU, into `host_copy`. Returns a view of
// `host_copy`.
absl::StatusOr<Tensor> CopyRowsToHost(Tensor rows, Stream stream, std::string& host_copy) {
  KVKEEP_ASSIGN_OR_RETURN(Device* const device, Device::Open(rows.device));
  // In a head-major layout such as [heads, tokens, dim], each head is copied separately.
  const int64_t copy_count = rows.strides[1] > rows.strides[0] ? rows.shape[1] : 1;
  KVKEEP_ASSIGN_OR_RETURN(const int64_t copy_bytes,
                          rows.Slice(1, 0, rows.shape[1] / copy_count).ComputeExtentBytes());
  host_copy.resize(copy_count * copy_bytes);
  for (int64_t index = 0; index < copy_count; ++index) {
    KVKEEP_RETURN_IF_ERROR(device->CopyMemory(&host_copy[index * copy_bytes],
                                              rows.Select(1, index).data, copy_bytes, stream));
  }
  KVKEEP_RETURN_IF_ERROR(device->SynchronizeStream(stream));
  rows.data = host_copy.data();
  if (copy_count > 1) rows.strides[1] = copy_bytes / GetElementBytes(rows.dtype);
  return rows;
}

// Writes `rows`, which is [tokens, heads, dim] on any device, to `output` in row-major order.
absl::Status SerializeRows(Tensor rows, Stream stream, std::string& scratch, std::string& output) {
  if (rows.device.is_cuda()) {
    KVKEEP_ASSIGN_OR_RETURN(rows, CopyRowsToHost(rows, stream, scratch));
  }
  const int64_t element_bytes = GetElementBytes(rows.dtype);
  const int64_t row_elements = rows.shape[1] * rows.shape[2];
  if (rows.strides[0] == row_elements && (rows.shape[1] == 1 || rows.strides[1] == rows.shape[2])) {
    output.assign(rows.as<char>(), rows.shape[0] * row_elements * element_bytes);
    return absl::OkStatus();
  }
  output.clear();
  for (int64_t token = 0; token < rows.shape[0]; ++token) {
    for (int64_t head = 0; head < rows.shape[1]; ++head) {
      const int64_t offset = token * rows.strides[0] + head * rows.strides[1];
      output.append(rows.as<char>() + offset * element_bytes, rows.shape[2] * element_bytes);
    }
  }
  return absl::OkStatus();
}

// Sends `rows` in layer order, and stops early if `send_message` returns false.
absl::Status SendRowMessages(const RowTensors& rows, Stream stream,
                             Connection::WriteMessageSender send_message) {
  const Tensor& keys = rows.keys;
  const int64_t tokens_per_message = std::max<int64_t>(
      1, kKeyBytesPerMessage / (keys.shape[2] * keys.shape[3] * GetElementBytes(keys.dtype)));
  v1::WriteSequenceRequest request;
  v1::Rows& message_rows = *request.mutable_rows();
  std::string scratch;
  for (int64_t layer = 0; layer < keys.shape[0]; ++layer) {
    for (int64_t begin = 0; begin < rows.token_count(); begin += tokens_per_message) {
      const int64_t end = std::min(rows.token_count(), begin + tokens_per_message);
      const auto serialize_slice = [&](const Tensor& tensor, std::string& output) {
        return SerializeRows(tensor.Select(0, layer).Slice(0, begin, end), stream, scratch, output);
      };
      KVKEEP_RETURN_IF_ERROR(serialize_slice(keys, *message_rows.mutable_keys()));
      if (rows.values.present()) {
        KVKEEP_RETURN_IF_ERROR(serialize_slice(rows.values, *message_rows.mutable_values()));
      }
      if (!send_message(request)) return absl::OkStatus();
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<RowTensors> ValidateRows(const Tensor& keys, const Tensor& values,
                                        const v1::PoolInfo& pool) {
  RowTensors rows;
  KVKEEP_ASSIGN_OR_RETURN(rows.keys, ValidateRowShape("keys", keys, pool));
  if (pool.mla()) {
    if (!values.present()) return rows;
    return InvalidArgument("values is %s, but MLA pool %s stores no values", DescribeTensor(values),
                           pool.name());
  }
  KVKEEP_ASSIGN_OR_RETURN(rows.values, ValidateRowShape("values", values, pool));
  if (rows.values.dtype != rows.keys.dtype || rows.values.shape[1] != rows.token_count()) {
    return InvalidArgument("values is %s, but must have the dtype and token count of keys, %s",
                           DescribeTensor(values), DescribeTensor(keys));
  }
  return rows;
}

absl::StatusOr<KeysAndValues> ReadRows(const SequenceImpl& sequence, int32_t layer,
                                       const ReadOptions& options) {
  const v1::PoolInfo& pool = sequence.pool->info();
  v1::ReadSequenceRequest request;
  request.set_client(sequence.pool->client_id());
  request.set_pool(pool.id());
  request.set_sequence(sequence.id);
  request.set_layer(layer);
  request.set_begin(options.begin);
  if (options.end) request.set_end(*options.end);
  if (options.dtype) request.set_dtype(GetName(*options.dtype));
  request.set_timeout_seconds(absl::ToDoubleSeconds(options.timeout));

  KeysAndValues result;
  int64_t offset = 0;
  const auto store_rows = [&](const v1::ReadSequenceResponse& response,
                              bool is_first) -> absl::Status {
    if (is_first) {
      offset = 0;
      KVKEEP_ASSIGN_OR_RETURN(const DType dtype, ParseDType(response.dtype()));
      KVKEEP_ASSIGN_OR_RETURN(result.keys, AllocateHostRows(pool, dtype, response.tokens()));
      if (!pool.mla()) {
        KVKEEP_ASSIGN_OR_RETURN(result.values, AllocateHostRows(pool, dtype, response.tokens()));
      }
    }
    const v1::Rows& rows = response.rows();
    std::ranges::copy(rows.keys(), result.keys.tensor.as<char>() + offset);
    if (!pool.mla()) std::ranges::copy(rows.values(), result.values.tensor.as<char>() + offset);
    offset += rows.keys().size();
    return absl::OkStatus();
  };
  KVKEEP_RETURN_IF_ERROR(sequence.pool->connection().ReadSequence(request, store_rows));
  return result;
}

absl::Status WriteRows(const SequenceImpl& sequence, const RowTensors& rows, TokenIds ids,
                       Stream stream) {
  PoolImpl& pool = *sequence.pool;
  v1::WriteSequenceRequest header_request;
  v1::WriteHeader& header = *header_request.mutable_header();
  header.set_client(pool.client_id());
  header.set_pool(pool.info().id());
  header.set_sequence(sequence.id);
  header.set_tokens(rows.token_count());
  header.set_dtype(GetName(rows.keys.dtype));
  AssignRepeatedField(*header.mutable_ids(), ids);
  const auto send_messages = [&](Connection::WriteMessageSender send_message) {
    if (!send_message(header_request)) return absl::OkStatus();
    return SendRowMessages(rows, stream, send_message);
  };
  RpcCall::Ptr abandoned_call;
  absl::Status status = pool.connection().WriteSequence(send_messages, abandoned_call);
  if (abandoned_call != nullptr) pool.sender().AddAbandonedWrite(std::move(abandoned_call));
  return status;
}

}  // namespace kvkeep::client
