#include "kernels/ops/gather.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/ops/internal/gather_params.h"
#include "kernels/ops/tensor_checker.h"

namespace kvkeep {
namespace {

using Use = ops::TensorChecker::Use;

void GatherOnCpu(const ops::GatherParams& params) {
  if (params.out_type != params.cache_type) {
    for (uint32_t index = 0; index < params.vector_count; ++index) ops::GatherVector(params, index);
    return;
  }
  const uint32_t heads = params.heads.value();
  const int64_t head_bytes = params.dim * GetElementBytes(params.out_type);
  for (uint32_t token = 0; token < params.vector_count / params.vectors_per_head.value() / heads;
       ++token) {
    ops::CacheRow location;
    if (!ops::FindCacheRow(params, token, /*reports_fault=*/true, location)) continue;
    for (uint32_t head = 0; head < heads; ++head) {
      std::memmove(params.out.GetAddress(token, head), params.cache.GetAddress(location, head),
                   head_bytes);
    }
  }
}

// Checks the slots or page table and the error flag in `args`, and stores them in `params`.
absl::Status SetGatherIndices(const GatherArgs& args, int64_t token_count,
                              ops::TensorChecker& checker, ops::GatherParams& params) {
  if (args.slots.present() == args.page_table.present()) {
    return InvalidArgument(
        "exactly one of slots and page_table is required; slots is %s and page_table is %s",
        DescribeTensor(args.slots), DescribeTensor(args.page_table));
  }
  KVKEEP_RETURN_IF_ERROR(checker.CheckIndices("slots", args.slots, 1, params.slots));
  KVKEEP_RETURN_IF_ERROR(checker.CheckIndices("page_table", args.page_table, 1, params.page_table));
  if (params.slots && params.slots.size < token_count) {
    return InvalidArgument("slots is %s, too short for %d tokens", DescribeTensor(args.slots),
                           token_count);
  }
  const int64_t table_rows = int64_t{params.page_table.size} * params.bounds.page_tokens.value();
  if (params.page_table && (args.first_row < 0 || args.first_row > table_rows - token_count)) {
    return OutOfRange("%d rows from row %d do not fit a page table of %d rows", token_count,
                      args.first_row, table_rows);
  }
  params.first_row = args.first_row;
  return checker.CheckArray("error_flag", args.error_flag, DType::kInt32, 1, params.error_flag);
}

}  // namespace

absl::Status Gather(const GatherArgs& args, Stream stream) {
  ops::TensorChecker checker;
  Tensor cache;
  Tensor out;
  KVKEEP_RETURN_IF_ERROR(checker.CheckCache("cache", args.cache, Use::kRead, cache));
  KVKEEP_RETURN_IF_ERROR(checker.CheckFloatTensor("out", args.out, Use::kWrite,
                                                  /*allow_fp8=*/cache.dtype == DType::kFloat8E4M3));
  KVKEEP_RETURN_IF_ERROR(ops::ViewAsHeads("out", args.out, cache.shape[3], out));
  const int64_t vectors_per_head = ops::CeilDiv(out.shape[2], ops::kVectorWidth);
  const int64_t vector_count = out.shape[0] * out.shape[1] * vectors_per_head;
  if (out.shape[1] != cache.shape[2] || vector_count > ops::kMaxCount) {
    return InvalidArgument("out is %s; it must have the cache's %d heads, and at most %d elements",
                           DescribeTensor(args.out), cache.shape[2],
                           ops::kMaxCount * ops::kVectorWidth);
  }
  if (!std::isfinite(args.scale) || args.scale <= 0) {
    return InvalidArgument("scale is %g; it must be positive and finite", args.scale);
  }
  ops::GatherParams params = {
      .vector_count = static_cast<uint32_t>(vector_count),
      .vectors_per_head = ops::Divisor(vectors_per_head),
      .heads = ops::Divisor(out.shape[1]),
      .dim = static_cast<int32_t>(out.shape[2]),
      .alignment = std::min({ops::ComputeAlignment(cache), ops::ComputeAlignment(out),
                             ops::ComputeAlignment(out.shape[2])}),
      .cache_type = cache.dtype,
      .out_type = out.dtype,
      .scale = args.scale,
      .cache = ops::ToPagedRows(cache),
      .out = ops::ToRows(out)};
  KVKEEP_ASSIGN_OR_RETURN(params.bounds,
                          ops::MakeCacheBounds("cache", cache.shape[0], cache.shape[1]));
  KVKEEP_RETURN_IF_ERROR(SetGatherIndices(args, out.shape[0], checker, params));
  if (vector_count == 0) return absl::OkStatus();
  return checker.DispatchLaunch(params, GatherOnCpu, ops::GatherOnCuda, stream);
}

}  // namespace kvkeep
