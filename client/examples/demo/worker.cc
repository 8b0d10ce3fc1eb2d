#include <vector>

#include "client/examples/demo/forward.h"
#include "client/examples/demo/roles.h"
#include "kernels/base/status_macros.h"

namespace kvkeep::demo {
namespace {

std::vector<Token> ListStepTokens(const client::Step& step) {
  std::vector<Token> tokens;
  for (size_t i = 0; i < step.sequences().size(); ++i) {
    for (int32_t position = step.lengths()[i] - step.counts()[i]; position < step.lengths()[i];
         ++position) {
      tokens.push_back({step.sequences()[i], position});
    }
  }
  return tokens;
}

}  // namespace

absl::Status RunWorker(const std::string& runtime_dir, const Model& model, bool daemon_launches) {
  KVKEEP_ASSIGN_OR_RETURN(const client::Client daemon, client::Client::Connect(runtime_dir));
  KVKEEP_ASSIGN_OR_RETURN(const client::Pool pool, daemon.OpenPool(model.pool));
  KVKEEP_ASSIGN_OR_RETURN(const auto worker,
                          client::Worker::Attach(pool, {.daemon_launches = daemon_launches}));
  absl::PrintF("%d\n", worker->info().id());

  for (int step_index = 0; step_index < kStepCount; ++step_index) {
    KVKEEP_ASSIGN_OR_RETURN(const std::optional<client::Step> step,
                            worker->NextStep(absl::Minutes(1)));
    if (!step) return absl::DeadlineExceededError("the scheduler sent no step within 1 minute");
    KVKEEP_RETURN_IF_ERROR(
        RunForwardPass(model, pool.info(), *worker, *step, ListStepTokens(*step)));
  }
  return worker->Detach();
}

}  // namespace kvkeep::demo
