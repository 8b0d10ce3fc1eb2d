// Tests CopyBlocks, the page operations of a plan, and Gather, on every layout.

#include <numeric>

#include "kernels/ops/copy_blocks.h"
#include "kernels/ops/gather.h"
#include "kernels/ops/page_ops.h"
#include "tests/unit/kernels/workspace.h"

namespace kvkeep {
namespace {

KVKEEP_TEST_ON_EACH_DEVICE(PageTest);

constexpr int64_t kPages = 9;

Tensor MakeRandomPool(Workspace& workspace) {
  const int64_t unit = workspace.PickRandomElement({1, 4, 16, 16});
  const Dims shape = {kPages,
                      workspace.DrawInt(1, 3),
                      workspace.DrawInt(1, 2),
                      workspace.PickRandomElement({1, 3, 16}),
                      workspace.DrawInt(1, 3),
                      unit * workspace.DrawInt(1, 5)};
  const DType dtype = workspace.PickRandomElement({DType::kUInt8, DType::kBFloat16});
  return workspace.FillWithRandomValues(workspace.MakeScatteredTensor(dtype, shape, unit));
}

Tensor MakeTinyPool(Workspace& workspace, int64_t pages) {
  return workspace.FillWithRandomValues(
      workspace.MakeDenseTensor(DType::kUInt8, {pages, 1, 1, 2, 1, 8}));
}

// Returns the views of each layer's keys and values in `pool`.
std::vector<Tensor> SplitIntoCaches(const Tensor& pool) {
  std::vector<Tensor> caches(pool.shape[1] * pool.shape[2]);
  for (int64_t i = 0; i < std::ssize(caches); ++i) {
    caches[i] = pool.Select(1, i / pool.shape[2]).Select(1, i % pool.shape[2]);
  }
  return caches;
}

// Expects `destination` to contain the previous contents of slot `source`, or zeroes if `source` is
// -1.
void ExpectRow(Workspace& workspace, const Tensor& pool, int64_t source, int64_t destination) {
  const int64_t page_tokens = pool.shape[3];
  for (const Tensor& rows : SplitIntoCaches(pool)) {
    for (int64_t h = 0; h < pool.shape[4]; ++h) {
      for (int64_t i = 0; i < pool.shape[5]; ++i) {
        workspace.ExpectBits(rows, {destination / page_tokens, destination % page_tokens, h, i},
                             source < 0 ? 0
                                        : workspace.GetBits(rows, {source / page_tokens,
                                                                   source % page_tokens, h, i}));
      }
    }
  }
}

void ExpectCopy(Workspace& workspace, const Tensor& pool, int64_t source, int64_t destination,
                int64_t rows) {
  const int64_t page_tokens = pool.shape[3];
  for (int64_t row = 0; row < rows; ++row) {
    ExpectRow(workspace, pool, source * page_tokens + row, destination * page_tokens + row);
  }
}

Tensor ToHostTensor(Dims& values) {
  return Tensor::Dense(values.data(), DType::kInt64, {}, {std::ssize(values)});
}

void RunCopyBlocksCase(Workspace& workspace) {
  const Tensor pool = MakeRandomPool(workspace);
  const Dims pages = workspace.MakePermutation(kPages);
  const bool fan_out = !workspace.SampleBernoulli(3);
  const bool partial = workspace.SampleBernoulli(2);
  Dims sources(pages.begin(), pages.begin() + 3);
  Dims destinations;
  Dims ends;
  Dims rows;
  for (int i = 0; i < 3; ++i) {
    ends.push_back(std::ssize(destinations) + (fan_out ? workspace.DrawInt(0, 2) : 1));
    destinations.assign(pages.begin() + 3, pages.begin() + 3 + ends.back());
    rows.push_back(partial ? workspace.DrawInt(0, pool.shape[3]) : pool.shape[3]);
  }
  const bool on_host = workspace.SampleBernoulli(2);
  const auto make_list = [&](Dims& values) {
    return on_host ? ToHostTensor(values) : workspace.MakeIndices(values);
  };
  CopyBlocksArgs args = {.sources = make_list(sources), .destinations = make_list(destinations)};
  if (fan_out) args.ends = make_list(ends);
  if (partial) args.rows = make_list(rows);
  const std::vector<Tensor> caches = SplitIntoCaches(pool);
  if (workspace.SampleBernoulli(2)) {
    args.pool = pool;
  } else {
    args.caches = caches;
  }

  ASSERT_OK(workspace.RunKernel(CopyBlocks, args));
  for (int64_t i = 0, j = 0; i < 3; ++i) {
    for (; j < ends[i]; ++j) ExpectCopy(workspace, pool, sources[i], destinations[j], rows[i]);
  }
}

TEST_P(PageTest, CopyBlocksWritesEveryDestination) { ForEachSeed(80, RunCopyBlocksCase); }

TEST_P(PageTest, CopyBlocksPairCountMayExceedGridDimensionLimit) {
  constexpr int64_t kPairs = 70000;
  for (const bool on_host : {true, false}) {
    Workspace workspace(device(), 1);
    const Tensor pool = MakeTinyPool(workspace, 2 * kPairs);
    Dims pages = workspace.MakePermutation(2 * kPairs);
    const Tensor all = on_host ? ToHostTensor(pages) : workspace.MakeInt32(pages);
    ASSERT_OK(workspace.RunKernel(CopyBlocks, {.pool = pool,
                                               .sources = all.Slice(0, 0, kPairs),
                                               .destinations = all.Slice(0, kPairs, 2 * kPairs)}));
    for (int64_t i = 0; i < kPairs; ++i) {
      ExpectCopy(workspace, pool, pages[i], pages[kPairs + i], 2);
    }
    EXPECT_TRUE(workspace.VerifyResults());
  }
}

TEST_P(PageTest, CopyBlocksSupportsLargePagesInHundredsOfTensors) {
  Workspace workspace(device(), 1);
  const Tensor pool = workspace.FillWithRandomValues(
      workspace.MakeDenseTensor(DType::kUInt8, {3, 300, 1, 5, 1, 208}));
  std::vector<Tensor> caches(300);
  for (int64_t i = 0; i < 300; ++i) caches[i] = pool.Select(1, i).Select(1, 0).Select(2, 0);
  ASSERT_OK(workspace.RunKernel(CopyBlocks, {.caches = caches,
                                             .sources = workspace.MakeInt32({1}),
                                             .destinations = workspace.MakeInt32({2, 0}),
                                             .ends = workspace.MakeInt32({2})}));
  for (const int64_t destination : {0, 2}) ExpectCopy(workspace, pool, 1, destination, 5);
  EXPECT_TRUE(workspace.VerifyResults());
}

TEST_P(PageTest, InvalidHostListsAreRejectedWithoutWrites) {
  struct Case {
    Dims sources, destinations, ends;
    absl::StatusCode code;
    const char* error;
  };
  for (Case invalid : std::initializer_list<Case>{
           {{1, 2}, {3, 3}, {1, 2}, kInvalid, "page 3 is listed twice"},
           {{1, 2}, {2, 3}, {1, 2}, kInvalid, "page 2 is both a source and a destination"},
           {{1, 2}, {0, 4}, {1, 2}, kOutOfRange, "page 2 to page 4: there are 4 pages"},
           {{1, -1}, {0, 3}, {1, 2}, kOutOfRange, "page -1 to page 3"},
           {{1, 2}, {0, 3}, {2, 1}, kInvalid, "ends[1] is 1 after 2"},
           {{1, 2}, {0, 3}, {2}, kInvalid, "each of 2 sources"}}) {
    Workspace workspace(device(), 1);
    EXPECT_TRUE(HasError(
        workspace.RunKernel(CopyBlocks, {.pool = MakeTinyPool(workspace, 4),
                                         .sources = ToHostTensor(invalid.sources),
                                         .destinations = ToHostTensor(invalid.destinations),
                                         .ends = ToHostTensor(invalid.ends)}),
        invalid.code, invalid.error));
    EXPECT_TRUE(workspace.VerifyResults());
  }
}

TEST_P(PageTest, CollidingListsOnTheDeviceAreErrors) {
  for (const Dims& destinations : {Dims{3, 3}, Dims{2, 1}}) {
    Workspace workspace(device(), 1);
    EXPECT_TRUE(HasError(
        workspace.RunKernel(CopyBlocks, {.pool = MakeTinyPool(workspace, 4),
                                         .sources = workspace.MakeInt32({1, 2}),
                                         .destinations = workspace.MakeInt32(destinations)}),
        kInvalid, "destination"));
    EXPECT_TRUE(workspace.VerifyResults());
  }
}

TEST_P(PageTest, DecreasingEndsOnTheDeviceAreAnError) {
  Workspace workspace(device(), 1);
  const absl::Status status =
      workspace.RunKernel(CopyBlocks, {.pool = MakeTinyPool(workspace, 6),
                                       .sources = workspace.MakeInt32({0, 1, 2}),
                                       .destinations = workspace.MakeInt32({3, 4, 5}),
                                       .ends = workspace.MakeInt32({2, 1, 3})});
  EXPECT_THAT(std::string(status.message()), testing::ContainsRegex("ends|counts"));
}

TEST_P(PageTest, CopyPagesCopiesOnlyTheFirstRows) {
  ForEachSeed(30, [](Workspace& workspace) {
    const Tensor pool = MakeRandomPool(workspace);
    const Dims pages = workspace.MakePermutation(kPages);
    Dims copies;
    for (int i = 0; i < 4; ++i) {
      copies.insert(copies.end(),
                    {pages[i / 2], pages[2 + i], workspace.DrawInt(0, pool.shape[3])});
    }
    ASSERT_OK(
        workspace.RunKernel(CopyPages, {.pool = pool, .copies = workspace.MakeIndices(copies)}));
    for (int i = 0; i < 12; i += 3) {
      ExpectCopy(workspace, pool, copies[i], copies[i + 1], copies[i + 2]);
    }
  });
}

TEST_P(PageTest, ZeroRowsZeroesToTheEndOfThePage) {
  ForEachSeed(30, [](Workspace& workspace) {
    const Tensor pool = MakeRandomPool(workspace);
    const int64_t page_tokens = pool.shape[3];
    const Dims zeroes = {kPages - 1, workspace.DrawInt(0, page_tokens), 2,
                         workspace.DrawInt(0, page_tokens)};
    ASSERT_OK(
        workspace.RunKernel(ZeroRows, {.pool = pool, .zeroes = workspace.MakeIndices(zeroes)}));
    for (const int i : {0, 2}) {
      for (int64_t row = zeroes[i + 1]; row < page_tokens; ++row) {
        ExpectRow(workspace, pool, -1, zeroes[i] * page_tokens + row);
      }
    }
  });
}

TEST_P(PageTest, MovesOfAChainAreAppliedInOrder) {
  ForEachSeed(30, [](Workspace& workspace) {
    const Tensor pool = MakeRandomPool(workspace);
    const Dims slots = workspace.MakePermutation(kPages * pool.shape[3]);
    Dims original_slots(slots.size());
    std::ranges::iota(original_slots, 0);
    Dims moves;
    Dims starts = {0};
    for (int64_t chain = 0; chain < 3; ++chain) {
      for (int64_t count = workspace.DrawInt(0, 5); count > 0; --count) {
        const int64_t source = slots[3 * chain + workspace.DrawInt(0, 2)];
        const int64_t destination = slots[3 * chain + workspace.DrawInt(0, 2)];
        moves.insert(moves.end(), {source, destination});
        original_slots[destination] = original_slots[source];
      }
      starts.push_back(std::ssize(moves) / 2);
    }
    ASSERT_OK(workspace.RunKernel(MoveRows, {.pool = pool,
                                             .moves = workspace.MakeIndices(moves),
                                             .move_starts = workspace.MakeIndices(starts)}));
    for (int i = 0; i < 9; ++i) ExpectRow(workspace, pool, original_slots[slots[i]], slots[i]);
  });
}

TEST_P(PageTest, EntriesOutsideThePoolAreSkipped) {
  Workspace workspace(device(), 1);
  const Tensor pool = MakeTinyPool(workspace, 4);
  const auto expect_skipped = [&](const absl::Status& status, const char* error) {
    EXPECT_TRUE(HasError(status, kOutOfRange, error));
    EXPECT_TRUE(workspace.VerifyResults());
  };
  expect_skipped(workspace.RunKernel(CopyPages, {pool, workspace.MakeInt32({4, 1, 1})}),
                 "page outside");
  expect_skipped(workspace.RunKernel(CopyPages, {pool, workspace.MakeInt32({1, -1, 1})}),
                 "page outside");
  expect_skipped(workspace.RunKernel(CopyPages, {pool, workspace.MakeInt32({1, 2, 3})}),
                 "row count");
  expect_skipped(workspace.RunKernel(ZeroRows, {pool, workspace.MakeInt32({4, 0})}),
                 "page outside");
  expect_skipped(workspace.RunKernel(ZeroRows, {pool, workspace.MakeInt32({1, -1})}), "row count");
  expect_skipped(workspace.RunKernel(
                     MoveRows, {pool, workspace.MakeInt32({8, 0}), workspace.MakeInt32({0, 1})}),
                 "slot outside");
  expect_skipped(workspace.RunKernel(
                     MoveRows, {pool, workspace.MakeInt32({1, 0}), workspace.MakeInt32({0, 2})}),
                 "counts");
  const Tensor cache = workspace.MakeDenseTensor(DType::kFloat16, {4, 2, 8});
  const Tensor out = workspace.MakeDenseTensor(DType::kFloat32, {1, 8});
  expect_skipped(
      workspace.RunKernel(Gather, {.cache = cache, .out = out, .slots = workspace.MakeInt32({8})}),
      "slot");
  expect_skipped(workspace.RunKernel(
                     Gather, {.cache = cache, .out = out, .page_table = workspace.MakeInt32({4})}),
                 "page");
  expect_skipped(
      workspace.RunKernel(
          Gather,
          {.cache = cache, .out = out, .page_table = workspace.MakeInt32({1}), .first_row = 2}),
      "do not fit a page table of 2 rows");
}

void RunGatherCase(Workspace& workspace) {
  const int64_t unit = workspace.PickRandomElement({1, 4, 8});
  const DType cache_type = workspace.PickRandomElement(
      {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat8E4M3});
  const DType out_type =
      workspace.PickRandomElement({cache_type, DType::kFloat16, DType::kBFloat16, DType::kFloat32});
  const Dims shape = {kPages, workspace.PickRandomElement({1, 3, 16}), workspace.DrawInt(1, 3),
                      unit * workspace.DrawInt(1, 9)};
  const int64_t page_tokens = shape[1];
  const int64_t tokens = workspace.DrawInt(0, 7);
  GatherArgs args = {
      .cache =
          workspace.FillWithRandomValues(workspace.MakeScatteredTensor(cache_type, shape, unit)),
      .out = workspace.MakeScatteredTensor(out_type, {tokens, shape[2], shape[3]}, unit),
      .scale = 0.37F};
  Dims slots = workspace.MakePermutation(kPages * page_tokens);
  if (workspace.SampleBernoulli(2)) {
    slots[1] = -1;
    args.slots = workspace.MakeIndices(slots);
  } else {
    const Dims pages = workspace.MakePermutation(kPages);
    args.page_table = workspace.MakeIndices(pages);
    args.first_row = workspace.DrawInt(0, kPages * page_tokens - tokens);
    for (int64_t t = 0, row = args.first_row; t < tokens; ++t, ++row) {
      slots[t] = pages[row / page_tokens] * page_tokens + row % page_tokens;
    }
  }

  ASSERT_OK(workspace.RunKernel(Gather, args));
  const bool scaled = cache_type == DType::kFloat8E4M3 && out_type != cache_type;
  for (int64_t t = 0; t < tokens; ++t) {
    for (int64_t i = 0; i < shape[2] * shape[3] && slots[t] >= 0; ++i) {
      const double value = workspace.GetValue(
          args.cache, {slots[t] / page_tokens, slots[t] % page_tokens, i / shape[3], i % shape[3]});
      workspace.ExpectValue(args.out, {t, i / shape[3], i % shape[3]},
                            scaled ? value / args.scale : value,
                            scaled ? std::abs(value) * 1e-6 : 0);
    }
  }
}

TEST_P(PageTest, GatherReadsRowsInAnyType) { ForEachSeed(100, RunGatherCase); }

TEST_P(PageTest, GatherWidensEveryFp8Value) {
  Workspace workspace(device(), 1);
  const GatherArgs args = {.cache = workspace.MakeDenseTensor(DType::kFloat8E4M3, {1, 1, 256}),
                           .out = workspace.MakeDenseTensor(DType::kFloat32, {1, 256}),
                           .slots = workspace.MakeInt32({0})};
  for (int64_t i = 0; i < 256; ++i) workspace.SetBits(args.cache, {0, 0, i}, i);
  ASSERT_OK(workspace.RunKernel(Gather, args));
  for (int64_t i = 0; i < 256; ++i) {
    workspace.ExpectValue(args.out, {0, i}, DecodeValue(args.cache.dtype, i));
  }
  EXPECT_TRUE(workspace.VerifyResults());
}

}  // namespace
}  // namespace kvkeep
