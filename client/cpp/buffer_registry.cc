#include "client/cpp/buffer_registry.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "kernels/base/random_id.h"
#include "kernels/base/status_macros.h"

namespace kvkeep::client {
namespace {

constexpr int64_t kMaxCachedStagingBytes = 256 << 20;

}  // namespace

// Unmaps a buffer on destruction, and frees it in the daemon.
struct BufferRegistry::BufferOwner {
  ~BufferOwner() {
    const std::shared_ptr<BufferRegistry> registry = weak_registry.lock();
    const std::shared_ptr<Connection> connection =
        registry ? registry->connection_.lock() : nullptr;
    if (connection == nullptr) return;
    registry->RemoveExtent(mapping.data());
    v1::LocalRequest request;
    request.mutable_free_buffer()->set_buffer(id);
    request.mutable_free_buffer()->set_transient(transient);
    v1::LocalResponse response;
    // If the request fails, the daemon frees the buffer when the client closes.
    connection->SendLocalRequest(request, response).IgnoreError();
  }

  std::weak_ptr<BufferRegistry> weak_registry;
  uint64_t id = 0;
  bool transient = false;
  DeviceResource mapping;
};

absl::StatusOr<Array> BufferRegistry::CreateBuffer(const std::string& device_name, DType dtype,
                                                   absl::Span<const int64_t> shape,
                                                   bool transient) {
  if (shape.empty() || shape.size() > Tensor::kMaxRank) {
    return InvalidArgument("a buffer's shape must have 1 to %d dimensions, not %d",
                           Tensor::kMaxRank, shape.size());
  }
  Tensor tensor = {.dtype = dtype, .rank = static_cast<int32_t>(shape.size())};
  std::ranges::copy(shape, tensor.shape.begin());
  KVKEEP_RETURN_IF_ERROR(tensor.ComputeExtentBytes().status());

  const std::shared_ptr<Connection> connection = connection_.lock();
  KVKEEP_RETURN_IF_ERROR(connection->GetOrOpenClient().status());
  auto owner = std::make_shared<BufferOwner>();
  owner->weak_registry = weak_from_this();
  owner->id = GenerateRandomId();
  owner->transient = transient;
  v1::LocalRequest request;
  v1::CreateBufferRequest& create_request = *request.mutable_create_buffer();
  create_request.set_device(device_name);
  create_request.set_bytes(std::max<int64_t>(1, tensor.element_count() * GetElementBytes(dtype)));
  create_request.set_buffer(owner->id);
  create_request.set_transient(transient);
  v1::LocalResponse response;
  const absl::StatusOr<std::vector<Fd>> chunks = connection->SendLocalRequest(request, response);
  // The server that created the buffer has exited, so retry with a new id.
  if (absl::IsAborted(chunks.status())) return CreateBuffer(device_name, dtype, shape, transient);
  KVKEEP_RETURN_IF_ERROR(chunks.status());
  KVKEEP_ASSIGN_OR_RETURN(Device* const device, Device::OpenByUniqueName(response.device()));
  KVKEEP_ASSIGN_OR_RETURN(owner->mapping,
                          device->MapChunks(*chunks, response.chunk_bytes(), response.bytes()));
  const absl::MutexLock lock(&mutex_);
  extents_[owner->mapping.as<char>()] = {owner->id, response.bytes()};
  return Array{Tensor::Dense(owner->mapping.data(), dtype, device->id(), shape), owner};
}

std::shared_ptr<void> BufferRegistry::RegisterPoolMapping(const DeviceResource& mapping) {
  const absl::MutexLock lock(&mutex_);
  extents_[mapping.as<char>()] = {kPoolMappingId, mapping.bytes()};
  return {mapping.data(),
          [self = shared_from_this()](void* base_address) { self->RemoveExtent(base_address); }};
}

void BufferRegistry::RemoveExtent(const void* base_address) {
  const absl::MutexLock lock(&mutex_);
  extents_.erase(static_cast<const char*>(base_address));
}

std::optional<BufferRegistry::Location> BufferRegistry::FindLocation(const void* address) {
  const absl::MutexLock lock(&mutex_);
  const auto next_entry = extents_.upper_bound(static_cast<const char*>(address));
  if (next_entry == extents_.begin()) return std::nullopt;
  const auto& [base_address, extent] = *std::prev(next_entry);
  const int64_t offset = static_cast<const char*>(address) - base_address;
  return offset < extent.bytes ? std::optional(Location{extent.buffer_id, offset}) : std::nullopt;
}

absl::StatusOr<Array> BufferRegistry::AcquireStagingBuffer(const Device& device, int64_t bytes) {
  Array buffer;
  {
    const absl::MutexLock lock(&mutex_);
    std::swap(buffer, cached_staging_buffer_);
  }
  if (buffer.tensor.device == device.id() && buffer.tensor.shape[0] >= bytes) return buffer;
  buffer = {};
  if (bytes < kMaxCachedStagingBytes) bytes = std::bit_ceil<uint64_t>(bytes);
  return CreateBuffer(device.unique_name(), DType::kUInt8, {bytes}, /*transient=*/true);
}

void BufferRegistry::ReturnStagingBuffer(Array staging_buffer) {
  if (staging_buffer.tensor.shape[0] > kMaxCachedStagingBytes) return;
  const absl::MutexLock lock(&mutex_);
  std::swap(cached_staging_buffer_, staging_buffer);
}

}  // namespace kvkeep::client
