#include "tests/unit/kernels/append_reference.h"

#include <algorithm>
#include <cmath>

namespace kvkeep {
namespace {

constexpr int64_t kTableRows = 40;
constexpr double kFloat32Error = 0x1p-21;

void AddTable(Workspace& workspace, int64_t pairs, BatchCase& batch) {
  Rotation& rotation = batch.rotation;
  rotation.cos_sin = workspace.FillWithRandomValues(
      workspace.SampleBernoulli(4)
          ? workspace.MakeDenseTensor(DType::kFloat32,
                                      {kTableRows, pairs * workspace.DrawInt(1, 2), 2})
          : workspace.MakeScatteredTensor(DType::kFloat32, {kTableRows, 2 * pairs},
                                          workspace.PickRandomElement({1, 4, 4, 4})));
  if (batch.placement.page_table.present() && workspace.SampleBernoulli(2)) {
    // A padding token has no cache index, so it has no default position.
    for (TokenCase& token : batch.tokens) token.skipped = token.positions[0] < 0;
    return;
  }
  const int64_t axes = workspace.SampleBernoulli(5) ? 3 : 1;
  Dims positions;
  for (int64_t axis = 0; axis < axes; ++axis) {
    for (TokenCase& token : batch.tokens) {
      positions.push_back(token.positions[axis] = workspace.DrawInt(0, kTableRows - 1));
    }
  }
  rotation.positions = workspace.MakeIndices(positions, axes == 3 ? 3 : 0);
  if (axes == 1) return;
  const int64_t section = workspace.PickRandomElement({1, 4});
  for (int64_t pair = 0; pair < pairs; ++pair) {
    batch.axes.push_back(pair % section == 0 ? workspace.DrawInt(0, 2) : batch.axes.back());
  }
  rotation.mrope_axes = batch.axes;
}

}  // namespace

BatchCase MakeSlotBatch(Workspace& workspace, int64_t tokens) {
  BatchCase batch = {.page_tokens = workspace.PickRandomElement({1, 3, 16})};
  batch.pages = tokens / batch.page_tokens + 2;
  Dims slots = workspace.MakePermutation(batch.pages * batch.page_tokens);
  slots.resize(tokens + workspace.DrawInt(0, 1));
  for (int64_t token = 0; token < tokens; ++token) {
    if (workspace.SampleBernoulli(6)) slots[token] = -1;
    batch.tokens.push_back({.slot = slots[token]});
  }
  batch.placement.slots = workspace.MakeIndices(slots);
  return batch;
}

BatchCase MakePageTableBatch(Workspace& workspace, int64_t skipped) {
  const int64_t sequence_count = skipped + workspace.DrawInt(1, 4);
  const int64_t uniform_length = workspace.SampleBernoulli(2) ? workspace.DrawInt(1, 3) : 0;
  const int64_t lengths_kind = workspace.DrawInt(0, 4);
  const bool helix = workspace.SampleBernoulli(3);
  BatchCase batch = {.page_tokens = workspace.PickRandomElement({3, 4, 16})};
  const int64_t width = 16 / batch.page_tokens + 1;
  batch.pages = sequence_count * width;
  const Dims pages = workspace.MakePermutation(batch.pages);

  Dims starts = {0};
  Dims token_sequences;
  Dims given_lengths;
  Dims inactive;
  for (int64_t b = 0; b < sequence_count; ++b) {
    const int64_t count =
        uniform_length > 0 ? uniform_length : workspace.DrawInt(b + 1 == sequence_count, 5);
    const int64_t past = lengths_kind == 0 ? 0 : workspace.DrawInt(0, 11);
    starts.push_back(starts.back() + count);
    given_lengths.push_back(lengths_kind == 1 ? past : past + count);
    inactive.push_back(helix && workspace.SampleBernoulli(2));
    if (b < skipped) continue;
    batch.query_lengths.push_back(count);
    batch.lengths.push_back(past + count);
    for (int64_t index = past; index < past + count; ++index) {
      const int64_t slot = pages[b * width + index / batch.page_tokens] * batch.page_tokens +
                           index % batch.page_tokens;
      batch.tokens.push_back({.slot = inactive[b] != 0 ? -1 : slot, .positions = {index}});
      token_sequences.push_back(b);
    }
  }

  Placement& placement = batch.placement;
  placement.page_table = workspace.MakeIndices(pages, sequence_count);
  if (lengths_kind == 1) placement.past_lengths = workspace.MakeIndices(given_lengths);
  if (lengths_kind > 1) placement.lengths = workspace.MakeIndices(given_lengths);
  if (helix) {
    const int64_t first = workspace.SampleBernoulli(2) ? skipped : 0;
    placement.inactive = workspace.MakeDenseTensor(
        workspace.PickRandomElement({DType::kUInt8, DType::kInt32}), {sequence_count - first});
    for (int64_t b = first; b < sequence_count; ++b) {
      workspace.SetBits(placement.inactive, {b - first}, inactive[b]);
    }
  }
  if (uniform_length > 0) return batch;
  placement.query_starts = workspace.MakeIndices(starts);
  if (workspace.SampleBernoulli(3)) {
    batch.tokens.push_back({.positions = {-1}});
    token_sequences.push_back(-1);
  }
  if (workspace.SampleBernoulli(2))
    placement.token_sequences = workspace.MakeIndices(token_sequences);
  return batch;
}

void AddRotation(Workspace& workspace, int64_t rotary_dim, BatchCase& batch) {
  Rotation& rotation = batch.rotation;
  rotation.rotary_dim = rotary_dim;
  rotation.pairing = workspace.PickRandomElement({Pairing::kHalf, Pairing::kInterleaved});
  if (!workspace.SampleBernoulli(5)) return AddTable(workspace, rotary_dim / 2, batch);
  const DType dtype =
      workspace.PickRandomElement({DType::kFloat32, DType::kFloat16, DType::kBFloat16});
  const Dims shape = {std::ssize(batch.tokens), rotary_dim / workspace.DrawInt(1, 2)};
  rotation.cos = workspace.FillWithRandomValues(workspace.MakeDenseTensor(dtype, shape));
  rotation.sin = workspace.FillWithRandomValues(workspace.MakeDenseTensor(dtype, shape));
}

Scale MakeRandomScale(Workspace& workspace) {
  const float value = workspace.PickRandomElement({1.0F, 0.37F, 40.0F});
  if (!workspace.SampleBernoulli(8)) return value;
  const Tensor tensor = workspace.MakeDenseTensor(DType::kFloat32, {1});
  workspace.SetValue(tensor, {0}, value);
  return tensor;
}

double GetScaleValue(Workspace& workspace, const Scale& scale) {
  return scale.tensor.present() ? workspace.GetValue(scale.tensor, {0}) : scale.value;
}

Head ReadHead(Workspace& workspace, const Tensor& tensor, int64_t token, int64_t head,
              int64_t begin, int64_t size) {
  Head result;
  for (int64_t i = begin; i < begin + size; ++i) {
    result.values.push_back(workspace.GetValue(tensor, {token, head, i}));
  }
  return result;
}

void NormalizeHead(Workspace& workspace, const Tensor& weight, double epsilon, double offset,
                   Head& head) {
  double squares = 0;
  for (const double value : head.values) squares += value * value;
  const double rms = std::sqrt(squares / static_cast<double>(head.values.size()) + epsilon);
  for (int64_t i = 0; i < std::ssize(head.values); ++i) {
    head.values[i] *= (offset + workspace.GetValue(weight, {i})) / rms;
    head.tolerance = std::max(head.tolerance, std::abs(head.values[i]) * kFloat32Error);
  }
}

void RotateHead(Workspace& workspace, const BatchCase& batch, int64_t token, int64_t rotary_dim,
                Head& head) {
  const Rotation& rotation = batch.rotation;
  const Tensor& table = rotation.cos_sin;
  const int64_t pairs = rotary_dim / 2;
  const double input_tolerance = head.tolerance;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const int64_t first = rotation.pairing == Pairing::kHalf ? pair : 2 * pair;
    const int64_t second = rotation.pairing == Pairing::kHalf ? pair + pairs : 2 * pair + 1;
    const int64_t row = batch.tokens[token].positions[batch.axes.empty() ? 0 : batch.axes[pair]];
    const int64_t column = rotation.cos.shape[1] == pairs ? pair : first;
    const auto get_angle = [&](int64_t sine) {
      if (table.rank == 2) return workspace.GetValue(table, {row, sine * pairs + pair});
      if (table.rank == 3) return workspace.GetValue(table, {row, pair, sine});
      return workspace.GetValue(sine != 0 ? rotation.sin : rotation.cos, {token, column});
    };
    const double cos = get_angle(0);
    const double sin = get_angle(1);
    const double x = head.values[first];
    const double y = head.values[second];
    head.values[first] = x * cos - y * sin;
    head.values[second] = x * sin + y * cos;
    head.tolerance =
        std::max(head.tolerance, (std::abs(cos) + std::abs(sin)) *
                                     (input_tolerance + std::hypot(x, y) * kFloat32Error));
  }
}

void ExpectHead(Workspace& workspace, const Head& head, const Tensor& tensor, int64_t token,
                int64_t index, int64_t begin, double scale) {
  const double factor = tensor.dtype == DType::kFloat8E4M3 ? scale : 1;
  for (int64_t i = 0; i < std::ssize(head.values); ++i) {
    const double value = head.values[i] * factor;
    workspace.ExpectValue(
        tensor, {token, index, begin + i}, value,
        head.tolerance * factor + (factor == 1 ? 0 : std::abs(value) * kFloat32Error));
  }
}

void ExpectCachedHead(Workspace& workspace, const Head& head, const Tensor& cache, int64_t slot,
                      int64_t index, int64_t begin, double scale) {
  if (slot < 0 || !cache.present()) return;
  ExpectHead(workspace, head, cache.Select(0, slot / cache.shape[1]), slot % cache.shape[1], index,
             begin, scale);
}

}  // namespace kvkeep
