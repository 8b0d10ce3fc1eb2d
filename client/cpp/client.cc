#include "client/cpp/client.h"

#include "absl/time/clock.h"
#include "client/cpp/client_impl.h"
#include "client/cpp/launch_request.h"
#include "client/cpp/pool_impl.h"
#include "kernels/base/random_id.h"
#include "kernels/base/status_macros.h"

namespace kvkeep::client {
namespace {

template <typename Args>
absl::Status LaunchWithoutStep(ClientImpl& client, const Args& args, Stream stream) {
  KVKEEP_RETURN_IF_ERROR(client.connection->CheckLocalConnection());
  KVKEEP_RETURN_IF_ERROR(Validate(args));
  LaunchRequest request;
  request.AddOperation(args);
  return request.SendToDaemon(client, stream);
}

std::vector<std::shared_ptr<PoolImpl>> ListOpenPools(ClientImpl& client) {
  std::vector<std::shared_ptr<PoolImpl>> pools;
  const absl::MutexLock lock(&client.pools_mutex);
  for (const auto& [id, pool] : client.pools) pools.push_back(pool);
  return pools;
}

void InvalidateAllLengths(ClientImpl& client) {
  for (const auto& pool : ListOpenPools(client)) pool->InvalidateLengths();
}

}  // namespace

absl::StatusOr<Client> Client::Connect(const std::string& runtime_dir) {
  return Connect(ConnectOptions{.runtime_dir = runtime_dir});
}

absl::StatusOr<Client> Client::Connect(const ConnectOptions& options) {
  auto impl = std::make_shared<ClientImpl>();
  KVKEEP_ASSIGN_OR_RETURN(impl->connection, Connection::Open(options));
  impl->launches = std::make_unique<LaunchChannel>(*impl->connection);
  impl->buffers = std::make_shared<BufferRegistry>(impl->connection);
  impl->last_sequence_id = GenerateRandomId();
  return Client(std::move(impl));
}

void Client::Close() const {
  // In a forked child, a thread of the parent may have held the mutexes.
  if (impl_->connection->is_in_forked_child()) return;
  impl_->connection->CloseClient();
  for (const auto& pool : ListOpenPools(*impl_)) {
    pool->InvalidateLengths();
    if (pool->info().opaque()) pool->DetachUnusedWorkers();
  }
}

absl::StatusOr<v1::GetStatusResponse> Client::Status() const {
  return impl_->connection->CallRpc(kGetStatusRpc, {});
}

absl::StatusOr<std::vector<v1::PoolStatus>> Client::ListPools() const {
  KVKEEP_ASSIGN_OR_RETURN(const auto response, impl_->connection->CallRpc(kListPoolsRpc, {}));
  return std::vector(response.pools().begin(), response.pools().end());
}

absl::StatusOr<Pool> Client::CreatePool(const std::string& name, v1::PoolSpec spec) const {
  v1::CreatePoolRequest request;
  request.set_name(name);
  request.set_id(GenerateRandomId());
  *request.mutable_spec() = std::move(spec);
  KVKEEP_ASSIGN_OR_RETURN(const auto response, impl_->connection->CallRpc(kCreatePoolRpc, request));
  return MakePoolHandle(response.pool().info());
}

absl::StatusOr<Pool> Client::OpenPool(const std::string& name) const {
  v1::GetPoolRequest request;
  request.set_name(name);
  KVKEEP_ASSIGN_OR_RETURN(const auto response, impl_->connection->CallRpc(kGetPoolRpc, request));
  return MakePoolHandle(response.pool().info());
}

absl::StatusOr<Pool> Client::MakePoolHandle(v1::PoolInfo info) const {
  // A credential with the observer role may describe a pool, but cannot open a client.
  const absl::StatusOr<uint64_t> client_id = impl_->connection->GetOrOpenClient();
  if (!impl_->connection->remote() || !absl::IsPermissionDenied(client_id.status())) {
    KVKEEP_RETURN_IF_ERROR(client_id.status());
  }
  const absl::MutexLock lock(&impl_->pools_mutex);
  absl::erase_if(impl_->pools, [](const auto& entry) {
    return entry.second.use_count() == 1 && !entry.second->sender().has_deferred_work();
  });
  std::shared_ptr<PoolImpl>& pool = impl_->pools[info.id()];
  if (pool == nullptr) {
    pool = std::make_shared<PoolImpl>(*impl_, client_id.value_or(0), std::move(info));
  }
  // The deleter's captures keep both the pool and its client alive.
  return Pool({pool.get(), [client = impl_, owner = pool](PoolImpl*) {}});
}

absl::Status Client::DeletePool(const std::string& name, bool force) const {
  // Release the sequences that have no handle first, so that the daemon does not report the pool as
  // in use.
  for (const auto& pool : ListOpenPools(*impl_)) {
    if (!force && pool->info().name() == name)
      KVKEEP_RETURN_IF_ERROR(pool->sender().FlushDeferredWork());
  }
  v1::DeletePoolRequest request;
  request.set_name(name);
  request.set_force(force);
  absl::Status status = impl_->connection->CallRpc(kDeletePoolRpc, request).status();
  InvalidateAllLengths(*impl_);
  for (int attempt = 2; absl::IsUnavailable(status) && attempt <= kMaxAttempts; ++attempt) {
    status = impl_->connection->CallRpc(kDeletePoolRpc, request).status();
    // The previous server deleted the pool, and exited before it responded.
    if (absl::IsNotFound(status)) return absl::OkStatus();
  }
  return status;
}

absl::StatusOr<v1::GetStatusResponse> Client::Restart() const {
  KVKEEP_ASSIGN_OR_RETURN(const v1::GetStatusResponse old_status, Status());
  const absl::Status restart_status = impl_->connection->CallRpc(kRestartRpc, {}).status();
  if (!absl::IsUnavailable(restart_status)) KVKEEP_RETURN_IF_ERROR(restart_status);
  absl::StatusOr<v1::GetStatusResponse> new_status;
  const absl::Duration timeout = impl_->connection->timeout();
  const absl::Status wait_status = Deadline(timeout).WaitUntil([&](absl::Duration) {
    new_status = Status();
    if (!new_status.ok() || new_status->restarts() != old_status.restarts()) return true;
    absl::SleepFor(absl::Milliseconds(5));
    return false;
  });
  if (absl::IsDeadlineExceeded(wait_status)) {
    return DeadlineExceeded("restart timed out after %s: server pid %d is still running",
                            absl::FormatDuration(timeout), old_status.server_pid());
  }
  KVKEEP_RETURN_IF_ERROR(wait_status);
  return new_status;
}

absl::StatusOr<v1::GetActivityResponse> Client::GetActivity() const {
  return impl_->connection->CallRpc(kGetActivityRpc, {});
}

absl::StatusOr<v1::ListClientsResponse> Client::ListClients(
    const v1::ListClientsRequest& request) const {
  return impl_->connection->CallRpc(kListClientsRpc, request);
}

absl::StatusOr<v1::ListSequencesResponse> Client::ListSequences(
    const v1::ListSequencesRequest& request) const {
  return impl_->connection->CallRpc(kListSequencesRpc, request);
}

absl::StatusOr<v1::ListPinsResponse> Client::ListPins(const v1::ListPinsRequest& request) const {
  return impl_->connection->CallRpc(kListPinsRpc, request);
}

absl::Status Client::ReleaseClient(const std::string& name) const {
  v1::ReleaseClientRequest request;
  request.set_name(name);
  return impl_->connection->CallRpc(kReleaseClientRpc, request).status();
}

absl::StatusOr<int64_t> Client::ReleaseSequences(const v1::SequenceFilter& filter) const {
  v1::ReleaseSequencesRequest request;
  *request.mutable_filter() = filter;
  KVKEEP_ASSIGN_OR_RETURN(const auto response,
                          impl_->connection->CallRpc(kReleaseSequencesRpc, request));
  InvalidateAllLengths(*impl_);
  return response.released();
}

absl::StatusOr<Array> Client::CreateBuffer(DType dtype, absl::Span<const int64_t> shape) const {
  KVKEEP_RETURN_IF_ERROR(impl_->connection->CheckLocalConnection());
  return impl_->buffers->CreateBuffer(/*device_name=*/"", dtype, shape);
}

absl::Status Client::Launch(const RopeAppendArgs& args, Stream stream) const {
  return LaunchWithoutStep(*impl_, args, stream);
}

absl::Status Client::Launch(const MlaRopeAppendArgs& args, Stream stream) const {
  return LaunchWithoutStep(*impl_, args, stream);
}

absl::Status Client::Launch(const CopyBlocksArgs& args, Stream stream) const {
  return LaunchWithoutStep(*impl_, args, stream);
}

}  // namespace kvkeep::client
