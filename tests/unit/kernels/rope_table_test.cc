#include "kernels/ops/rope_table.h"

#include <array>
#include <cmath>
#include <vector>

#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

using Row = std::array<float, 4>;

absl::Status FillSingleRow(RopeTableArgs args, Row& row) {
  args.table = Tensor::Dense(row.data(), DType::kFloat32, {}, {1, 4});
  return FillRopeTable(args);
}

constexpr std::array kInvFreq = {1.0, 0.01};

TEST(RopeTableTest, LargePositionsKeepTheirPrecision) {
  Row row;
  ASSERT_OK(FillSingleRow({.inv_freq = kInvFreq, .first_position = 15962}, row));
  EXPECT_NEAR(row[0], -0.9080, 1e-4);
  ASSERT_OK(FillSingleRow({.inv_freq = kInvFreq, .first_position = 100'000'001}, row));
  EXPECT_NEAR(row[3], std::sin(1'000'000.01), 1e-7);
}

TEST(RopeTableTest, FactorsDivideFrequenciesAndScaleValues) {
  const std::array factors = {4.0, 2.0};
  Row row;
  ASSERT_OK(FillSingleRow({.inv_freq = kInvFreq,
                           .extension_factors = factors,
                           .attention_factor = 1.5,
                           .first_position = 8},
                          row));
  const std::array expected = {std::cos(2.0), std::cos(0.04), std::sin(2.0), std::sin(0.04)};
  for (int i = 0; i < 4; ++i) EXPECT_NEAR(row[i], 1.5 * expected[i], 1e-7);
}

TEST(RopeTableTest, EntriesDoNotDependOnFirstPosition) {
  std::vector<Row> rows(700);
  ASSERT_OK(FillRopeTable({.inv_freq = kInvFreq,
                           .first_position = 100,
                           .table = Tensor::Dense(rows.data(), DType::kFloat32, {}, {700, 4})}));
  for (int64_t i = 0; i < 700; ++i) {
    Row single_row;
    ASSERT_OK(FillSingleRow({.inv_freq = kInvFreq, .first_position = 100 + i}, single_row));
    EXPECT_EQ(rows[i], single_row);
    EXPECT_NEAR(single_row[0], std::cos(100 + i), 1e-7);
  }
}

TEST(RopeTableTest, InvalidArgumentsAreRejected) {
  const std::array one = {1.0};
  const std::array with_zero = {1.0, 0.0};
  Row row;
  EXPECT_TRUE(HasError(FillSingleRow({.inv_freq = one}, row), kInvalid, "fp32[rows, 2]"));
  EXPECT_TRUE(HasError(FillSingleRow({kInvFreq, one}, row), kInvalid, "has 1 entries; expected 2"));
  EXPECT_TRUE(HasError(FillSingleRow({kInvFreq, with_zero}, row), kInvalid, "extension factor 0"));
}

}  // namespace
}  // namespace kvkeep
