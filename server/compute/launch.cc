#include "server/compute/launch.h"

#include <algorithm>
#include <cmath>
#include <list>
#include <variant>
#include <vector>

#include "kernels/base/quote.h"
#include "kernels/ops/named_arguments.h"
#include "proto/cpp/conversions.h"
#include "server/compute/device_plan.h"

namespace kvkeep {
namespace {

constexpr int kMaxLaunchOperations = 4096;

using KernelArgs = std::variant<RopeAppendArgs, MlaRopeAppendArgs, CopyBlocksArgs>;

template <typename Args>
constexpr bool kIsAppend = !std::is_same_v<std::remove_cvref_t<Args>, CopyBlocksArgs>;

// The decoded kernel arguments of one launch. It keeps the memory that they refer to mapped.
class KernelBatch {
 public:
  // If `is_in_step`, the pool supplies some arguments, and the client must omit them. `operations`
  // must outlive the batch.
  KernelBatch(const Operations& operations, ClientMemory& memory, Device& device, bool is_in_step)
      : operations_(operations), memory_(memory), device_(device), is_in_step_(is_in_step) {}

  absl::Status DecodeOperations() {
    if (operations_.size() > kMaxLaunchOperations) {
      return InvalidArgument("a launch supports at most %d operations; got %d",
                             kMaxLaunchOperations, operations_.size());
    }
    kernel_args_.resize(operations_.size());
    for (int i = 0; i < operations_.size(); ++i) {
      KVKEEP_RETURN_IF_ERROR(
          AddOperationIndex(DecodeOperation(operations_[i], kernel_args_[i]), i));
    }
    return absl::OkStatus();
  }

  // Calls `visit(args, operation)` for each operation, until one returns an error.
  template <typename Visitor>
  absl::Status ForEachKernel(Visitor visit) {
    for (int i = 0; i < operations_.size(); ++i) {
      const auto visit_args = [&](auto& args) -> absl::Status {
        return visit(args, operations_[i]);
      };
      KVKEEP_RETURN_IF_ERROR(AddOperationIndex(std::visit(visit_args, kernel_args_[i]), i));
    }
    return absl::OkStatus();
  }

  absl::Status LaunchKernels(Stream stream) {
    return ForEachKernel([&](auto& args, const auto&) { return LaunchKernel(args, stream); });
  }

 private:
  absl::Status AddOperationIndex(const absl::Status& status, int index) const {
    if (status.ok() || operations_.size() == 1) return status;
    return AnnotateStatus(status, absl::StrFormat("operation %d", index));
  }

  absl::Status DecodeOperation(const v1::Operation& operation, KernelArgs& args) {
    switch (operation.kernel()) {
      case v1::KERNEL_ROPE_APPEND:
        return DecodeArguments(operation, args.emplace<RopeAppendArgs>());
      case v1::KERNEL_MLA_ROPE_APPEND:
        return DecodeArguments(operation, args.emplace<MlaRopeAppendArgs>());
      case v1::KERNEL_COPY_BLOCKS:
        return DecodeArguments(operation, args.emplace<CopyBlocksArgs>());
      default:
        return InvalidArgument("`kernel` is %d, which is not a valid Kernel value",
                               static_cast<int>(operation.kernel()));
    }
  }

  template <typename Args>
  absl::Status DecodeArguments(const v1::Operation& operation, Args& args) {
    const auto parameters = GetArguments<Args>();
    for (const v1::Argument& argument : operation.arguments()) {
      const auto* parameter = std::ranges::find_if(
          parameters, [&](const auto& candidate) { return argument.name() == candidate.name; });
      if (parameter == parameters.end()) {
        return InvalidArgument("%s has no argument %s", v1::Kernel_Name(operation.kernel()),
                               Quote(argument.name()));
      }
      if (is_in_step_ && parameter->set_by_pool) {
        return InvalidArgument(
            "argument %s must not be set in a step, because the pool supplies it", parameter->name);
      }
      for (const v1::SharedTensor& tensor : argument.tensors()) {
        if (tensor.has_host_data() && parameter->access != ArgumentAccess::kRead) {
          return InvalidArgument("argument %s is an output, so it cannot be host_data",
                                 parameter->name);
        }
      }
      const auto decode_field = [&](auto* field) { return DecodeValue(argument, *field); };
      KVKEEP_RETURN_IF_ERROR(
          AnnotateStatus(std::visit(decode_field, parameter->field(args)), parameter->name));
    }
    return absl::OkStatus();
  }

  absl::Status DecodeValue(const v1::Argument& argument, Tensor& field) {
    if (argument.tensors_size() != 1) {
      return InvalidArgument("expected one tensor, got %d", argument.tensors_size());
    }
    KVKEEP_ASSIGN_OR_RETURN(field,
                            memory_.ResolveTensor(argument.tensors(0), device_, mapping_refs_));
    return absl::OkStatus();
  }

  absl::Status DecodeValue(const v1::Argument& argument, absl::Span<const Tensor>& field) {
    std::vector<Tensor>& tensors = tensor_lists_.emplace_back();
    for (const v1::SharedTensor& shared : argument.tensors()) {
      KVKEEP_ASSIGN_OR_RETURN(tensors.emplace_back(),
                              memory_.ResolveTensor(shared, device_, mapping_refs_));
    }
    field = tensors;
    return absl::OkStatus();
  }

  template <typename Number>
    requires std::is_arithmetic_v<Number>
  static absl::Status DecodeValue(const v1::Argument& argument, Number& field) {
    if (!argument.has_number()) {
      return absl::InvalidArgumentError("expected a number, but `number` is not set");
    }
    const double number = argument.number();
    if (!(std::abs(number) <= std::numeric_limits<Number>::max()) ||
        (std::is_integral_v<Number> && number != std::trunc(number))) {
      return InvalidArgument("`number` is %g; expected %s of magnitude at most %g", number,
                             std::is_integral_v<Number> ? "an integer" : "a value",
                             static_cast<double>(std::numeric_limits<Number>::max()));
    }
    field = static_cast<Number>(number);
    return absl::OkStatus();
  }

  absl::Status DecodeValue(const v1::Argument& argument, Scale& field) {
    return argument.has_number() ? DecodeValue(argument, field.value)
                                 : DecodeValue(argument, field.tensor);
  }

  absl::Status DecodeValue(const v1::Argument& argument, std::optional<Scale>& field) {
    return DecodeValue(argument, field.emplace());
  }

  static absl::Status DecodeValue(const v1::Argument& argument, Pairing& field) {
    KVKEEP_ASSIGN_OR_RETURN(const auto pairing, FromWire<Pairing>(argument.pairing()));
    if (!pairing) return absl::InvalidArgumentError("expected a pairing, but `pairing` is not set");
    field = *pairing;
    return absl::OkStatus();
  }

  static absl::Status DecodeValue(const v1::Argument& argument, absl::Span<const int32_t>& field) {
    field = argument.integers();
    return absl::OkStatus();
  }

  const Operations& operations_;
  ClientMemory& memory_;
  Device& device_;
  const bool is_in_step_;
  std::vector<KernelArgs> kernel_args_;  // The arguments of each operation.
  ClientMemory::MappingRefs mapping_refs_;
  std::list<std::vector<Tensor>> tensor_lists_;  // The storage of arguments that are spans.
};

// Returns the largest row count among the appends of `batch`, or an error for any other kernel.
absl::StatusOr<int64_t> CountAppendRows(KernelBatch& batch) {
  int64_t row_count = 0;
  KVKEEP_RETURN_IF_ERROR(batch.ForEachKernel([&](auto& args, const auto&) {
    if constexpr (kIsAppend<decltype(args)>) {
      row_count = std::max(row_count, GetTokenRowCount(args));
      return absl::OkStatus();
    }
    return absl::InvalidArgumentError(
        "KERNEL_COPY_BLOCKS cannot run in a step, whose page copies come from its plan");
  }));
  return row_count;
}

}  // namespace

absl::Status LaunchWithoutStep(const Operations& operations, ClientMemory& memory,
                               DeviceExecutor& executor, const LaunchControl& control) {
  KernelBatch batch(operations, memory, executor.device(), /*is_in_step=*/false);
  KVKEEP_RETURN_IF_ERROR(batch.DecodeOperations());
  const auto enqueue_kernels = [&](DeviceExecutor::ExecutionContext& context) {
    KVKEEP_RETURN_IF_ERROR(batch.ForEachKernel([&](auto& args, const auto&) {
      if (!args.error_flag.present()) args.error_flag = context.GetErrorFlag();
      return Validate(args);
    }));
    KVKEEP_RETURN_IF_ERROR(control.claim_ticket());
    return batch.LaunchKernels(context.stream());
  };
  return executor.RunAndSynchronize(enqueue_kernels, control.is_cancelled);
}

absl::Status LaunchInStep(const v1::LaunchRequest& request, ClientMemory& memory, Pool& pool,
                          const LaunchControl& control) {
  KVKEEP_RETURN_IF_ERROR(pool.CheckHasSequences("a daemon launch in a step"));
  KVKEEP_ASSIGN_OR_RETURN(
      std::optional<DaemonOperations::StepLaunch> launch,
      pool.daemon_operations().BeginLaunch(ClientId{request.client()}, request.step()));
  if (!launch) return absl::OkStatus();
  const Shard& shard = pool.memory().shards()[launch->worker().shard()];
  KernelBatch batch(request.operations(), memory, shard.executor.device(), /*is_in_step=*/true);
  KVKEEP_RETURN_IF_ERROR(batch.DecodeOperations());
  KVKEEP_ASSIGN_OR_RETURN(int64_t row_count, CountAppendRows(batch));
  row_count = std::min<int64_t>(row_count, launch->worker().max_step_tokens());

  bool has_launched = false;
  const auto enqueue_kernels = [&](DeviceExecutor::ExecutionContext& context) -> absl::Status {
    KVKEEP_ASSIGN_OR_RETURN(const DevicePlan plan,
                            DevicePlan::UploadPlan(launch->plan(), row_count, context));
    KVKEEP_RETURN_IF_ERROR(batch.ForEachKernel([&](auto& args, const v1::Operation& operation) {
      if constexpr (kIsAppend<decltype(args)>) {
        KVKEEP_RETURN_IF_ERROR(
            shard.view.BindArguments(operation.layer(), plan.indices, operation.plain(), args));
      }
      return Validate(args);
    }));
    KVKEEP_RETURN_IF_ERROR(control.claim_ticket());
    has_launched = true;
    if (launch->needs_page_operations()) {
      KVKEEP_RETURN_IF_ERROR(shard.view.RunPageOperations(
          plan.page_operations, context.GetErrorFlag(), context.stream()));
    }
    return batch.LaunchKernels(context.stream());
  };
  absl::Status status = shard.executor.RunAndSynchronize(enqueue_kernels, control.is_cancelled);
  if (has_launched) launch->ReportResult(status);
  return status;
}

}  // namespace kvkeep
