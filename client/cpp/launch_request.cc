#include "client/cpp/launch_request.h"

#include <algorithm>
#include <variant>

#include "proto/cpp/conversions.h"

namespace kvkeep::client {
namespace {

constexpr int64_t kStagingAlignment = 256;

v1::Kernel GetKernel(const RopeAppendArgs& /*args*/) { return v1::KERNEL_ROPE_APPEND; }
v1::Kernel GetKernel(const MlaRopeAppendArgs& /*args*/) { return v1::KERNEL_MLA_ROPE_APPEND; }
v1::Kernel GetKernel(const CopyBlocksArgs& /*args*/) { return v1::KERNEL_COPY_BLOCKS; }

// Returns whether `field` differs from its default value, and therefore has to be sent.
bool IsFieldSet(const Tensor& field, const Tensor& /*default_value*/) { return field.present(); }
bool IsFieldSet(const Scale& field, const Scale& default_value) {
  return field.tensor.present() || field.value != default_value.value;
}
template <typename T>
bool IsFieldSet(const std::optional<T>& field, const std::optional<T>& /*default_value*/) {
  return field.has_value();
}
template <typename T>
bool IsFieldSet(const absl::Span<T>& field, const absl::Span<T>& /*default_value*/) {
  return !field.empty();
}
template <typename T>
bool IsFieldSet(const T& field, const T& default_value) {
  return field != default_value;
}

template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};

}  // namespace

void LaunchRequest::AddTensor(const Tensor& tensor, bool is_written, v1::Argument& argument) {
  v1::SharedTensor& message = *argument.add_tensors();
  message.set_dtype(GetName(tensor.dtype));
  AssignRepeatedField(*message.mutable_shape(), absl::MakeSpan(tensor.shape.data(), tensor.rank));
  AssignRepeatedField(*message.mutable_strides(),
                      absl::MakeSpan(tensor.strides.data(), tensor.rank));
  tensors_.push_back({tensor, is_written, &message});
}

template <typename Args>
v1::Operation& LaunchRequest::AddOperation(Args args) {
  v1::Operation& operation = *request_.add_operations();
  operation.set_kernel(GetKernel(args));
  static Args default_args;
  for (const Argument<Args>& argument : GetArguments<Args>()) {
    if (request_.has_step() && argument.set_by_pool) continue;
    const ArgumentField field = argument.field(args);
    const auto is_set = [&](auto* value) {
      return IsFieldSet(*value, *std::get<decltype(value)>(argument.field(default_args)));
    };
    if (!std::visit(is_set, field)) continue;
    v1::Argument& message = *operation.add_arguments();
    message.set_name(argument.name);
    const auto add_tensor = [&](const Tensor& tensor) {
      const bool is_written =
          argument.access == ArgumentAccess::kWrite ||
          (argument.access == ArgumentAccess::kInPlace && IsWritten(args, tensor));
      AddTensor(tensor, is_written, message);
    };
    const auto add_scale = [&](const Scale& scale) {
      scale.tensor.present() ? add_tensor(scale.tensor) : message.set_number(scale.value);
    };
    std::visit(
        Overloaded{
            [&](Tensor* tensor) { add_tensor(*tensor); },
            [&](absl::Span<const Tensor>* list) { std::ranges::for_each(*list, add_tensor); },
            [&](Scale* scale) { add_scale(*scale); },
            [&](std::optional<Scale>* scale) { add_scale(**scale); },
            [&](Pairing* pairing) { message.set_pairing(ToWire<v1::Pairing>(*pairing)); },
            [&](absl::Span<const int32_t>* list) {
              AssignRepeatedField(*message.mutable_integers(), *list);
            },
            [&](auto* number) { message.set_number(*number); },
        },
        field);
  }
  return operation;
}

template v1::Operation& LaunchRequest::AddOperation(RopeAppendArgs);
template v1::Operation& LaunchRequest::AddOperation(MlaRopeAppendArgs);
template v1::Operation& LaunchRequest::AddOperation(CopyBlocksArgs);

absl::StatusOr<std::vector<LaunchRequest::TensorArgument*>> LaunchRequest::ShareTensorsInPlace(
    BufferRegistry& buffers, Device& device) {
  std::vector<TensorArgument*> unshared_tensors;
  IpcExport allocation;
  // Sorting by address lets one IPC export cover all tensors of an allocation.
  std::ranges::sort(tensors_, {},
                    [](const TensorArgument& argument) { return argument.tensor.data; });
  for (TensorArgument& argument : tensors_) {
    KVKEEP_ASSIGN_OR_RETURN(argument.extent_bytes, argument.tensor.ComputeExtentBytes());
    char* const address = argument.tensor.as<char>();
    if (argument.tensor.device != device.id()) {
      argument.message->set_host_data(address, argument.extent_bytes);
      continue;
    }
    if (argument.extent_bytes == 0) continue;
    const std::optional<BufferRegistry::Location> location = buffers.FindLocation(address);
    const bool is_in_pool = location && location->buffer_id == BufferRegistry::kPoolMappingId;
    if (is_in_pool && argument.is_written) {
      // Copying a staged pool back would overwrite the concurrent writes of other workers.
      return InvalidArgument(
          "%s is a view of a pool, which the daemon writes only in a step; fork the sequence, or "
          "launch the kernel without the daemon",
          DescribeTensor(argument.tensor));
    }
    if (location && !is_in_pool) {
      memory_.writes_buffers |= argument.is_written;
      argument.message->set_buffer(location->buffer_id);
      argument.message->set_offset(location->offset);
      continue;
    }
    if (address >= allocation.base + allocation.bytes) {
      allocation = device.ExportIpc(address).value_or(IpcExport());
    }
    if (allocation.base == nullptr) {
      unshared_tensors.push_back(&argument);
      continue;
    }
    memory_.writes_ipc_memory |= argument.is_written;
    argument.message->mutable_ipc()->set_handle(allocation.handle.data(), allocation.handle.size());
    argument.message->set_offset(address - allocation.base);
  }
  return unshared_tensors;
}

std::vector<LaunchRequest::StagedRegion> LaunchRequest::AssignStagingOffsets(
    absl::Span<TensorArgument* const> tensors) {
  std::vector<StagedRegion> regions;
  int64_t used_bytes = 0;
  for (const TensorArgument* argument : tensors) {
    const char* const begin = argument->tensor.as<char>();
    if (regions.empty() || begin >= regions.back().end) {
      const int64_t misalignment = reinterpret_cast<uintptr_t>(begin) % kStagingAlignment;
      regions.push_back({begin, begin, RoundUp(used_bytes, kStagingAlignment) + misalignment});
    }
    StagedRegion& region = regions.back();
    region.end = std::max(region.end, begin + argument->extent_bytes);
    argument->message->set_offset(region.offset + (begin - region.begin));
    used_bytes = region.offset + (region.end - region.begin);
  }
  return regions;
}

absl::Status LaunchRequest::SendWithStaging(ClientImpl& client, Device& device, Stream stream,
                                            absl::Span<TensorArgument* const> tensors) {
  const std::vector<StagedRegion> regions = AssignStagingOffsets(tensors);
  const int64_t staging_bytes = regions.back().offset + (regions.back().end - regions.back().begin);
  Array staging;
  absl::Status status;
  for (int attempt = 1; attempt <= kMaxAttempts; ++attempt) {
    KVKEEP_ASSIGN_OR_RETURN(staging, client.buffers->AcquireStagingBuffer(device, staging_bytes));
    memory_.staging = staging.owner;
    const uint64_t buffer_id = client.buffers->FindLocation(staging.tensor.data)->buffer_id;
    for (const TensorArgument* argument : tensors) argument->message->set_buffer(buffer_id);
    for (const StagedRegion& region : regions) {
      KVKEEP_RETURN_IF_ERROR(device.CopyMemory(staging.tensor.as<char>() + region.offset,
                                               region.begin, region.end - region.begin, stream));
    }
    KVKEEP_RETURN_IF_ERROR(device.SynchronizeStream(stream));
    bool abandoned = false;
    status = client.launches->SendLaunch(request_, memory_, abandoned);
    if (abandoned) return status;
    // A new server lacks the staging buffer, and rejects the launch before any kernel runs.
    if (!absl::IsNotFound(status)) break;
  }
  // The outputs are copied even after an error, because a kernel skips only rows with an invalid
  // index.
  for (const TensorArgument* argument : tensors) {
    if (!argument->is_written) continue;
    status.Update(device.CopyMemory(argument->tensor.data,
                                    staging.tensor.as<char>() + argument->message->offset(),
                                    argument->extent_bytes, stream));
  }
  status.Update(device.SynchronizeStream(stream));
  client.buffers->ReturnStagingBuffer(std::move(staging));
  return status;
}

absl::Status LaunchRequest::SendToDaemon(ClientImpl& client, Stream stream, DeviceId device_id) {
  for (const TensorArgument& argument : tensors_) {
    if (argument.tensor.device.is_cuda()) device_id = argument.tensor.device;
  }
  KVKEEP_ASSIGN_OR_RETURN(Device* const device, Device::Open(device_id));
  KVKEEP_ASSIGN_OR_RETURN(const bool is_capturing, device->IsCapturing(stream));
  if (is_capturing) {
    return absl::FailedPreconditionError(
        "the stream is capturing a CUDA graph, and a launch by the daemon cannot be captured");
  }
  KVKEEP_ASSIGN_OR_RETURN(const uint64_t client_id, client.connection->GetOrOpenClient());
  KVKEEP_RETURN_IF_ERROR(client.launches->WaitForAbandonedLaunches());
  request_.set_client(client_id);
  if (!request_.has_step()) request_.set_device(device->unique_name());
  KVKEEP_ASSIGN_OR_RETURN(const std::vector<TensorArgument*> unshared_tensors,
                          ShareTensorsInPlace(*client.buffers, *device));
  if (!unshared_tensors.empty()) return SendWithStaging(client, *device, stream, unshared_tensors);
  KVKEEP_RETURN_IF_ERROR(device->SynchronizeStream(stream));
  bool abandoned = false;
  return client.launches->SendLaunch(request_, memory_, abandoned);
}

}  // namespace kvkeep::client
