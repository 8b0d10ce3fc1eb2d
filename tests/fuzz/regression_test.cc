// Regression tests for bugs that the fuzzers found.
#include <algorithm>

#include "server/state/pool_state.h"
#include "tests/fuzz/script_runner.h"
#include "tests/fuzz/seeds.h"
#include "tests/support/status_testing.h"

namespace kvkeep::fuzz {
namespace {

TEST(FuzzRegressionTest, RejectsSnapshotWhoseStateLacksStepOfItsCache) {
  const PoolStateOptions options = {"p", {.capacity_pages = 4, .page_tokens = 4, .max_tokens = 16}};
  PoolState state(options);
  v1::Record record;
  record.mutable_order()->mutable_admit()->mutable_prompt()->set_scope("s");
  ASSERT_OK(state.ReplayRecord(record));
  record.mutable_begin_write()->set_tokens(1);
  ASSERT_OK(state.ReplayRecord(record));
  EXPECT_OK(PoolState::LoadSnapshot(options, state.SaveSnapshot()));

  std::string bytes(sizeof(uint64_t), '\0');  // The length of an empty serialized state.
  state.cache().SaveSnapshot(bytes);
  EXPECT_TRUE(absl::IsDataLoss(PoolState::LoadSnapshot(options, bytes).status()));
}

// Runs `script` with each of the first `byte_count` bytes of one keeper entry overwritten in turn.
void CorruptEachByte(Script script, uint32_t entry_index, int byte_count,
                     RejectionList& rejections) {
  auto& actions = *script.mutable_actions();
  Action::Corruption& corruption =
      *std::ranges::find_if(actions, &Action::has_restart)->mutable_restart();
  corruption.Clear();
  corruption.set_entry(entry_index);
  Patch& patch = *corruption.add_value();
  for (int offset = 0; offset < byte_count; ++offset) {
    for (const int value : {0, 100}) {
      patch.set_offset(offset);
      patch.set_value(value);
      ASSERT_OK(RunScript(script, /*allow_corruption=*/true, rejections));
    }
  }
}

TEST(FuzzRegressionTest, RecoverySurvivesAnyCorruptByteInPoolDescriptor) {
  RejectionList rejections;
  CorruptEachByte(CreateRecoverySeeds()[0], /*entry_index=*/0, 128, rejections);
  EXPECT_THAT(rejections,
              testing::Contains(testing::HasSubstr("size or layer index out of range")));
  EXPECT_THAT(rejections, testing::Contains(testing::HasSubstr("inconsistent stored geometry")));
}

TEST(FuzzRegressionTest, RecoverySurvivesAnyCorruptByteInElasticPoolEntries) {
  const std::vector<Script> seeds = CreateRecoverySeeds();
  const Script& elastic =
      *std::ranges::find_if(seeds, [](const Script& seed) { return seed.spec().has_max_pages(); });
  RejectionList rejections;
  for (uint32_t entry = 0; entry < 6; ++entry) {
    CorruptEachByte(elastic, entry, entry == 0 ? 256 : 40, rejections);
  }
  EXPECT_THAT(rejections,
              testing::Contains(testing::HasSubstr("stored capacity does not match its memory")));
  EXPECT_THAT(rejections,
              testing::Contains(testing::HasSubstr("pool/1/shard/0 has an invalid chunk list")));
}

}  // namespace
}  // namespace kvkeep::fuzz
