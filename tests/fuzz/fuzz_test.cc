// Runs the fuzz targets in a build without libFuzzer.
#include "tests/fuzz/targets.h"
#include "tests/support/status_testing.h"

namespace kvkeep::fuzz {
namespace {

using FuzzTest = testing::TestWithParam<const char*>;

// A rejected seed would exercise only input validation.
TEST_P(FuzzTest, AcceptsAllSeeds) {
  const Target target = CreateTarget(GetParam());
  for (const Input& seed : target.seeds) {
    std::vector<std::string> rejections;
    EXPECT_OK(target.run(*seed, rejections));
    EXPECT_THAT(rejections, testing::IsEmpty()) << seed->ShortDebugString().substr(0, 300);
  }
}

TEST_P(FuzzTest, MutatedSeedsViolateNoInvariant) {
  const Target target = CreateTarget(GetParam());
  std::vector<std::string> rejections;
  for (size_t iteration = 0; iteration < 300; ++iteration) {
    const Input& seed = target.seeds[iteration % target.seeds.size()];
    const Input input(seed->New());
    input->CopyFrom(*seed);
    std::minstd_rand random(iteration + 1);
    random.discard(2);  // The generator's first values are small for a small seed.
    target.MutateInput(*input, random);
    ASSERT_TRUE(target.run(*input, rejections).ok()) << input->ShortDebugString();
  }
  EXPECT_THAT(rejections, testing::Not(testing::IsEmpty()));
}

INSTANTIATE_TEST_SUITE_P(Targets, FuzzTest, testing::ValuesIn(kTargetNames),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace kvkeep::fuzz
