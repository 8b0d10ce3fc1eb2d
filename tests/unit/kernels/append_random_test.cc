// Checks every append variant against the reference, with random shapes, strides, types and
// options.

#include <cmath>
#include <numbers>
#include <numeric>

#include "kernels/ops/mla_rope_append.h"
#include "kernels/ops/rope_append.h"
#include "tests/unit/kernels/append_reference.h"

namespace kvkeep {
namespace {

KVKEEP_TEST_ON_EACH_DEVICE(AppendRandomTest);

DType PickInputType(Workspace& workspace) {
  return workspace.PickRandomElement(
      {DType::kBFloat16, DType::kBFloat16, DType::kFloat16, DType::kFloat32});
}

DType PickOutputType(Workspace& workspace, DType input) {
  if (workspace.SampleBernoulli(4)) return DType::kFloat8E4M3;
  return workspace.SampleBernoulli(6) ? PickInputType(workspace) : input;
}

// Randomly returns either `heads` or, if its strides allow, its [tokens, heads * dim] view.
Tensor MaybeFlattenHeads(Workspace& workspace, Tensor heads) {
  if (heads.rank != 3 || heads.strides[1] != heads.shape[2] || workspace.SampleBernoulli(2)) {
    return heads;
  }
  heads.rank = 2;
  heads.shape[1] *= heads.shape[2];
  heads.strides[1] = 1;
  return heads;
}

// The tensors and parameters of one operand: q, k or v.
struct Operand {
  Tensor source;
  Tensor out;  // Equals `source` for an in-place rotation.
  Tensor cache;
  Tensor weight;
  int64_t rotary_dim = 0;
  Scale scale;
};

void ExpectOperand(Workspace& workspace, const BatchCase& batch, const Operand& operand,
                   double norm_offset) {
  const double scale = GetScaleValue(workspace, operand.scale);
  for (int64_t token = 0; token < operand.source.shape[0]; ++token) {
    for (int64_t h = 0; h < operand.source.shape[1] && !batch.tokens[token].skipped; ++h) {
      Head head = ReadHead(workspace, operand.source, token, h, 0, operand.source.shape[2]);
      if (operand.weight.present()) {
        NormalizeHead(workspace, operand.weight, 0.25, norm_offset, head);
      }
      RotateHead(workspace, batch, token, operand.rotary_dim, head);
      if (operand.out.present()) ExpectHead(workspace, head, operand.out, token, h, 0, scale);
      ExpectCachedHead(workspace, head, operand.cache, batch.tokens[token].slot, h, 0, scale);
    }
  }
}

// Runs one random RopeAppend in which sizes are multiples of `unit` and padding of `unit / 2`.
void RunRopeAppendCase(Workspace& workspace, int64_t unit, int64_t tokens) {
  const DType dtype = PickInputType(workspace);
  const int64_t dim = unit * workspace.DrawInt(1, unit == 2 ? 40 : 9);
  const int64_t alignment = unit / 2;
  const int64_t q_heads = workspace.DrawInt(1, 9);
  const int64_t kv_heads = workspace.DrawInt(1, 3);
  BatchCase batch = tokens < 10 && workspace.SampleBernoulli(3) ? MakePageTableBatch(workspace, 0)
                                                                : MakeSlotBatch(workspace, tokens);
  const bool cached = !workspace.SampleBernoulli(6) || batch.placement.page_table.present();
  tokens = std::ssize(batch.tokens);
  Operand q = {.scale = MakeRandomScale(workspace)};
  Operand k = {.scale = MakeRandomScale(workspace)};
  Operand v = {.scale = MakeRandomScale(workspace)};
  if (!workspace.SampleBernoulli(8)) {
    q.rotary_dim = k.rotary_dim =
        workspace.SampleBernoulli(2) ? dim : unit * workspace.DrawInt(1, dim / unit);
    AddRotation(workspace, q.rotary_dim, batch);
  }
  RopeAppendArgs args = {.head_dim = static_cast<int32_t>(dim),
                         .kv_heads = static_cast<int32_t>(kv_heads),
                         .rotation = batch.rotation,
                         .q_scale = q.scale,
                         .k_scale = k.scale,
                         .v_scale = v.scale,
                         .norm_epsilon = 0.25,
                         .norm_weight_offset = workspace.PickRandomElement({0.0F, 1.0F}),
                         .settled = workspace.SampleBernoulli(2)};

  const auto make_input = [&](int64_t heads, int64_t size) {
    return workspace.FillWithRandomValues(
        workspace.MakeScatteredTensor(dtype, {tokens, heads, size}, alignment));
  };
  if (workspace.SampleBernoulli(3)) {
    const Tensor packed = make_input(q_heads + 2 * kv_heads, dim);
    q.source = packed.Slice(1, 0, q_heads);
    k.source = packed.Slice(1, q_heads, q_heads + kv_heads);
    v.source = packed.Slice(1, q_heads + kv_heads, packed.shape[1]);
    args.qkv = MaybeFlattenHeads(workspace, packed);
  } else {
    if (!workspace.SampleBernoulli(8)) q.source = make_input(q_heads, dim);
    k.source = make_input(kv_heads, dim);
    if (cached) v.source = make_input(kv_heads, workspace.SampleBernoulli(4) ? unit : dim);
    args.q = MaybeFlattenHeads(workspace, q.source);
    args.k = MaybeFlattenHeads(workspace, k.source);
    args.v = MaybeFlattenHeads(workspace, v.source);
  }
  const auto maybe_make_output = [&](Operand& operand) {
    if (!operand.source.present() || !workspace.SampleBernoulli(3)) return Tensor();
    operand.out = workspace.MakeScatteredTensor(
        PickOutputType(workspace, dtype),
        {tokens, operand.source.shape[1], operand.source.shape[2]}, alignment);
    return MaybeFlattenHeads(workspace, operand.out);
  };
  args.q_out = maybe_make_output(q);
  args.k_out = maybe_make_output(k);
  args.v_out = maybe_make_output(v);
  args.k_in_place = !k.out.present() && workspace.SampleBernoulli(3);
  if (!q.out.present()) q.out = q.source;
  if (!k.out.present() && (args.k_in_place || !cached)) k.out = k.source;
  if (cached) {
    const DType cache_type = PickOutputType(workspace, dtype);
    for (Operand* operand : {&k, &v}) {
      operand->cache = workspace.MakeScatteredTensor(
          cache_type, {batch.pages, batch.page_tokens, kv_heads, operand->source.shape[2]},
          alignment);
    }
    args.key_cache = k.cache;
    args.value_cache = v.cache;
    args.placement = batch.placement;
  }
  for (Operand* operand : {&q, &k}) {
    if (workspace.SampleBernoulli(5)) {
      operand->weight = workspace.FillWithRandomValues(
          workspace.MakeDenseTensor(PickInputType(workspace), {dim}));
    }
  }
  args.q_norm_weight = q.weight;
  args.k_norm_weight = k.weight;

  ASSERT_OK(workspace.RunKernel(RopeAppend, args));
  for (const Operand& operand : {q, k, v})
    ExpectOperand(workspace, batch, operand, args.norm_weight_offset);
}

TEST_P(AppendRandomTest, AlignedHeadsMatchTheReference) {
  ForEachSeed(
      250, [](Workspace& workspace) { RunRopeAppendCase(workspace, 16, workspace.DrawInt(1, 7)); });
}

TEST_P(AppendRandomTest, UnalignedHeadsMatchTheReference) {
  ForEachSeed(250, [](Workspace& workspace) {
    const int64_t unit = workspace.PickRandomElement({2, 8});
    RunRopeAppendCase(workspace, unit, workspace.DrawInt(1, 7));
  });
}

TEST_P(AppendRandomTest, LongBatchesMatchTheReference) {
  ForEachSeed(8, [](Workspace& workspace) {
    const int64_t unit = workspace.PickRandomElement({2, 8});
    RunRopeAppendCase(workspace, unit, workspace.DrawInt(1000, 2000));
  });
}

// The parameters that, together with fp8 and norms, determine which GPU kernel is selected.
struct KernelSelectionCase {
  int64_t tokens;
  uint32_t seeds;
  int64_t index_step = 1;
  int64_t rotary_dim = 128;
  bool by_table = false;
  bool mrope = false;
};

// Returns a batch in which each token has a distinct slot, which is also its position on axis 0.
BatchCase MakeSelectionBatch(Workspace& workspace, const KernelSelectionCase& size) {
  const int64_t tokens = size.tokens;
  const int64_t step = size.index_step;
  const DType index_type =
      size.by_table ? DType::kInt32 : workspace.PickRandomElement({DType::kInt32, DType::kInt64});
  const Tensor indices =
      workspace.MakeStridedTensor(index_type, {3, tokens}, {tokens * step, step});
  const Tensor slots = indices.Select(0, 0);
  BatchCase batch = {
      .rotation = {
          .cos_sin = workspace.FillWithRandomValues(
              workspace.MakeDenseTensor(DType::kFloat32, {tokens, size.rotary_dim})),
          .positions = size.mrope ? indices : slots,
          .pairing = workspace.PickRandomElement({Pairing::kHalf, Pairing::kInterleaved})}};
  for (const int64_t slot : workspace.MakePermutation(tokens)) {
    const TokenCase token = {slot, {slot, slot / 2, slot / 3}};
    for (int64_t axis = 0; axis < 3; ++axis) {
      workspace.SetBits(indices, {axis, std::ssize(batch.tokens)}, token.positions[axis]);
    }
    batch.tokens.push_back(token);
  }
  for (int32_t pair = 0; size.mrope && pair < size.rotary_dim / 2; ++pair) {
    batch.axes.push_back(pair / 12 % 3);
  }
  batch.rotation.mrope_axes = batch.axes;
  if (size.by_table) {
    // Each sequence has one token, and all sequences share one page table row.
    Dims pages(tokens / 16 + 1);
    std::ranges::iota(pages, 0);
    Tensor table = workspace.MakeInt32(pages);
    table.rank = 2;
    table.shape = {tokens, std::ssize(pages)};
    table.strides = {0, 1};
    batch.placement.page_table = table;
    batch.placement.past_lengths = slots;
  } else {
    batch.placement.slots = slots;
  }
  return batch;
}

void RunSelectionCase(Workspace& workspace, const KernelSelectionCase& size, bool fp8,
                      bool normed) {
  const DType dtype = workspace.PickRandomElement({DType::kBFloat16, DType::kFloat16});
  const Tensor qkv =
      workspace.FillWithRandomValues(workspace.MakeDenseTensor(dtype, {size.tokens, 13, 128}));
  const Tensor pool = workspace.MakeDenseTensor(fp8 ? DType::kFloat8E4M3 : dtype,
                                                {size.tokens / 16 + 1, 2, 16, 3, 128});
  const Tensor weight =
      normed ? workspace.FillWithRandomValues(workspace.MakeDenseTensor(dtype, {128})) : Tensor();
  const BatchCase batch = MakeSelectionBatch(workspace, size);
  ASSERT_OK(workspace.RunKernel(RopeAppend, {.qkv = qkv,
                                             .rotation = batch.rotation,
                                             .key_cache = pool.Select(1, 0),
                                             .value_cache = pool.Select(1, 1),
                                             .placement = batch.placement,
                                             .k_scale = 3.0F,
                                             .q_norm_weight = weight,
                                             .k_norm_weight = weight,
                                             .norm_epsilon = 0.25,
                                             .settled = workspace.SampleBernoulli(2)}));
  const int64_t rotary = size.rotary_dim;
  ExpectOperand(workspace, batch, {qkv.Slice(1, 0, 7), qkv.Slice(1, 0, 7), {}, weight, rotary}, 0);
  ExpectOperand(workspace, batch,
                {qkv.Slice(1, 7, 10), {}, pool.Select(1, 0), weight, rotary, 3.0F}, 0);
  ExpectOperand(workspace, batch, {qkv.Slice(1, 10, 13), {}, pool.Select(1, 1)}, 0);
}

TEST_P(AppendRandomTest, EveryGpuKernelMatchesTheReference) {
  for (const KernelSelectionCase& size : std::initializer_list<KernelSelectionCase>{
           {.tokens = 3, .seeds = 8},
           {.tokens = 3, .seeds = 8, .index_step = 2},
           {.tokens = 3, .seeds = 8, .by_table = true},
           {.tokens = 3, .seeds = 8, .mrope = true},
           {.tokens = 3, .seeds = 4, .index_step = 2, .mrope = true},
           {.tokens = 130, .seeds = 2},
           {.tokens = 130, .seeds = 2, .by_table = true, .mrope = true},
           {.tokens = 270, .seeds = 1, .rotary_dim = 32},
           {.tokens = 1300, .seeds = 1, .index_step = 2},
           {.tokens = 1300, .seeds = 1, .by_table = true}}) {
    for (int features = 0; features < 3; ++features) {
      ForEachSeed(size.seeds, [&](Workspace& workspace) {
        RunSelectionCase(workspace, size, features == 1, features == 2);
      });
    }
  }
}

void AddSetup(Workspace& workspace, const BatchCase& batch, MlaAttentionSetup& setup) {
  const int64_t sums = std::ssize(batch.lengths) + 1;
  setup = {.cu_q_seqlens = workspace.MakeDenseTensor(DType::kInt32, {sums}),
           .cu_kv_seqlens = workspace.MakeDenseTensor(DType::kInt32, {sums}),
           .tile_counter = workspace.MakeDenseTensor(DType::kInt32, {1}),
           .bmm1_scale = workspace.MakeDenseTensor(DType::kFloat32, {2}),
           .bmm2_scale = workspace.MakeDenseTensor(DType::kFloat32, {1}),
           .dequant_q = MakeRandomScale(workspace),
           .dequant_kv = MakeRandomScale(workspace),
           .out_scale = MakeRandomScale(workspace),
           .q_scaling = 0.75,
           .qk_nope_head_dim = 96};
}

void ExpectSetup(Workspace& workspace, const BatchCase& batch, const MlaRopeAppendArgs& args) {
  const MlaAttentionSetup& setup = args.setup;
  int64_t queries = 0;
  int64_t keys = 0;
  for (int64_t b = 0; b <= std::ssize(batch.lengths); ++b) {
    workspace.ExpectBits(setup.cu_q_seqlens, {b}, queries * args.q.shape[1]);
    workspace.ExpectBits(setup.cu_kv_seqlens, {b}, keys);
    if (b == std::ssize(batch.lengths)) break;
    queries += batch.query_lengths[b];
    keys += batch.lengths[b];
  }
  workspace.ExpectBits(setup.tile_counter, {0}, 0);
  if (args.cache.dtype != DType::kFloat8E4M3) return;
  const double dequant_kv = GetScaleValue(workspace, setup.dequant_kv);
  const double bmm1 = GetScaleValue(workspace, setup.dequant_q) * dequant_kv /
                      (0.75 * std::sqrt(96 + args.rotation.rotary_dim));
  const double bmm2 = GetScaleValue(workspace, setup.out_scale) * dequant_kv;
  workspace.ExpectValue(setup.bmm1_scale, {0}, bmm1, bmm1 * 1e-6);
  workspace.ExpectValue(setup.bmm1_scale, {1}, bmm1 * std::numbers::log2e, bmm1 * 1e-6);
  workspace.ExpectValue(setup.bmm2_scale, {0}, bmm2, bmm2 * 1e-6);
}

void RunMlaCase(Workspace& workspace) {
  const DType dtype = PickInputType(workspace);
  const int64_t unit = workspace.PickRandomElement({2, 8, 16, 16});
  const int64_t rank = unit * workspace.DrawInt(1, 8);
  const int64_t rope = unit * workspace.DrawInt(1, 4);
  const int64_t nope = unit * workspace.DrawInt(0, 2);
  const int64_t heads = workspace.DrawInt(1, 9);
  const bool by_table = workspace.SampleBernoulli(2);
  const int64_t context = by_table ? workspace.DrawInt(0, 2) : 0;
  BatchCase batch = by_table ? MakePageTableBatch(workspace, context)
                             : MakeSlotBatch(workspace, workspace.DrawInt(1, 7));
  AddRotation(workspace, rope, batch);
  const int64_t tokens = std::ssize(batch.tokens);
  const auto make_tensor = [&](DType type, int64_t head_count, int64_t size) {
    return workspace.MakeScatteredTensor(type, {tokens, head_count, size}, unit / 2);
  };

  const Tensor latent = workspace.FillWithRandomValues(make_tensor(dtype, 1, rank + rope));
  const Tensor cache = workspace.MakeScatteredTensor(
      PickOutputType(workspace, dtype), {batch.pages, batch.page_tokens, 1, rank + rope}, unit / 2);
  MlaRopeAppendArgs args = {
      .q = workspace.FillWithRandomValues(make_tensor(dtype, heads, nope + rope)),
      .latent = workspace.SampleBernoulli(2) ? latent : latent.Select(1, 0),
      .rotation = batch.rotation,
      .cache = workspace.SampleBernoulli(2) ? cache : cache.Select(2, 0),
      .placement = batch.placement,
      .context_sequences = static_cast<int32_t>(context),
      .kv_scale = MakeRandomScale(workspace),
      .settled = workspace.SampleBernoulli(2)};
  if (workspace.SampleBernoulli(4)) {
    args.latent = latent.Slice(2, 0, rank);
    args.k_pe = latent.Slice(2, rank, rank + rope);
  }
  if (workspace.SampleBernoulli(2)) {
    args.fused_q = workspace.FillWithRandomValues(make_tensor(dtype, heads, rank + rope));
  }
  if (args.fused_q.present() && workspace.SampleBernoulli(2)) {
    args.quantized_q = make_tensor(DType::kFloat8E4M3, heads, rank + rope);
  }
  if (workspace.SampleBernoulli(2)) args.q_scale = MakeRandomScale(workspace);
  if (workspace.SampleBernoulli(3)) args.k_out = make_tensor(dtype, heads, nope + rope);
  if (args.placement.lengths.present()) AddSetup(workspace, batch, args.setup);

  ASSERT_OK(workspace.RunKernel(MlaRopeAppend, args));
  if (args.placement.lengths.present()) ExpectSetup(workspace, batch, args);
  const double kv_scale = GetScaleValue(workspace, args.kv_scale);
  const double q_scale = GetScaleValue(workspace, args.q_scale.value_or(args.kv_scale));
  for (int64_t token = 0; token < tokens; ++token) {
    if (batch.tokens[token].skipped) continue;
    const int64_t slot = batch.tokens[token].slot;
    Head key = ReadHead(workspace, latent, token, 0, rank, rope);
    RotateHead(workspace, batch, token, rope, key);
    ExpectCachedHead(workspace, ReadHead(workspace, latent, token, 0, 0, rank), cache, slot, 0, 0,
                     kv_scale);
    ExpectCachedHead(workspace, key, cache, slot, 0, rank, kv_scale);
    for (int64_t h = 0; h < heads; ++h) {
      if (args.k_out.present()) ExpectHead(workspace, key, args.k_out, token, h, nope, 1);
      Head query = ReadHead(workspace, args.q, token, h, nope, rope);
      RotateHead(workspace, batch, token, rope, query);
      if (args.quantized_q.present()) {
        ExpectHead(workspace, ReadHead(workspace, args.fused_q, token, h, 0, rank),
                   args.quantized_q, token, h, 0, q_scale);
        ExpectHead(workspace, query, args.quantized_q, token, h, rank, q_scale);
      } else if (args.fused_q.present()) {
        ExpectHead(workspace, query, args.fused_q, token, h, rank, 1);
      } else {
        ExpectHead(workspace, query, args.q, token, h, nope, 1);
      }
    }
  }
}

TEST_P(AppendRandomTest, MlaMatchesTheReference) { ForEachSeed(250, RunMlaCase); }

TEST_P(AppendRandomTest, MlaSumsTheLengthsOfManySequences) {
  ForEachSeed(4, [](Workspace& workspace) {
    const int64_t sequences = workspace.DrawInt(200, 700);
    BatchCase batch = {.query_lengths = Dims(sequences, 1),
                       .lengths = workspace.MakePermutation(sequences)};
    MlaRopeAppendArgs args = {.q = workspace.MakeDenseTensor(DType::kBFloat16, {sequences, 3, 2}),
                              .latent = workspace.MakeDenseTensor(DType::kBFloat16, {sequences, 4}),
                              .placement = {.lengths = workspace.MakeIndices(batch.lengths)}};
    AddSetup(workspace, batch, args.setup);
    ASSERT_OK(workspace.RunKernel(MlaRopeAppend, args));
    ExpectSetup(workspace, batch, args);
  });
}

}  // namespace
}  // namespace kvkeep
