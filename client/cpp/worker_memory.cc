#include "client/cpp/worker_memory.h"

#include "client/cpp/bound_workers.h"
#include "proto/cpp/conversions.h"

namespace kvkeep::client {
namespace {

absl::StatusOr<std::shared_ptr<WorkerMemory>> MapAndActivateWorker(
    PoolImpl& pool, const v1::LocalResponse& response, absl::Span<Fd> descriptors,
    const WorkerOptions& options) {
  KVKEEP_ASSIGN_OR_RETURN(Device* const device, Device::OpenByUniqueName(response.device()));
  KVKEEP_ASSIGN_OR_RETURN(PoolGeometry geometry, ToPoolGeometry(pool.info()));
  KVKEEP_ASSIGN_OR_RETURN(const ShardChunks chunks,
                          ShardChunks::TakeFromResponse(response, descriptors.subspan(1)));
  KVKEEP_ASSIGN_OR_RETURN(auto mapping, ShardMapping::Create(*device, geometry, response, chunks));
  std::shared_ptr<void> registration =
      pool.client().buffers->RegisterPoolMapping(mapping->address_range());
  PoolView view(std::move(geometry), mapping->base(), device->id());
  KVKEEP_ASSIGN_OR_RETURN(PlanReader reader,
                          PlanReader::Create(*device, descriptors[0], response.ring_bytes()));
  std::unique_ptr<PlanArrays> arrays;
  if (!pool.info().opaque()) {
    KVKEEP_ASSIGN_OR_RETURN(arrays,
                            PlanArrays::Create(*device, pool.info(), response.worker(), options));
  }
  reader.ring().applied_mapping_version = response.versions().version();

  // The activation proves that the lock was taken before any takeover began.
  Fd takeover_lock;
  if (pool.info().opaque()) {
    KVKEEP_ASSIGN_OR_RETURN(std::vector<Fd> takeover_descriptors, FetchTakeoverDescriptors(pool));
    takeover_lock = std::move(takeover_descriptors[0]);
    KVKEEP_RETURN_IF_ERROR(TakeoverTable::LockWorker(takeover_lock, response.worker().id()));
  }
  v1::LocalRequest activate_request;
  activate_request.mutable_activate()->set_worker(response.worker().id());
  activate_request.mutable_activate()->set_uses_mps(device->uses_mps());
  v1::LocalResponse activate_response;
  KVKEEP_RETURN_IF_ERROR(
      pool.connection().SendLocalRequest(activate_request, activate_response).status());
  return std::make_shared<WorkerMemory>(
      WorkerMemory{*device, std::move(mapping), std::move(registration), std::move(view),
                   std::move(reader), std::move(arrays), std::move(takeover_lock)});
}

}  // namespace

absl::StatusOr<std::shared_ptr<WorkerMemory>> AttachWorkerMemory(PoolImpl& pool,
                                                                 const WorkerOptions& options,
                                                                 v1::WorkerInfo& info) {
  v1::LocalRequest request;
  request.mutable_attach()->set_pool(pool.info().id());
  request.mutable_attach()->set_follows_resizes(true);
  v1::WorkerInfo& requested = *request.mutable_attach()->mutable_worker();
  requested.set_shard(options.shard);
  requested.set_launch(options.daemon_launches ? v1::LAUNCH_DAEMON : v1::LAUNCH_WORKER);
  requested.set_max_sequences(options.max_sequences);
  requested.set_max_step_tokens(options.max_step_tokens);
  requested.set_max_table_pages(options.max_table_pages);
  requested.set_skip_zeroing(!options.zero_rows);
  v1::LocalResponse response;
  absl::StatusOr<std::vector<Fd>> descriptors =
      pool.connection().SendLocalRequest(request, response);
  info = response.worker();
  auto memory = descriptors.ok()
                    ? MapAndActivateWorker(pool, response, absl::MakeSpan(*descriptors), options)
                    : absl::StatusOr<std::shared_ptr<WorkerMemory>>(descriptors.status());
  if (memory.ok()) return memory;
  if (info.id() != 0) SendDetachRequest(pool, info.id()).IgnoreError();
  return AnnotateStatus(memory.status(), "cannot attach to pool " + pool.info().name());
}

absl::Status SendDetachRequest(PoolImpl& pool, uint64_t worker_id) {
  v1::LocalRequest request;
  request.mutable_detach()->set_worker(worker_id);
  v1::LocalResponse response;
  return pool.connection().SendLocalRequest(request, response).status();
}

}  // namespace kvkeep::client
