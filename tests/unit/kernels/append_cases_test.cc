// Edge cases of the append kernels: bugs seen in other KV caches, and invalid arguments.

#include <sys/mman.h>

#include <cmath>
#include <numbers>
#include <numeric>

#include "kernels/ops/copy_blocks.h"
#include "kernels/ops/gather.h"
#include "kernels/ops/mla_rope_append.h"
#include "kernels/ops/rope_append.h"
#include "tests/unit/kernels/append_reference.h"

namespace kvkeep {
namespace {

KVKEEP_TEST_ON_EACH_DEVICE(AppendCasesTest);

constexpr DType kBf16 = DType::kBFloat16;
constexpr int64_t kDim = 64;

// An append of two-head tokens to a cache of 4 pages of 16 tokens, with a table of 4096 rows.
class SmallAppend {
 public:
  SmallAppend(Device& device, int64_t tokens, const Dims& slots, const Dims& positions)
      : workspace(device, 1) {
    for (size_t i = 0; i < positions.size(); ++i) {
      batch.tokens.push_back({i < slots.size() ? slots[i] : -1, {positions[i]}});
    }
    batch.rotation = {.cos_sin = workspace.FillWithRandomValues(
                          workspace.MakeDenseTensor(DType::kFloat32, {4096, kDim})),
                      .positions = workspace.MakeInt32(positions)};
    args = {
        .k = workspace.FillWithRandomValues(workspace.MakeDenseTensor(kBf16, {tokens, 2, kDim})),
        .v = workspace.FillWithRandomValues(workspace.MakeDenseTensor(kBf16, {tokens, 2, kDim})),
        .rotation = batch.rotation,
        .key_cache = workspace.MakeDenseTensor(kBf16, {4, 16, 2, kDim}),
        .value_cache = workspace.MakeDenseTensor(kBf16, {4, 16, 2, kDim}),
        .placement = {.slots = workspace.MakeInt32(slots)}};
  }

  absl::Status RunAppend() { return workspace.RunKernel(RopeAppend, args); }

  // Succeeds if the first `tokens` tokens were stored and no other memory changed.
  testing::AssertionResult VerifyStoredPrefix(int64_t tokens) {
    for (int64_t token = 0; token < tokens; ++token) {
      for (int64_t h = 0; h < 2; ++h) {
        Head key = ReadHead(workspace, args.k, token, h, 0, kDim);
        RotateHead(workspace, batch, token, kDim, key);
        const int64_t slot = batch.tokens[token].slot;
        ExpectCachedHead(workspace, key, args.key_cache, slot, h, 0, 1);
        ExpectCachedHead(workspace, ReadHead(workspace, args.v, token, h, 0, kDim),
                         args.value_cache, slot, h, 0, 1);
      }
    }
    return workspace.VerifyResults();
  }

  Workspace workspace;
  BatchCase batch;
  RopeAppendArgs args;
};

void ExpectRotatedInPlace(Workspace& workspace, const BatchCase& batch, const Tensor& heads) {
  for (int64_t token = 0; token < heads.shape[0]; ++token) {
    for (int64_t h = 0; h < heads.shape[1]; ++h) {
      Head head = ReadHead(workspace, heads, token, h, 0, kDim);
      RotateHead(workspace, batch, token, kDim, head);
      ExpectHead(workspace, head, heads, token, h, 0, 1);
    }
  }
}

TEST_P(AppendCasesTest, PositionsOutsideTheTableAreErrors) {
  for (const int64_t invalid : {4096, -1}) {
    SmallAppend append(device(), 2, {7, 8}, {4095, invalid});
    EXPECT_TRUE(HasError(append.RunAppend(), kOutOfRange, "token 1 has a position outside"));
    EXPECT_TRUE(append.VerifyStoredPrefix(1));
  }
}

TEST_P(AppendCasesTest, SlotsOutsideTheCacheAreErrors) {
  for (const int64_t invalid : {int64_t{64}, int64_t{-2}, int64_t{1} << 32}) {
    SmallAppend append(device(), 2, {63, 0}, {1, 2});
    append.args.placement.slots = append.workspace.MakeDenseTensor(DType::kInt64, {2});
    append.workspace.SetBits(append.args.placement.slots, {0}, 63);
    append.workspace.SetBits(append.args.placement.slots, {1}, invalid);
    EXPECT_TRUE(HasError(append.RunAppend(), kOutOfRange, "1 has a slot outside"));
    EXPECT_TRUE(append.VerifyStoredPrefix(1));
  }
}

TEST_P(AppendCasesTest, InvalidSequenceListsAreErrors) {
  struct Case {
    Dims table, starts, token_sequences, lengths;
    const char* error;
  };
  // In every case, token 0 is valid: it is the first token of sequence 0, on page 1.
  for (const Case& invalid : std::initializer_list<Case>{
           {{1, 4}, {0, 1, 2}, {0, 1}, {1, 1}, "1 has a page outside"},
           {{1, -1}, {0, 1, 2}, {0, 1}, {1, 1}, "1 has a page outside"},
           {{1, 2}, {0, 1, 2}, {0, 1}, {1, 17}, "1 is past the end of its page table"},
           {{1, 2}, {0, 1, 2}, {0, 1}, {1, 0}, "1 has a length"},
           {{1, 2}, {0, 1, 2}, {0, 1}, {1, -5}, "1 has a length"},
           {{1, 2}, {0, 1, 2}, {0, 2}, {1, 1}, "1 is in no sequence"},
           {{1, 2}, {0, 1, 2}, {0, 0}, {1, 1}, "1 is in no sequence"}}) {
    SmallAppend append(device(), 2, {16, 0}, {3, 3});
    Workspace& workspace = append.workspace;
    append.args.placement = {.page_table = workspace.MakeIndices(invalid.table, 2),
                             .query_starts = workspace.MakeIndices(invalid.starts),
                             .token_sequences = workspace.MakeIndices(invalid.token_sequences),
                             .lengths = workspace.MakeIndices(invalid.lengths)};
    EXPECT_TRUE(HasError(append.RunAppend(), kOutOfRange, invalid.error));
    EXPECT_TRUE(append.VerifyStoredPrefix(1));
  }
}

TEST(AppendOnCpuTest, WithoutAFlagTheErrorIsReturned) {
  SmallAppend append(GetCpuDevice(), 1, {99}, {0});
  const absl::Status status =
      append.workspace.RunWithFlag(append.workspace.MakeInt32({0}), [&](Stream stream) {
        EXPECT_TRUE(HasError(RopeAppend(append.args, stream), kOutOfRange, "0 has a slot outside"));
        return absl::OkStatus();
      });
  EXPECT_OK(status);
}

TEST_P(AppendCasesTest, PaddingRowsChangeNothing) {
  SmallAppend append(device(), 4, {5, -1, -1, -1}, {9, 0, -1, 5000});
  append.args.k = append.workspace.MakeDenseTensor(kBf16, {4, 2, kDim});
  append.workspace.FillWithRandomValues(append.args.k.Slice(0, 0, 1));
  ASSERT_OK(append.RunAppend());
  EXPECT_TRUE(append.VerifyStoredPrefix(1));
}

TEST_P(AppendCasesTest, RowsPastTheSlotsAreNotStored) {
  SmallAppend append(device(), 8, {4, 3, 2, 1, 0}, {0, 1, 2, 3, 4});
  ASSERT_OK(append.RunAppend());
  EXPECT_TRUE(append.VerifyStoredPrefix(5));
}

TEST_P(AppendCasesTest, ZeroTokensSucceed) {
  SmallAppend append(device(), 0, {}, {});
  ASSERT_OK(append.RunAppend());
  EXPECT_TRUE(append.VerifyStoredPrefix(0));
}

TEST_P(AppendCasesTest, HeadSuffixRotatesInPlace) {
  SmallAppend append(device(), 2, {}, {11, 4000});
  Workspace& workspace = append.workspace;
  const Tensor tails =
      workspace.FillWithRandomValues(workspace.MakeDenseTensor(kBf16, {2, 16, 192}))
          .Slice(2, 128, 192);
  ASSERT_OK(workspace.RunKernel(RopeAppend, {.q = tails, .rotation = append.batch.rotation}));
  ExpectRotatedInPlace(workspace, append.batch, tails);
  EXPECT_TRUE(workspace.VerifyResults());
}

TEST_P(AppendCasesTest, WideStridesRotateAtAnyOffset) {
  for (const int64_t offset : {0, 1}) {
    SmallAppend append(device(), 8, {}, {1, 2, 3, 5, 8, 13, 21, 34});
    Workspace& workspace = append.workspace;
    const Tensor q = workspace.FillWithRandomValues(
        workspace.MakeStridedTensor(kBf16, {8, 64, 64}, {16384, 256, 1}, offset));
    const Tensor k = workspace.FillWithRandomValues(
        workspace.MakeStridedTensor(kBf16, {8, 1, 64}, {2624, 64, 1}, offset));
    ASSERT_OK(workspace.RunKernel(RopeAppend, {.q = q, .k = k, .rotation = append.batch.rotation}));
    ExpectRotatedInPlace(workspace, append.batch, q);
    ExpectRotatedInPlace(workspace, append.batch, k);
    EXPECT_TRUE(workspace.VerifyResults());
  }
}

TEST_P(AppendCasesTest, Fp8Saturates) {
  Workspace workspace(device(), 1);
  const RopeAppendArgs args = {
      .k = workspace.MakeDenseTensor(DType::kFloat32, {1, 1, 2}),
      .v = workspace.MakeDenseTensor(DType::kFloat32, {1, 1, 5}),
      .rotation = {.cos_sin = workspace.MakeDenseTensor(DType::kFloat32, {1, 2}),
                   .positions = workspace.MakeInt32({0})},
      .key_cache = workspace.MakeDenseTensor(DType::kFloat8E4M3, {1, 1, 1, 2}),
      .value_cache = workspace.MakeDenseTensor(DType::kFloat8E4M3, {1, 1, 1, 5}),
      .placement = {.slots = workspace.MakeInt32({0})}};
  const Dims values = {448, 464, 465, 1000, -1000};
  for (int64_t i = 0; i < 5; ++i) {
    workspace.SetValue(args.v, {0, 0, i}, static_cast<double>(values[i]));
  }
  for (int64_t i = 0; i < 2; ++i) {
    workspace.SetValue(args.k, {0, 0, i}, 400);
    workspace.SetValue(args.rotation.cos_sin, {0, i}, std::sin(std::numbers::pi / 4));
  }
  ASSERT_OK(workspace.RunKernel(RopeAppend, args));
  for (int64_t i = 0; i < 5; ++i) {
    workspace.ExpectBits(args.value_cache, {0, 0, 0, i}, i < 4 ? 0x7e : 0xfe);
  }
  workspace.ExpectBits(args.key_cache, {0, 0, 0, 0}, 0);
  workspace.ExpectBits(args.key_cache, {0, 0, 0, 1}, 0x7e);
  EXPECT_TRUE(workspace.VerifyResults());
}

// Covers every 16-bit pattern, and the float32 values at and next to every rounding tie, including
// infinities and NaNs.
TEST_P(AppendCasesTest, EveryValueConvertsToEveryType) {
  for (const DType source_type : {DType::kFloat16, kBf16, DType::kFloat32}) {
    for (const DType target_type : {DType::kFloat16, kBf16, DType::kFloat32, DType::kFloat8E4M3}) {
      Workspace workspace(device(), 1);
      const int64_t count = source_type == DType::kFloat32 ? 1 << 18 : 1 << 16;
      const RopeAppendArgs args = {.v = workspace.MakeDenseTensor(source_type, {1, 1, count}),
                                   .v_out = workspace.MakeDenseTensor(target_type, {1, 1, count})};
      for (int64_t i = 0; i < count; ++i) {
        const int64_t low =
            workspace.PickRandomElement({0, 0x1000, 0x3000}) + workspace.DrawInt(-1, 1);
        workspace.SetBits(args.v, {0, 0, i}, source_type == DType::kFloat32 ? (i << 14) + low : i);
      }
      ASSERT_OK(workspace.RunKernel(RopeAppend, args));
      for (int64_t i = 0; i < count; ++i) {
        workspace.ExpectValue(args.v_out, {0, 0, i}, workspace.GetValue(args.v, {0, 0, i}));
        if (source_type == target_type) {
          workspace.ExpectBits(args.v_out, {0, 0, i}, workspace.GetBits(args.v, {0, 0, i}));
        }
      }
      EXPECT_TRUE(workspace.VerifyResults()) << "from " << GetName(source_type);
    }
  }
}

TEST_P(AppendCasesTest, TokenCountMayExceedGridDimensionLimit) {
  constexpr int64_t kTokens = 70000;
  Workspace workspace(device(), 1);
  const Dims slots = workspace.MakePermutation(kTokens);
  const Tensor latent =
      workspace.FillWithRandomValues(workspace.MakeDenseTensor(kBf16, {kTokens, 1, 16}));
  const Tensor cache = workspace.MakeDenseTensor(kBf16, {kTokens / 16, 16, 1, 16});
  ASSERT_OK(workspace.RunKernel(
      MlaRopeAppend,
      {.latent = latent, .cache = cache, .placement = {workspace.MakeInt32(slots)}}));
  for (int64_t token = 0; token < kTokens; ++token) {
    ExpectCachedHead(workspace, ReadHead(workspace, latent, token, 0, 0, 16), cache, slots[token],
                     0, 0, 1);
  }
  EXPECT_TRUE(workspace.VerifyResults());
}

// Allocates `bytes`. On the host, only the pages that are accessed use physical memory.
absl::StatusOr<DeviceResource> AllocateSparseMemory(Device& device, int64_t bytes) {
  if (device.id().is_cuda()) return device.AllocateMemory(bytes);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) return ResourceExhausted("cannot map %d bytes", bytes);
  return DeviceResource(data, bytes, [bytes](void* mapped) { munmap(mapped, bytes); });
}

TEST_P(AppendCasesTest, OffsetsPast32BitsDoNotWrap) {
  Tensor pool = Tensor::Dense(nullptr, kBf16, device().id(), {64000, 1, 2, 16, 32, 128});
  const absl::StatusOr<DeviceResource> memory =
      AllocateSparseMemory(device(), pool.element_count() * 2);
  if (!memory.ok()) GTEST_SKIP() << memory.status();
  pool.data = memory->data();
  const Tensor keys = pool.Select(1, 0).Select(1, 0);
  Workspace workspace(device(), 1);
  const Tensor k = workspace.FillWithRandomValues(workspace.MakeDenseTensor(kBf16, {2, 32, 128}));
  const Tensor flag = workspace.MakeInt32({0});
  const Tensor written = workspace.MakeInt32({32768 * 16, 63999 * 16 + 1});
  // Reads the two written rows, row 0 of page 0, and, after the block copy, the copy of the first
  // row.
  const Tensor read = workspace.MakeInt32({32768 * 16, 63999 * 16 + 1, 0, 63999 * 16});
  const Tensor out = workspace.MakeDenseTensor(kBf16, {4, 32, 128});
  const Tensor pages = workspace.MakeInt32({32768, 63999});
  ASSERT_OK(workspace.RunWithFlag(flag, [&](Stream stream) {
    KVKEEP_RETURN_IF_ERROR(RopeAppend(
        {.k = k, .key_cache = keys, .placement = {written}, .error_flag = flag}, stream));
    KVKEEP_RETURN_IF_ERROR(
        Gather({.cache = keys, .out = out.Slice(0, 0, 2), .slots = read}, stream));
    KVKEEP_RETURN_IF_ERROR(CopyBlocks(
        {.pool = pool, .sources = pages.Slice(0, 0, 1), .destinations = pages.Slice(0, 1, 2)},
        stream));
    return Gather({.cache = keys, .out = out.Slice(0, 2, 4), .slots = read.Slice(0, 2, 4)}, stream);
  }));
  for (int64_t h = 0; h < 32; ++h) {
    for (const int64_t row : {0, 1, 3}) {
      ExpectHead(workspace, ReadHead(workspace, k, row % 3, h, 0, 128), out, row, h, 0, 1);
    }
    ExpectHead(workspace, {std::vector<double>(128)}, out, 2, h, 0, 1);
  }
  EXPECT_TRUE(workspace.VerifyResults());
}

TEST_P(AppendCasesTest, InvalidArgumentsAreRejectedWithoutWrites) {
  using Args = RopeAppendArgs;
  for (const auto& [corrupt_args, error] :
       std::initializer_list<std::pair<void (*)(Args&), const char*>>{
           {[](Args& a) { a.v.dtype = DType::kFloat16; }, "v is fp16[2, 2, 64]"},
           {[](Args& a) { a.k.dtype = DType::kUInt8; }, "must be fp16, bf16 or fp32"},
           {[](Args& a) { a.v.shape[0] = 1; }, "but k has 2 tokens"},
           {[](Args& a) { a.k.shape[1] = 1; }, "k has 1 heads of 64, but its cache has 2"},
           {[](Args& a) { a.k.strides[2] = 0; }, "the last stride must be 1"},
           {[](Args& a) { a.k.strides[0] = -128; }, "negative or too large"},
           {[](Args& a) { a.k.data = a.k.as<char>() + 1; }, "not aligned"},
           {[](Args& a) { a.k.device.index = 7; }, "but key_cache is on"},
           {[](Args& a) { a.k.shape[0] = 1 << 30, a.k.strides[0] = 0; }, "its elements overlap"},
           {[](Args& a) { a.key_cache.strides[0] = 0; }, "its elements overlap"},
           {[](Args& a) { a.value_cache.shape[0] = 3; }, "page sizes must match"},
           {[](Args& a) { a.value_cache = {}; }, "has no destination"},
           {[](Args& a) { a.placement = {}; }, "either slots or a page_table"},
           {[](Args& a) { a.placement.slots.dtype = DType::kFloat32; }, "int32 or int64"},
           {[](Args& a) { a.rotation.positions = {}; }, "cos_sin needs positions"},
           {[](Args& a) { a.rotation.positions.shape[0] = 1; }, "too short for 2 tokens"},
           {[](Args& a) { a.rotation.rotary_dim = 32; }, "a rotary size of 32 needs"},
           {[](Args& a) { a.rotation.cos_sin.shape[1] = 63; }, "63; it must be even"},
           {[](Args& a) { a.rotation.cos_sin.shape = {8, 128}; }, "heads have only 64"},
           {[](Args& a) { a.k_scale = 0.0F; }, "k_scale is 0"},
           {[](Args& a) { a.k_norm_weight = a.k; }, "it must be [64]"},
           {[](Args& a) { a.qkv = a.k; }, "not both"}}) {
    SmallAppend append(device(), 2, {0, 1}, {0, 1});
    corrupt_args(append.args);
    EXPECT_TRUE(HasError(Validate(append.args), kInvalid, error));
    EXPECT_TRUE(HasError(append.RunAppend(), kInvalid, error));
    EXPECT_TRUE(append.VerifyStoredPrefix(0));
  }
}

TEST_P(AppendCasesTest, ValidationLaunchesNothing) {
  SmallAppend append(device(), 2, {0, 1}, {0, 1});
  ASSERT_OK(append.workspace.RunWithFlag(append.workspace.MakeInt32({0}),
                                         [&](Stream) { return Validate(append.args); }));
  EXPECT_TRUE(append.VerifyStoredPrefix(0));
}

TEST_P(AppendCasesTest, MlaRejectsMismatchedCacheRow) {
  Workspace workspace(device(), 1);
  const auto run_mla_append = [&](const Dims& latent, DType cache_type, const Dims& cache) {
    return workspace.RunKernel(MlaRopeAppend,
                               {.latent = workspace.MakeDenseTensor(kBf16, latent),
                                .cache = workspace.MakeDenseTensor(cache_type, cache),
                                .placement = {workspace.MakeInt32({0})}});
  };
  EXPECT_TRUE(
      HasError(run_mla_append({1, 576}, kBf16, {1, 4, 512}), kInvalid, "rank + rope = 576"));
  EXPECT_TRUE(HasError(run_mla_append({1, 576}, kBf16, {1, 4, 2, 576}), kInvalid, "one KV head"));
  EXPECT_TRUE(HasError(run_mla_append({1, 2, 576}, kBf16, {1, 4, 576}), kInvalid, "one KV head"));
  EXPECT_TRUE(
      HasError(run_mla_append({1, 576}, DType::kUInt8, {1, 4, 288}), kInvalid, "fp32 or fp8"));
  EXPECT_TRUE(workspace.VerifyResults());
}

TEST_P(AppendCasesTest, MlaRejectsAmbiguousRopeSize) {
  Workspace workspace(device(), 1);
  MlaRopeAppendArgs args = {
      .q = workspace.MakeDenseTensor(kBf16, {1, 2, 192}),
      .latent = workspace.MakeDenseTensor(kBf16, {1, 576}),
      .rotation = {.cos_sin = workspace.MakeDenseTensor(DType::kFloat32, {1, 64, 2}),
                   .positions = workspace.MakeInt32({0})}};
  EXPECT_TRUE(HasError(Validate(args), kInvalid, "may be 64 or 128; specify rotary_dim"));
  args.rotation.rotary_dim = 64;
  EXPECT_TRUE(Validate(args).ok());
  args.rotation.rotary_dim = 0;
  args.q = args.q.Slice(2, 128, 192);
  EXPECT_TRUE(Validate(args).ok());
}

}  // namespace
}  // namespace kvkeep
