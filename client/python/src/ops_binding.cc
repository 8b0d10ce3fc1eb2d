// Binds `kvkeep.ops`, which runs the kernels on the caller's own tensors.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "client/cpp/client.h"
#include "client/cpp/tensor_owner_scope.h"
#include "client/python/src/bindings.h"
#include "client/python/src/gil.h"
#include "client/python/src/kernel_arguments.h"
#include "kernels/base/status_macros.h"
#include "kernels/device/device.h"
#include "kernels/ops/gather.h"
#include "kernels/ops/page_ops.h"
#include "kernels/ops/rope_table.h"
#include "kernels/ops/transfer_blocks.h"

namespace kvkeep {
namespace {

using nb::handle;

template <typename Args>
void LaunchLocalKernel(absl::Status (*kernel)(const Args&, Stream), const Args& args,
                       const TensorBorrower& tensors, handle stream_argument) {
  const Stream stream = tensors.ChooseStream(stream_argument);
  const ScopedGilRelease gil_release;
  RaiseIfError(kernel(args, stream));
}

// Launches in the daemon if `call` names a client. `objects` are the call's Python arguments.
template <typename Args>
void DispatchLaunch(const Args& args, KernelCall& call, std::initializer_list<handle> objects) {
  if (call.daemon.is_none())
    return LaunchLocalKernel(LaunchKernel, args, call.tensors, call.stream);
  const Stream stream = call.tensors.ChooseStream(call.stream);
  const auto* daemon =
      CastArgument<const client::Client*>(call.daemon, "daemon", "a kvkeep.Client");
  const client::TensorOwnerScope owner_scope(
      [&] { return RetainedArguments::Create(std::move(call), objects); });
  CallBlockingFunction([&] { return daemon->Launch(args, stream); });
}

void CallRopeAppend(handle q, handle k, handle v, const nb::kwargs& keywords) {
  KernelCall call;
  DispatchLaunch(ToRopeAppendArgs(q, k, v, keywords, CacheOwner::kCaller, call), call,
                 {q, k, v, keywords});
}

void CallMlaRopeAppend(handle q, handle latent, const nb::kwargs& keywords) {
  KernelCall call;
  DispatchLaunch(ToMlaRopeAppendArgs(q, latent, keywords, CacheOwner::kCaller, call), call,
                 {q, latent, keywords});
}

void CallCopyBlocks(handle pages, handle sources, handle destinations, const nb::kwargs& keywords) {
  KernelCall call;
  DispatchLaunch(
      ToCopyBlocksArgs(pages, sources, destinations, keywords, CacheOwner::kCaller, call), call,
      {pages, sources, destinations, keywords});
}

// Returns the items of a list or tuple, or else `object` alone.
std::vector<nb::object> ToArrayList(handle object, const char* name) {
  if (!IsListOrTuple(object)) return {nb::borrow(object)};
  return CastArgument<std::vector<nb::object>>(object, name, "a list of arrays");
}

void CallTransferBlocks(handle source, handle destination, handle source_blocks,
                        handle destination_blocks, handle stream) {
  // These vectors keep the arrays alive while the GIL is released.
  const auto source_arrays = ToArrayList(source, "source");
  const auto destination_arrays = ToArrayList(destination, "destination");
  TensorBorrower tensors;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  inputs.reserve(source_arrays.size());
  outputs.reserve(destination_arrays.size());
  for (handle array : source_arrays) inputs.push_back(tensors.BorrowInput(array, "source"));
  for (handle array : destination_arrays) {
    outputs.push_back(tensors.BorrowOutput(array, "destination"));
  }
  const auto to_block_list = [](handle blocks, const char* name) {
    return CastArgument<std::vector<int32_t>>(blocks, name, "a sequence of 32-bit integers");
  };
  LaunchLocalKernel(TransferBlocks,
                    {.source = inputs,
                     .destination = outputs,
                     .source_blocks = to_block_list(source_blocks, "source_blocks"),
                     .destination_blocks = to_block_list(destination_blocks, "destination_blocks")},
                    tensors, stream);
}

void CallCopyPages(handle pool, handle copies, handle error_flag, handle stream) {
  TensorBorrower tensors;
  LaunchLocalKernel(CopyPages,
                    {.pool = tensors.BorrowOutput(pool, "pool"),
                     .copies = tensors.BorrowInput(copies, "copies"),
                     .error_flag = tensors.BorrowOutput(error_flag, "error_flag")},
                    tensors, stream);
}

void CallMoveRows(handle pool, handle moves, handle move_starts, handle error_flag, handle stream) {
  TensorBorrower tensors;
  LaunchLocalKernel(MoveRows,
                    {.pool = tensors.BorrowOutput(pool, "pool"),
                     .moves = tensors.BorrowInput(moves, "moves"),
                     .move_starts = tensors.BorrowInput(move_starts, "move_starts"),
                     .error_flag = tensors.BorrowOutput(error_flag, "error_flag")},
                    tensors, stream);
}

void CallZeroRows(handle pool, handle zeroes, handle error_flag, handle stream) {
  TensorBorrower tensors;
  LaunchLocalKernel(ZeroRows,
                    {.pool = tensors.BorrowOutput(pool, "pool"),
                     .zeroes = tensors.BorrowInput(zeroes, "zeroes"),
                     .error_flag = tensors.BorrowOutput(error_flag, "error_flag")},
                    tensors, stream);
}

void CallGather(handle cache, handle out, handle slots, handle page_table, int64_t first_row,
                float scale, handle error_flag, handle stream) {
  TensorBorrower tensors;
  LaunchLocalKernel(Gather,
                    {.cache = tensors.BorrowInput(cache, "cache"),
                     .out = tensors.BorrowOutput(out, "out"),
                     .scale = scale,
                     .slots = tensors.BorrowInput(slots, "slots"),
                     .page_table = tensors.BorrowInput(page_table, "page_table"),
                     .first_row = first_row,
                     .error_flag = tensors.BorrowOutput(error_flag, "error_flag")},
                    tensors, stream);
}

OwnedTensor MakeRopeTable(const std::vector<double>& inv_freq, int32_t rows,
                          const std::optional<std::vector<double>>& extension_factors,
                          double attention_factor, int64_t first_position) {
  if (rows < 1 || inv_freq.empty()) {
    RaiseError(InvalidArgument(
        "the RoPE table is empty: rows=%d and len(inv_freq)=%d must both be positive", rows,
        inv_freq.size()));
  }
  const ScopedGilRelease gil_release;
  Tensor table = Tensor::Dense(nullptr, DType::kFloat32, {}, {rows, 2 * std::ssize(inv_freq)});
  auto memory = std::make_shared<DeviceResource>(
      GetValueOrRaise(GetCpuDevice().AllocateMemory(GetValueOrRaise(table.ComputeExtentBytes()))));
  table.data = memory->data();
  RaiseIfError(
      FillRopeTable({.inv_freq = inv_freq,
                     .extension_factors = extension_factors.value_or(std::vector<double>()),
                     .attention_factor = attention_factor,
                     .first_position = first_position,
                     .table = table}));
  return {table, std::move(memory)};
}

void CheckErrorFlag(handle object) {
  if (object.is_none()) return RaiseIfError(TakeDefaultErrorFlag());
  TensorBorrower tensors;
  const Tensor flag = tensors.BorrowInput(object, "flag");
  if (flag.dtype != DType::kInt32 || flag.element_count() != 1) {
    RaiseError(InvalidArgument("flag must be one int32 element, not %s", DescribeTensor(flag)));
  }
  const Stream stream = tensors.ChooseStream(nb::none());
  const ScopedGilRelease gil_release;
  Device* device = GetValueOrRaise(Device::Open(flag.device));
  int32_t code = 0;
  RaiseIfError(device->CopyMemory(&code, flag.data, sizeof(code), stream));
  RaiseIfError(device->SynchronizeStream(stream));
  RaiseIfError(ErrorFlagStatus(code));
}

}  // namespace

void BindOps(nb::module_& module) {
  nb::module_ ops = module.def_submodule("ops");
  const auto rope_keywords = DescribeRopeAppendKeywords(CacheOwner::kCaller);
  ops.def("rope_append", CallRopeAppend, MakeOptionalArg("q"), MakeOptionalArg("k"),
          MakeOptionalArg("v"), nb::arg("keywords"), rope_keywords.c_str());
  const auto mla_keywords = DescribeMlaRopeAppendKeywords(CacheOwner::kCaller);
  ops.def("mla_rope_append", CallMlaRopeAppend, nb::arg("q").none(), nb::arg("latent"),
          nb::arg("keywords"), mla_keywords.c_str());
  const auto copy_keywords = DescribeCopyBlocksKeywords(CacheOwner::kCaller);
  ops.def("copy_blocks", CallCopyBlocks, nb::arg("pages"), nb::arg("sources"),
          nb::arg("destinations"), nb::arg("keywords"), copy_keywords.c_str());
  ops.def("transfer_blocks", CallTransferBlocks, nb::arg("source"), nb::arg("destination"),
          nb::arg("source_blocks"), nb::arg("destination_blocks"), nb::kw_only(),
          MakeOptionalArg("stream"));
  ops.def("copy_pages", CallCopyPages, nb::arg("pool"), nb::arg("copies"), nb::kw_only(),
          MakeOptionalArg("error_flag"), MakeOptionalArg("stream"));
  ops.def("move_rows", CallMoveRows, nb::arg("pool"), nb::arg("moves"), nb::arg("move_starts"),
          nb::kw_only(), MakeOptionalArg("error_flag"), MakeOptionalArg("stream"));
  ops.def("zero_rows", CallZeroRows, nb::arg("pool"), nb::arg("zeroes"), nb::kw_only(),
          MakeOptionalArg("error_flag"), MakeOptionalArg("stream"));
  ops.def("gather", CallGather, nb::arg("cache"), nb::arg("out"), nb::kw_only(),
          MakeOptionalArg("slots"), MakeOptionalArg("page_table"), nb::arg("first_row") = 0,
          nb::arg("scale") = 1.0F, MakeOptionalArg("error_flag"), MakeOptionalArg("stream"));
  ops.def("rope_table", MakeRopeTable, nb::arg("inv_freq"), nb::arg("rows"), nb::kw_only(),
          MakeOptionalArg("extension_factors"), nb::arg("attention_factor") = 1.0,
          nb::arg("first_position") = 0);
  ops.def("check_error_flag", CheckErrorFlag, MakeOptionalArg("flag"));
}

}  // namespace kvkeep
