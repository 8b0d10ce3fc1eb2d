#include "kernels/ops/append_builder.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace kvkeep::ops {
namespace {

using Use = TensorChecker::Use;

constexpr int64_t kMaxHeadDim = 1 << 20;
constexpr int64_t kMaxSequences = 1 << 20;

bool IsPresent(const Tensor* tensor) { return tensor != nullptr && tensor->present(); }

int64_t CountFragments(int64_t elements) { return CeilDiv(elements, 2 * kVectorWidth); }

// Describes `size` elements starting at `begin`. With `pairs_halves` (half pairing) the section is
// split exactly in the middle; otherwise it is split at a multiple of kVectorWidth.
HeadSection MakeSection(int64_t begin, int64_t size, bool pairs_halves, int32_t alignment) {
  const int64_t first_size =
      pairs_halves ? size / 2 : Min(size, CountFragments(size) * kVectorWidth);
  return {static_cast<int32_t>(begin), static_cast<int32_t>(begin + first_size),
          static_cast<int32_t>(begin + size),
          size == 0 ? kVectorWidth : Min(alignment, ComputeAlignment(begin | first_size | size))};
}

void DropLeadingEntries(Indices& indices, int64_t count) {
  if (!indices) return;
  indices.data += count * indices.stride;
  indices.size -= count;
}

}  // namespace

int64_t GetRotaryDim(const Rotation& rotation) {
  const Tensor& angles = rotation.cos_sin.present() ? rotation.cos_sin : rotation.cos;
  if (!angles.present()) return 0;
  if (rotation.rotary_dim != 0) return rotation.rotary_dim;
  const int64_t width = std::clamp<int64_t>(angles.shape[1], 0, kMaxCount);
  return angles.rank == 3 ? 2 * width : width;
}

absl::Status AppendBuilder::CheckInput(const char* name, const Tensor& tensor, int64_t dim, Use use,
                                       Tensor& heads) {
  if (!tensor.present()) return absl::OkStatus();
  KVKEEP_RETURN_IF_ERROR(checker_.CheckFloatTensor(name, tensor, use, /*allow_fp8=*/false));
  KVKEEP_RETURN_IF_ERROR(ViewAsHeads(name, tensor, dim, heads));
  if (heads.shape[2] > kMaxHeadDim) {
    return InvalidArgument("%s has head size %d; the limit is %d", name, heads.shape[2],
                           kMaxHeadDim);
  }
  if (first_input_ == nullptr) {
    first_input_ = name;
    params_.dtype = tensor.dtype;
    params_.token_count = tensor.shape[0];
  } else if (tensor.dtype != params_.dtype || tensor.shape[0] != params_.token_count) {
    return InvalidArgument("%s is %s, but %s has %d tokens of %s", name, DescribeTensor(tensor),
                           first_input_, params_.token_count, GetName(params_.dtype));
  }
  return absl::OkStatus();
}

absl::Status AppendBuilder::CheckOutput(const char* name, const Tensor& tensor, int64_t head_count,
                                        int64_t dim, Tensor& heads) {
  if (!tensor.present()) return absl::OkStatus();
  KVKEEP_RETURN_IF_ERROR(checker_.CheckFloatTensor(name, tensor, Use::kWrite, /*allow_fp8=*/true));
  KVKEEP_RETURN_IF_ERROR(ViewAsHeads(name, tensor, dim, heads));
  if (heads.shape[0] != params_.token_count || heads.shape[1] != head_count) {
    return InvalidArgument("%s is %s; it must have %d tokens and %d heads", name,
                           DescribeTensor(tensor), params_.token_count, head_count);
  }
  return absl::OkStatus();
}

absl::Status AppendBuilder::CheckScale(const char* name, const Scale& scale, ScaleRef& checked) {
  if (!std::isfinite(scale.value) || scale.value <= 0) {
    return InvalidArgument("%s is %g; it must be positive and finite", name, scale.value);
  }
  checked.value = scale.value;
  return checker_.CheckArray(name, scale.tensor, DType::kFloat32, 1, checked.address);
}

absl::Status AppendBuilder::SetPlacement(const Placement& placement, const Tensor& cache,
                                         int64_t skipped_sequences) {
  const int placement_count = placement.slots.present() + placement.page_table.present();
  if (placement_count != (cache.present() ? 1 : 0)) {
    return InvalidArgument(
        "a cache requires either slots or a page_table, and they require a cache; the cache is %s, "
        "slots %s, page_table %s",
        DescribeTensor(cache), DescribeTensor(placement.slots),
        DescribeTensor(placement.page_table));
  }
  if (cache.present()) {
    KVKEEP_ASSIGN_OR_RETURN(params_.cache,
                            MakeCacheBounds("cache", cache.shape[0], cache.shape[1]));
  }
  KVKEEP_RETURN_IF_ERROR(checker_.CheckIndices("slots", placement.slots, 1, params_.slots));
  if (!placement.page_table.present() &&
      (placement.inactive.present() || placement.token_sequences.present() ||
       placement.past_lengths.present())) {
    return InvalidArgument(
        "inactive, token_sequences and past_lengths need a page_table; they are %s, %s and %s",
        DescribeTensor(placement.inactive), DescribeTensor(placement.token_sequences),
        DescribeTensor(placement.past_lengths));
  }
  if (!placement.page_table.present() && !placement.lengths.present() &&
      !placement.query_starts.present()) {
    return absl::OkStatus();
  }
  return SetBatch(placement, skipped_sequences);
}

absl::Status AppendBuilder::SetBatch(const Placement& placement, int64_t skipped_sequences) {
  Batch& batch = params_.batch;
  batch.lengths_are_past = placement.past_lengths.present();
  if (batch.lengths_are_past && placement.lengths.present()) {
    return InvalidArgument("specify past_lengths or lengths, not both; they are %s and %s",
                           DescribeTensor(placement.past_lengths),
                           DescribeTensor(placement.lengths));
  }
  const char* lengths_name = batch.lengths_are_past ? "past_lengths" : "lengths";
  const Tensor& lengths = batch.lengths_are_past ? placement.past_lengths : placement.lengths;
  KVKEEP_RETURN_IF_ERROR(
      checker_.CheckIndices("page_table", placement.page_table, 2, batch.page_table));
  KVKEEP_RETURN_IF_ERROR(
      checker_.CheckIndices("query_starts", placement.query_starts, 1, batch.query_starts));
  KVKEEP_RETURN_IF_ERROR(checker_.CheckIndices(lengths_name, lengths, 1, batch.lengths));
  KVKEEP_RETURN_IF_ERROR(checker_.CheckIndices("token_sequences", placement.token_sequences, 1,
                                               batch.token_sequences));
  const Tensor& inactive = placement.inactive;
  batch.inactive_is_bytes = inactive.dtype == DType::kUInt8 && inactive.rank == 1;
  if (batch.inactive_is_bytes) {
    KVKEEP_RETURN_IF_ERROR(checker_.CheckMemory("inactive", inactive, Use::kRead));
    batch.inactive = {inactive.as<char>(), GetByteStride(inactive, 0),
                      static_cast<uint32_t>(inactive.shape[0])};
  } else {
    KVKEEP_RETURN_IF_ERROR(checker_.CheckIndices("inactive", inactive, 1, batch.inactive));
  }

  // The page table's row count is used only if no list gives the sequence count, because engines
  // size the table for their largest batch.
  const int64_t total_sequence_count = batch.query_starts ? int64_t{batch.query_starts.size} - 1
                                       : batch.lengths    ? batch.lengths.size
                                                          : placement.page_table.shape[0];
  const int64_t sequence_count = total_sequence_count - skipped_sequences;
  if (skipped_sequences < 0 || sequence_count < 0 || total_sequence_count > kMaxSequences) {
    return InvalidArgument(
        "the batch has %d sequences (the limit is %d), of which %d are to be skipped",
        total_sequence_count, kMaxSequences, skipped_sequences);
  }
  if ((batch.lengths && batch.lengths.size < total_sequence_count) ||
      (batch.page_table && placement.page_table.shape[0] < total_sequence_count) ||
      (inactive.present() && batch.inactive.size != sequence_count &&
       batch.inactive.size < total_sequence_count)) {
    return InvalidArgument("the batch has %d sequences, but page_table is %s, %s %s, inactive %s",
                           total_sequence_count, DescribeTensor(placement.page_table), lengths_name,
                           DescribeTensor(lengths), DescribeTensor(inactive));
  }
  if (!batch.query_starts) {
    if (batch.token_sequences) {
      return InvalidArgument(
          "token_sequences is %s, which needs query_starts, but query_starts is absent",
          DescribeTensor(placement.token_sequences));
    }
    if (params_.token_count > 0 &&
        (sequence_count == 0 || params_.token_count % sequence_count != 0)) {
      return InvalidArgument(
          "%d tokens cannot be divided evenly among %d sequences; specify query_starts",
          params_.token_count, sequence_count);
    }
    batch.new_tokens = params_.token_count == 0 ? 0 : params_.token_count / sequence_count;
    batch.query_length = Divisor(Max(batch.new_tokens, 1U));
  }

  batch.sequence_count = sequence_count;
  batch.skipped_sequence_count = skipped_sequences;
  if (batch.page_table.size > 0) {
    batch.page_table_stride = GetByteStride(placement.page_table, 0);
    batch.page_table.data += skipped_sequences * batch.page_table_stride;
  }
  DropLeadingEntries(batch.query_starts, skipped_sequences);
  DropLeadingEntries(batch.lengths, skipped_sequences);
  if (batch.inactive.size != sequence_count) DropLeadingEntries(batch.inactive, skipped_sequences);
  params_.uses_page_table = placement.page_table.present();
  return absl::OkStatus();
}

absl::Status AppendBuilder::SetRotation(const Rotation& rotation, int64_t rotary_dim) {
  const bool per_token = rotation.cos.present() || rotation.sin.present();
  if (!per_token && !rotation.cos_sin.present()) return absl::OkStatus();
  if (per_token && rotation.cos_sin.present()) {
    return InvalidArgument(
        "specify cos_sin, or cos and sin, not both; cos_sin is %s, cos %s and sin %s",
        DescribeTensor(rotation.cos_sin), DescribeTensor(rotation.cos),
        DescribeTensor(rotation.sin));
  }
  if (rotary_dim <= 0 || rotary_dim % 2 != 0) {
    return InvalidArgument("the rotary size is %d; it must be even and positive", rotary_dim);
  }
  const int64_t pair_count = rotary_dim / 2;
  AngleTable& angles = params_.angles;
  angles.interleaved = rotation.pairing == Pairing::kInterleaved;
  if (per_token) {
    KVKEEP_RETURN_IF_ERROR(SetTokenAngles(rotation, pair_count));
  } else {
    KVKEEP_RETURN_IF_ERROR(SetAngleTable(rotation.cos_sin, pair_count));
    KVKEEP_RETURN_IF_ERROR(SetPositions(rotation, pair_count));
  }
  const bool quads_share_axis =
      std::ranges::all_of(params_.pair_axes, [](uint8_t axes) { return axes % 0b01010101 == 0; });
  const bool is_vectorizable =
      angles.dtype == DType::kFloat32 && pair_count % 4 == 0 && quads_share_axis &&
      (reinterpret_cast<uintptr_t>(angles.cos) | angles.row_stride) % 16 == 0;
  angles.is_paired =
      is_vectorizable && !per_token && angles.pair_stride == 8 && angles.sin == angles.cos + 4;
  if (angles.is_paired) angles.sin = angles.cos + 16;
  angles.is_vectorizable = angles.is_paired || (is_vectorizable && angles.pair_stride == 4 &&
                                                reinterpret_cast<uintptr_t>(angles.sin) % 16 == 0);
  return absl::OkStatus();
}

absl::Status AppendBuilder::SetAngleTable(const Tensor& table, int64_t pair_count) {
  KVKEEP_RETURN_IF_ERROR(checker_.CheckMemory("cos_sin", table, Use::kRead));
  const bool is_split = table.rank == 2 && table.shape[1] == 2 * pair_count;
  const bool is_paired = table.rank == 3 && table.shape[1] >= pair_count && table.shape[2] == 2;
  if (table.dtype != DType::kFloat32 || !(is_split || is_paired) || table.shape[0] == 0) {
    return InvalidArgument(
        "cos_sin is %s; a rotary size of %d needs fp32[rows, %d] or fp32[rows, %d, 2]",
        DescribeTensor(table), 2 * pair_count, 2 * pair_count, pair_count);
  }
  AngleTable& angles = params_.angles;
  angles.rows = table.shape[0];
  angles.row_stride = GetByteStride(table, 0);
  angles.pair_stride = GetByteStride(table, 1);
  angles.cos = table.as<char>();
  angles.sin = angles.cos + (is_split ? pair_count * angles.pair_stride : GetByteStride(table, 2));
  return absl::OkStatus();
}

absl::Status AppendBuilder::SetTokenAngles(const Rotation& rotation, int64_t pair_count) {
  const Tensor& cos = rotation.cos;
  const Tensor& sin = rotation.sin;
  KVKEEP_RETURN_IF_ERROR(checker_.CheckFloatTensor("cos", cos, Use::kRead, /*allow_fp8=*/false));
  KVKEEP_RETURN_IF_ERROR(checker_.CheckFloatTensor("sin", sin, Use::kRead, /*allow_fp8=*/false));
  const auto is_valid = [&](const Tensor& angles) {
    return angles.rank == 2 && angles.shape[0] >= params_.token_count &&
           angles.dtype == cos.dtype &&
           (angles.shape[1] == pair_count || angles.shape[1] == 2 * pair_count) &&
           angles.shape[1] == cos.shape[1] && GetByteStride(angles, 0) == GetByteStride(cos, 0);
  };
  if (!is_valid(cos) || !is_valid(sin) || !rotation.mrope_axes.empty()) {
    return InvalidArgument(
        "cos is %s and sin is %s; they must be [%d, %d] or [%d, %d], with the same type and "
        "strides, and mrope_axes must be empty",
        DescribeTensor(cos), DescribeTensor(sin), params_.token_count, 2 * pair_count,
        params_.token_count, pair_count);
  }
  AngleTable& angles = params_.angles;
  const bool skips_columns = angles.interleaved && cos.shape[1] == 2 * pair_count;
  angles.per_token = true;
  angles.rows = params_.token_count;
  angles.dtype = cos.dtype;
  angles.row_stride = GetByteStride(cos, 0);
  angles.pair_stride = GetElementBytes(cos.dtype) * (skips_columns ? 2 : 1);
  angles.cos = cos.as<char>();
  angles.sin = sin.as<char>();
  return absl::OkStatus();
}

absl::Status AppendBuilder::SetPositions(const Rotation& rotation, int64_t pair_count) {
  const Tensor& positions = rotation.positions;
  params_.mrope = !rotation.mrope_axes.empty();
  if (!positions.present() && (params_.mrope || !params_.uses_page_table)) {
    return InvalidArgument("cos_sin needs positions, which is absent; cos_sin is %s",
                           DescribeTensor(rotation.cos_sin));
  }
  KVKEEP_RETURN_IF_ERROR(
      checker_.CheckIndices("positions", positions, params_.mrope ? 2 : 1, params_.positions));
  const uint32_t required_count =
      params_.slots ? Min(params_.token_count, params_.slots.size) : params_.token_count;
  if (positions.present() && params_.positions.size < required_count) {
    return InvalidArgument("positions is %s, too short for %d tokens", DescribeTensor(positions),
                           required_count);
  }
  if (!params_.mrope) return absl::OkStatus();

  if (positions.shape[0] != 3 || std::ssize(rotation.mrope_axes) != pair_count ||
      pair_count > kMaxMropePairs) {
    return InvalidArgument(
        "M-RoPE needs positions [3, tokens] and an axis for each of %d pairs (at most %d); "
        "positions is %s, with %d axes",
        pair_count, kMaxMropePairs, DescribeTensor(positions), rotation.mrope_axes.size());
  }
  if (params_.positions.size > 0) params_.position_axis_stride = GetByteStride(positions, 0);
  for (int64_t pair = 0; pair < pair_count; ++pair) {
    const int32_t axis = rotation.mrope_axes[pair];
    if (!IsInRange(axis, 3)) {
      return InvalidArgument("mrope_axes[%d] is %d, not 0, 1 or 2", pair, axis);
    }
    params_.pair_axes[pair / 4] |= axis << pair % 4 * 2;
  }
  return absl::OkStatus();
}

absl::Status AppendBuilder::AddHeadGroup(const HeadGroupSpec& spec) {
  if (!IsPresent(spec.source) || (!IsPresent(spec.out) && !IsPresent(spec.cache))) {
    return absl::OkStatus();
  }
  const Tensor& source = *spec.source;
  if (spec.rotary_dim > source.shape[2]) {
    return InvalidArgument("the rotary size is %d, but heads have only %d elements",
                           spec.rotary_dim, source.shape[2]);
  }
  const bool has_norm = IsPresent(spec.norm_weight);
  const bool only_rotates = spec.out == spec.source && !IsPresent(spec.cache) && !has_norm;
  const int64_t dim = only_rotates ? spec.rotary_dim : source.shape[2];
  if (dim == 0 || source.shape[1] == 0) return absl::OkStatus();

  HeadGroup& head_group = params_.head_groups[params_.head_group_count];
  head_group.addresses.source = ToRows(source);
  head_group.heads = source.shape[1];
  int32_t alignment = ComputeAlignment(source);
  const auto add_target = [&](const Tensor& target, int t) {
    const DType dtype = head_group.addresses.target_types[t] = target.dtype;
    head_group.addresses.target_bytes[t] = GetElementBytes(dtype);
    alignment = Min(alignment, ComputeAlignment(target));
    if (dtype == DType::kFloat8E4M3) {
      head_group.scale = spec.scale;
      params_.variant = Max(params_.variant, KernelVariant::kFp8);
    } else if (dtype != source.dtype) {
      params_.variant = KernelVariant::kGeneral;
    }
  };
  if (IsPresent(spec.out)) {
    head_group.addresses.out = ToRows(*spec.out);
    add_target(*spec.out, 0);
  }
  if (IsPresent(spec.cache)) {
    head_group.addresses.cache = ToPagedRows(*spec.cache);
    add_target(*spec.cache, 1);
  }

  head_group.rotary_fragments = CountFragments(spec.rotary_dim);
  int64_t head_fragments = head_group.rotary_fragments + CountFragments(dim - spec.rotary_dim);
  if (has_norm) {
    if (head_fragments > kMaxNormFragments) {
      return InvalidArgument(
          "a normalized head may have at most %d elements, with each part rounded up to a "
          "multiple of 16; the rotated part has %d and the pass-through part %d",
          kMaxNormFragments * 2 * kVectorWidth, spec.rotary_dim, dim - spec.rotary_dim);
    }
    head_group.norm = {spec.norm_weight->as<char>(), spec.norm_weight_offset, spec.norm_epsilon,
                       1 / static_cast<float>(dim), spec.norm_weight->dtype};
    const bool is_specialized = head_group.norm.weight_type == source.dtype &&
                                std::has_single_bit(static_cast<uint64_t>(head_fragments));
    params_.variant =
        Max(params_.variant, is_specialized ? KernelVariant::kNorm : KernelVariant::kGeneral);
    alignment = Min(alignment, ComputeAlignment(*spec.norm_weight));
    head_fragments = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(head_fragments)));
  }
  head_group.head_fragments = Divisor(head_fragments);
  head_group.sections[0] = MakeSection(0, spec.rotary_dim, !params_.angles.interleaved, alignment);
  head_group.sections[1] = MakeSection(spec.rotary_dim, dim - spec.rotary_dim, false, alignment);
  token_fragments_ +=
      CeilDiv(head_fragments * head_group.heads, kMaxNormFragments) * kMaxNormFragments;
  ++params_.head_group_count;
  return absl::OkStatus();
}

absl::Status AppendBuilder::LaunchKernel(bool settled, const Tensor& error_flag,
                                         std::optional<Stream> stream) {
  KVKEEP_RETURN_IF_ERROR(
      checker_.CheckArray("error_flag", error_flag, DType::kInt32, 1, params_.error_flag));
  if (params_.head_group_count == 0) params_.token_count = 0;
  if (params_.token_count == 0 && !params_.writes_mla_setup) return absl::OkStatus();

  if (params_.token_count > 0 && token_fragments_ > kMaxCount / params_.token_count) {
    return InvalidArgument(
        "the token count is %d; the limit for one launch with this row size is %d",
        params_.token_count, kMaxCount / token_fragments_);
  }
  params_.settled = settled;
  return checker_.DispatchLaunch(params_, AppendOnCpu, AppendOnCuda, stream);
}

}  // namespace kvkeep::ops
