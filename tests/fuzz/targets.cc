#include "tests/fuzz/targets.h"

#include <algorithm>
#include <cmath>

#include "google/protobuf/util/json_util.h"
#include "kernels/base/status_macros.h"
#include "proto/cpp/conversions.h"
#include "server/cache/cache.h"
#include "server/model/model_report.h"
#include "server/state/proto_conversions.h"
#include "tests/fuzz/corruption.h"
#include "tests/fuzz/mutator.h"
#include "tests/fuzz/script_runner.h"
#include "tests/fuzz/seeds.h"

namespace kvkeep::fuzz {
namespace {

using google::protobuf::Message;

// Checks that the cache accepts every spec that parses, and that its cos/sin tables are finite.
absl::Status RunConfigInput(const ConfigInput& input, RejectionList& rejections) {
  v1::PoolSpec wire = input.spec();
  if (input.has_json()) {
    wire.clear_config();
    if (!google::protobuf::util::MessageToJsonString(input.json(), wire.mutable_config()).ok())
      return absl::OkStatus();
  }
  const absl::StatusOr<PoolSpec> pool = ParsePoolSpec(wire, int64_t{80} << 30);
  if (!CheckStatusAccepted(pool.status(), rejections)) return absl::OkStatus();
  KVKEEP_RETURN_IF_ERROR(CheckCacheOptions(pool->cache));
  if (pool->geometry.bytes() < int64_t{1} << 50)
    KVKEEP_RETURN_IF_ERROR(ToPoolGeometry(ToProto(*pool)).status());
  if (const auto model = ParseModelConfig(wire.config()); model.ok()) {
    if (FormatModelAsJson(*model).empty() || FormatModelAsText(*model).empty())
      return Internal("the model report is empty");
  }
  if (pool->geometry.table_bytes() > 64 << 10) return absl::OkStatus();
  std::vector<float> rows(pool->geometry.table_bytes() / sizeof(float));
  for (int table = 0; table < pool->geometry.table_count; ++table) {
    if (!CheckStatusAccepted(FillPoolRopeTable(*pool, table, absl::MakeSpan(rows)), rejections))
      break;
    if (!std::ranges::all_of(rows, [](float value) { return std::isfinite(value); })) {
      return Internal("cos/sin table %d is not finite", table);
    }
  }
  return absl::OkStatus();
}

absl::Status RunLaunchInput(const LaunchInput& input, RejectionList& rejections) {
  RunLaunch(input, rejections);
  return absl::OkStatus();
}

template <bool kAllowCorruption>
absl::Status RunScriptInput(const Script& script, RejectionList& rejections) {
  return RunScript(script, kAllowCorruption, rejections);
}

template <auto kRun, typename Seed>
Target BuildTarget(const std::vector<Seed>& seeds, std::vector<std::string> dictionary) {
  Target target = {{}, std::move(dictionary), [](const Message& input, RejectionList& rejections) {
                     return kRun(static_cast<const Seed&>(input), rejections);
                   }};
  for (const Seed& seed : seeds) target.seeds.push_back(std::make_unique<Seed>(seed));
  return target;
}

}  // namespace

void Target::MutateInput(Message& input, std::minstd_rand& random) const {
  const Message& donor = *seeds[random() % seeds.size()];
  Action::Corruption* corruption = nullptr;
  if (corrupts_state && random() % 4 != 0) {
    auto& actions = *static_cast<Script&>(input).mutable_actions();
    const auto restart = std::ranges::find_if(actions, &Action::has_restart);
    if (restart != actions.end()) corruption = restart->mutable_restart();
  }
  if (corruption != nullptr && random() % 2 == 0) return GenerateRandomPatches(*corruption, random);
  fuzz::MutateMessage(corruption != nullptr ? *corruption : input, donor, dictionary, random);
}

Target CreateTarget(const std::string& name) {
  if (name == "config")
    return BuildTarget<RunConfigInput>(CreateConfigSeeds(), CreateConfigDictionary());
  if (name == "launch")
    return BuildTarget<RunLaunchInput>(CreateLaunchSeeds(), CreateRequestDictionary());
  if (name == "requests")
    return BuildTarget<RunScriptInput<false>>(CreateRequestSeeds(), CreateRequestDictionary());
  Target recovery =
      BuildTarget<RunScriptInput<true>>(CreateRecoverySeeds(), CreateRequestDictionary());
  recovery.corrupts_state = true;
  return recovery;
}

}  // namespace kvkeep::fuzz
