#include "kernels/ops/transfer_blocks.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "kernels/ops/internal/transfer_params.h"
#include "kernels/ops/tensor_checker.h"

namespace kvkeep {
namespace {

using ops::TensorChecker;
using ops::TransferRange;

constexpr int64_t kMaxBlockSegments = 65536;

// A contiguous part of every block of one buffer.
struct BlockSegment {
  void RemovePrefix(int64_t count) {
    address += count;
    bytes -= count;
  }

  char* address;  // The address in block 0.
  int64_t block_stride;
  int64_t bytes;
};

// Appends `segment` to `segments`, or extends the last segment if the two are adjacent.
void AppendBlockSegment(const BlockSegment& segment, std::vector<BlockSegment>& segments) {
  if (!segments.empty() && segments.back().block_stride == segment.block_stride &&
      segments.back().address + segments.back().bytes == segment.address) {
    segments.back().bytes += segment.bytes;
  } else {
    segments.push_back(segment);
  }
}

// Appends the segments of the nonempty `tensor` to `segments`, in the order of their addresses.
absl::Status AppendTensorSegments(const char* name, const Tensor& tensor,
                                  std::vector<BlockSegment>& segments) {
  absl::InlinedVector<int, Tensor::kMaxRank> outer_dims;
  for (int dim = 1; dim < tensor.rank; ++dim) {
    if (tensor.shape[dim] > 1) outer_dims.push_back(dim);
  }
  std::ranges::sort(outer_dims, std::greater(), [&](int dim) { return tensor.strides[dim]; });
  int64_t segment_elements = 1;
  while (!outer_dims.empty() && tensor.strides[outer_dims.back()] == segment_elements) {
    segment_elements *= tensor.shape[outer_dims.back()];
    outer_dims.pop_back();
  }
  const int64_t segment_count = tensor.element_count() / tensor.shape[0] / segment_elements;
  if (segment_count > kMaxBlockSegments - std::ssize(segments)) {
    return InvalidArgument("a block of %s has at least %d contiguous ranges; the limit is %d", name,
                           std::ssize(segments) + segment_count, kMaxBlockSegments);
  }
  for (int64_t index = 0; index < segment_count; ++index) {
    char* address = tensor.as<char>();
    int64_t inner_count = segment_count;
    for (const int dim : outer_dims) {
      inner_count /= tensor.shape[dim];
      address += index / inner_count % tensor.shape[dim] * ops::GetByteStride(tensor, dim);
    }
    AppendBlockSegment({.address = address,
                        .block_stride = ops::GetByteStride(tensor, 0),
                        .bytes = segment_elements * GetElementBytes(tensor.dtype)},
                       segments);
  }
  return absl::OkStatus();
}

// Validates the buffer `tensors` and its list of `blocks`, and returns the segments of a block.
absl::StatusOr<std::vector<BlockSegment>> SplitBuffer(const char* name,
                                                      absl::Span<const Tensor> tensors,
                                                      absl::Span<const int32_t> blocks,
                                                      TensorChecker::Use use,
                                                      TensorChecker& checker) {
  if (tensors.empty()) return InvalidArgument("%s has no tensor; expected at least 1", name);
  const int64_t block_count = tensors[0].shape[0];
  std::vector<BlockSegment> segments;
  for (const Tensor& tensor : tensors) {
    KVKEEP_RETURN_IF_ERROR(checker.CheckMemory(name, tensor, use));
    if (tensor.shape[0] != block_count || tensor.element_count() == 0) {
      return InvalidArgument("%s[%d] is %s; expected a nonempty tensor of %d blocks", name,
                             &tensor - tensors.data(), DescribeTensor(tensor), block_count);
    }
    KVKEEP_RETURN_IF_ERROR(AppendTensorSegments(name, tensor, segments));
  }
  for (const int32_t block : blocks) {
    if (!ops::IsInRange(block, block_count)) {
      return OutOfRange("%s_blocks has block %d, but %s has %d blocks", name, block, name,
                        block_count);
    }
  }
  return segments;
}

absl::Status CheckBlockLists(const TransferBlocksArgs& args) {
  if (args.source_blocks.size() != args.destination_blocks.size()) {
    return InvalidArgument(
        "source_blocks has %d entries and destination_blocks has %d; expected equal counts",
        args.source_blocks.size(), args.destination_blocks.size());
  }
  std::vector<int32_t> blocks(args.destination_blocks.begin(), args.destination_blocks.end());
  std::ranges::sort(blocks);
  if (const auto duplicate = std::ranges::adjacent_find(blocks); duplicate != blocks.end()) {
    return InvalidArgument("destination_blocks has block %d twice", *duplicate);
  }
  return absl::OkStatus();
}

// Splits the bytes that both blocks have at the segment boundaries of either.
std::vector<TransferRange> PairSegments(std::vector<BlockSegment> sources,
                                        std::vector<BlockSegment> destinations) {
  std::vector<TransferRange> ranges;
  auto source = sources.begin();
  auto destination = destinations.begin();
  while (source != sources.end() && destination != destinations.end()) {
    const int64_t bytes = std::min(source->bytes, destination->bytes);
    ranges.push_back({.source = source->address,
                      .destination = destination->address,
                      .source_stride = source->block_stride,
                      .destination_stride = destination->block_stride,
                      .bytes = bytes});
    source->RemovePrefix(bytes);
    destination->RemovePrefix(bytes);
    if (source->bytes == 0) ++source;
    if (destination->bytes == 0) ++destination;
  }
  return ranges;
}

// Copies `ranges`, of which there are at most kMaxTransferRanges, for all blocks of `args`.
absl::Status TransferRanges(const TransferBlocksArgs& args, absl::Span<const TransferRange> ranges,
                            DeviceId device, Stream stream) {
  ops::TransferParams params;
  params.range_count = ranges.size();
  std::ranges::copy(ranges, params.ranges);
  const size_t total_count = args.source_blocks.size();
  for (size_t first = 0; first < total_count; first += params.copy_count) {
    params.copy_count = std::min<size_t>(total_count - first, ops::kMaxTransferCopies);
    std::copy_n(&args.source_blocks[first], params.copy_count, params.source_blocks);
    std::copy_n(&args.destination_blocks[first], params.copy_count, params.destination_blocks);
    if (device.is_cuda()) {
      KVKEEP_RETURN_IF_ERROR(ops::TransferOnCuda(params, device.index, stream));
    } else {
      ops::TransferOnCpu(params);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status TransferBlocks(const TransferBlocksArgs& args, Stream stream) {
  TensorChecker checker;
  KVKEEP_ASSIGN_OR_RETURN(
      std::vector<BlockSegment> sources,
      SplitBuffer("source", args.source, args.source_blocks, TensorChecker::Use::kRead, checker));
  KVKEEP_ASSIGN_OR_RETURN(std::vector<BlockSegment> destinations,
                          SplitBuffer("destination", args.destination, args.destination_blocks,
                                      TensorChecker::Use::kWrite, checker));
  KVKEEP_RETURN_IF_ERROR(CheckBlockLists(args));
  if (checker.device().is_cuda()) KVKEEP_RETURN_IF_ERROR(TakeDefaultErrorFlag());
  const std::vector<TransferRange> ranges =
      PairSegments(std::move(sources), std::move(destinations));
  for (size_t first = 0; first < ranges.size(); first += ops::kMaxTransferRanges) {
    KVKEEP_RETURN_IF_ERROR(
        TransferRanges(args, absl::MakeSpan(ranges).subspan(first, ops::kMaxTransferRanges),
                       checker.device(), stream));
  }
  return absl::OkStatus();
}

}  // namespace kvkeep
