#include "kernels/ops/page_ops.h"

#include "kernels/ops/page_layout.h"

namespace kvkeep {
namespace {

// Checks that `list` consists of entries of `entry_width` integers, and stores a view of it in
// `view`. `location_count`, the number of pages or slots, bounds the entry count: a longer list
// must contain duplicates, and could occupy the GPU for hours.
absl::Status CheckEntryList(ops::TensorChecker& checker, const char* name, const Tensor& list,
                            uint32_t entry_width, int64_t location_count, ops::Indices& view) {
  if (list.rank == 1 && list.shape[0] == 0) return absl::OkStatus();
  KVKEEP_RETURN_IF_ERROR(checker.CheckIndices(name, list, 1, view));
  const int64_t limit = ops::Max(location_count, ops::kMaxChainMoves);
  if (view.size % entry_width != 0 || view.size / entry_width > limit) {
    return InvalidArgument("%s has %d integers; expected at most %d entries of %d integers each",
                           name, view.size, limit, entry_width);
  }
  return absl::OkStatus();
}

absl::Status RunPageJobList(const Tensor& pool, const char* name, const Tensor& list,
                            ops::JobSource source, const Tensor& error_flag, Stream stream) {
  const uint32_t entry_width = source == ops::JobSource::kCopies ? 3 : 2;
  ops::TensorChecker checker;
  ops::PageJobParams params;
  KVKEEP_RETURN_IF_ERROR(ops::BuildPoolLayout(checker, pool, params.layout));
  KVKEEP_RETURN_IF_ERROR(
      CheckEntryList(checker, name, list, entry_width, pool.shape[0], params.jobs.list));
  KVKEEP_RETURN_IF_ERROR(
      checker.CheckArray("error_flag", error_flag, DType::kInt32, 1, params.error_flag));
  params.jobs.source = source;
  params.jobs.count = params.jobs.list.size / entry_width;
  if (params.jobs.count == 0) return absl::OkStatus();
  return checker.DispatchLaunch(params, ops::RunPageJobsOnCpu, ops::RunPageJobsOnCuda, stream);
}

}  // namespace

absl::Status CopyPages(const CopyPagesArgs& args, Stream stream) {
  return RunPageJobList(args.pool, "copies", args.copies, ops::JobSource::kCopies, args.error_flag,
                        stream);
}

absl::Status ZeroRows(const ZeroRowsArgs& args, Stream stream) {
  return RunPageJobList(args.pool, "zeroes", args.zeroes, ops::JobSource::kZeroes, args.error_flag,
                        stream);
}

absl::Status MoveRows(const MoveRowsArgs& args, Stream stream) {
  ops::TensorChecker checker;
  ops::MoveParams params;
  KVKEEP_RETURN_IF_ERROR(ops::BuildPoolLayout(checker, args.pool, params.layout));
  const int64_t slots = params.layout.bounds.slot_count;
  KVKEEP_RETURN_IF_ERROR(CheckEntryList(checker, "moves", args.moves, 2, slots, params.moves));
  KVKEEP_RETURN_IF_ERROR(
      CheckEntryList(checker, "move_starts", args.move_starts, 1, slots + 1, params.starts));
  KVKEEP_RETURN_IF_ERROR(
      checker.CheckArray("error_flag", args.error_flag, DType::kInt32, 1, params.error_flag));
  if (params.moves.size == 0) return absl::OkStatus();
  if (params.starts.size < 2) {
    return InvalidArgument("move_starts is %s; %d moves need at least 2 entries",
                           DescribeTensor(args.move_starts), params.moves.size / 2);
  }
  return checker.DispatchLaunch(params, ops::MoveRowsOnCpu, ops::MoveRowsOnCuda, stream);
}

}  // namespace kvkeep
