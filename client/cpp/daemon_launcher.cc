#include "client/cpp/daemon_launcher.h"

#include "kernels/base/status_macros.h"

namespace kvkeep::client {

DaemonLauncher::DaemonLauncher(PoolImpl& pool, uint64_t worker_id, WorkerMemory& memory)
    : client_(pool.client()), memory_(memory) {
  step_target_.set_pool(pool.info().id());
  step_target_.set_worker(worker_id);
}

absl::Status DaemonLauncher::BeginStep(const v1::Plan& plan, const PageOperations& /*operations*/,
                                       const Tensor& /*error_flag*/, Stream /*stream*/) {
  step_target_.set_step(plan.step());
  step_target_.set_number(0);
  has_page_operations_ = !(plan.copies().empty() && plan.moves().empty() && plan.zeroes().empty());
  return absl::OkStatus();
}

LaunchRequest& DaemonLauncher::GetOrCreateRequest() {
  if (!request_) {
    step_target_.set_number(step_target_.number() + 1);
    request_.emplace(step_target_);
  }
  return *request_;
}

template <typename Args>
absl::Status DaemonLauncher::QueueAppend(const Args& args, const AppendTarget& target) {
  KVKEEP_RETURN_IF_ERROR(Validate(args));
  v1::Operation& operation = GetOrCreateRequest().AddOperation(args);
  operation.set_layer(target.layer);
  operation.set_plain(target.skips_rope);
  // The marker can be set before the kernel runs, because a failed launch fails the step.
  memory_.arrays->SetMarker(target.layer, args.marker.value);
  return absl::OkStatus();
}

absl::Status DaemonLauncher::LaunchAppend(const RopeAppendArgs& args, const AppendTarget& target) {
  return QueueAppend(args, target);
}

absl::Status DaemonLauncher::LaunchAppend(const MlaRopeAppendArgs& args,
                                          const AppendTarget& target) {
  return QueueAppend(args, target);
}

absl::Status DaemonLauncher::FlushWork(Stream stream) {
  absl::Status status = GetOrCreateRequest().SendToDaemon(client_, stream, memory_.device.id());
  request_.reset();
  has_page_operations_ = false;
  return status;
}

bool DaemonLauncher::DiscardAppends() {
  const bool had_appends = request_.has_value();
  request_.reset();
  return had_appends;
}

}  // namespace kvkeep::client
