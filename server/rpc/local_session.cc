#include "server/rpc/local_session.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <vector>

#include "absl/time/clock.h"
#include "proto/cpp/conversions.h"
#include "proto/cpp/local_socket.h"
#include "server/registry/for_each_pool.h"

namespace kvkeep {
namespace {

constexpr int kRetirePollMs = 100;

class LocalSession {
 public:
  LocalSession(LocalConnection connection, PoolRegistry& pools, ClientRegistry& clients)
      : socket_(std::move(connection.socket)),
        process_(std::move(connection.process)),
        client_(std::move(connection.client)),
        pools_(pools),
        clients_(clients),
        store_(*pools.dependencies().store) {}

  void RunSession() {
    // The previous server may have exited with a request in flight, so an empty response instructs
    // the client to resend the request. If the send fails because the socket buffer is full, an
    // empty response is already queued.
    if (client_ != nullptr) SendPacket(socket_, v1::LocalResponse()).IgnoreError();
    Event event;
    while ((event = WaitForEvent(/*timeout_ms=*/-1)) == Event::kSocketReady && ServeRequest()) {
    }
    // A closed socket does not prove that the process has exited; it may still be writing pages.
    if (client_ != nullptr) CloseClient(/*process_exited=*/event == Event::kProcessExited);
  }

 private:
  // The values are indices into the poll set of WaitForEvent.
  enum class Event : uint8_t { kProcessExited, kSocketReady, kTimeout };

  // A worker that is attached but not yet activated. It does not survive a server restart.
  struct PendingWorker {
    uint64_t pool_id = 0;
    std::unique_ptr<PlanRingWriter> ring_writer;
  };

  struct Reply {
    v1::LocalResponse message;
    std::vector<Fd> descriptors;
  };

  Event WaitForEvent(int timeout_ms) const {
    std::array<pollfd, 2> poll_fds = {{{process_.get(), POLLIN}, {socket_.get(), POLLIN}}};
    TEMP_FAILURE_RETRY(poll(poll_fds.data(), poll_fds.size(), timeout_ms));
    size_t ready_index = 0;
    while (ready_index < poll_fds.size() && poll_fds[ready_index].revents == 0) ++ready_index;
    return static_cast<Event>(ready_index);
  }

  // Closes the client, and waits until its workers have finished their steps or its process exits.
  void CloseClient(bool process_exited) {
    std::atomic<bool> all_workers_removed = true;
    const auto retire_workers = [&](Pool& pool) {
      for (const uint64_t worker : pool.workers().ListWorkerIds(client_->id)) {
        if (!pool.workers().RetireWorker(worker, process_exited)) all_workers_removed = false;
      }
    };
    clients_.CloseClient(*client_, retire_workers);
    shutdown(socket_.get(), SHUT_RDWR);  // A closing client waits for this shutdown.
    socket_ = Fd();
    while (!all_workers_removed.exchange(true)) {
      if (process_exited) absl::SleepFor(absl::Milliseconds(kRetirePollMs));
      process_exited = WaitForEvent(kRetirePollMs) == Event::kProcessExited;
      ForEachPool(clients_.ListUsedPools(*client_), retire_workers);
    }
    store_.RemoveEntry(client_->GetEntryName());
  }

  // Receives one request and sends its response. Returns false if the connection has failed.
  bool ServeRequest() {
    v1::LocalRequest request;
    absl::StatusOr<std::vector<Fd>> descriptors = ReceivePacket(socket_, request);
    if (!descriptors.ok()) return false;
    // Ignore a duplicate request: a client resends after an empty response, even if this server
    // received the original request.
    if (request.number() == std::exchange(last_request_number_, request.number())) return true;
    Reply reply;
    reply.message.set_number(request.number());
    const absl::Status status = HandleRequest(request, *descriptors, reply);
    reply.message.set_code(static_cast<int>(status.code()));
    reply.message.set_message(TruncateStatusMessage(status));
    if (!status.ok()) reply.descriptors.clear();
    return SendPacket(socket_, reply.message, GetRawFds(reply.descriptors)).ok();
  }

  absl::Status HandleRequest(const v1::LocalRequest& request, std::vector<Fd>& descriptors,
                             Reply& reply) {
    if (!request.has_hello() && client_ == nullptr) {
      return absl::FailedPreconditionError(
          "the first LocalRequest of a connection must set `hello`");
    }
    switch (request.kind_case()) {
      case v1::LocalRequest::kHello:
        return HandleHello(request.hello(), descriptors, reply);
      case v1::LocalRequest::kAttach:
        return HandleAttach(request.attach(), reply);
      case v1::LocalRequest::kActivate:
        return HandleActivate(request.activate());
      case v1::LocalRequest::kDetach:
        return HandleDetach(request.detach().worker());
      case v1::LocalRequest::kCreateBuffer:
        return HandleCreateBuffer(request.create_buffer(), reply);
      case v1::LocalRequest::kFreeBuffer:
        client_->memory.FreeBuffer(request.free_buffer().buffer());
        if (!request.free_buffer().transient()) {
          store_.RemoveEntry(client_->GetBufferEntryName(request.free_buffer().buffer()));
        }
        return absl::OkStatus();
      case v1::LocalRequest::kRemap: {
        KVKEEP_ASSIGN_OR_RETURN(const auto pool, pools_.FindPool(request.remap().pool()));
        return pool->memory().ExportShardMemory(request.remap().shard(), reply.message,
                                                reply.descriptors);
      }
      case v1::LocalRequest::kLaunchTickets: {
        KVKEEP_ASSIGN_OR_RETURN(reply.descriptors.emplace_back(),
                                clients_.CreateLaunchTickets(*client_));
        return absl::OkStatus();
      }
      case v1::LocalRequest::kTakeoverTable: {
        KVKEEP_ASSIGN_OR_RETURN(const auto pool, pools_.FindPool(request.takeover_table().pool()));
        return pool->ExportTakeoverTable(client_->id, reply.descriptors);
      }
      case v1::LocalRequest::KIND_NOT_SET:
        break;
    }
    return absl::InvalidArgumentError("LocalRequest.kind is unset, or unknown to this daemon");
  }

  absl::Status HandleHello(const v1::HelloRequest& hello, std::vector<Fd>& descriptors,
                           Reply& reply) {
    if (hello.ring_version() != PlanRing::kVersion) {
      return FailedPrecondition("the client's plan ring is version %d, and the daemon's is %d",
                                hello.ring_version(), PlanRing::kVersion);
    }
    if (descriptors.size() != 1)
      return InvalidArgument("a HelloRequest must carry 1 descriptor (a pidfd), not %d",
                             descriptors.size());
    if (client_ == nullptr) {
      KVKEEP_ASSIGN_OR_RETURN(client_, clients_.OpenLocalClient(socket_, descriptors[0]));
      process_ = std::move(descriptors[0]);
    }
    reply.message.set_client(static_cast<uint64_t>(client_->id));
    return absl::OkStatus();
  }

  absl::Status HandleAttach(const v1::AttachRequest& attach, Reply& reply) {
    constexpr size_t kMaxPendingWorkers = 64;
    if (pending_workers_.size() >= kMaxPendingWorkers) {
      return ResourceExhausted(
          "the client has reached the limit of %d concurrent worker attachments",
          kMaxPendingWorkers);
    }
    KVKEEP_ASSIGN_OR_RETURN(const auto pool, pools_.FindPool(attach.pool()));
    if (pool->info().elastic() && !attach.follows_resizes()) {
      return FailedPrecondition(
          "pool %s is elastic, but AttachRequest.follows_resizes is unset; upgrade to a newer "
          "client library",
          pool->info().name());
    }
    KVKEEP_ASSIGN_OR_RETURN(auto ring_writer,
                            PlanRingWriter::Create(pool->info(), attach.worker()));
    const v1::WorkerInfo& info = *reply.message.mutable_worker() = ring_writer->info();
    reply.message.set_ring_bytes(ring_writer->ring_bytes());
    KVKEEP_ASSIGN_OR_RETURN(reply.descriptors.emplace_back(), ring_writer->OpenRingForWorker());
    KVKEEP_RETURN_IF_ERROR(
        pool->memory().ExportShardMemory(info.shard(), reply.message, reply.descriptors));
    pending_workers_[info.id()] = {attach.pool(), std::move(ring_writer)};
    return absl::OkStatus();
  }

  absl::Status HandleActivate(const v1::ActivateRequest& request) {
    const uint64_t id = request.worker();
    if (auto pending = pending_workers_.extract(id)) {
      pending.mapped().ring_writer->SetUsesMps(request.uses_mps());
      KVKEEP_ASSIGN_OR_RETURN(const auto pool, pools_.FindPool(pending.mapped().pool_id));
      client_->MarkPoolUsed(pool->info().id());
      KVKEEP_RETURN_IF_ERROR(
          pool->workers().AddWorker(client_->id, std::move(pending.mapped().ring_writer)));
      worker_pools_[id] = pool;
      return absl::OkStatus();
    }
    if (FindWorkerPool(id) != nullptr) return absl::OkStatus();
    return Aborted("worker %d was attached to a server that has since exited", id);
  }

  absl::Status HandleDetach(uint64_t id) {
    if (pending_workers_.erase(id) > 0) return absl::OkStatus();
    if (const auto pool = FindWorkerPool(id))
      pool->workers().RetireWorker(id, /*has_process_exited=*/false);
    worker_pools_.erase(id);
    return absl::OkStatus();
  }

  absl::Status HandleCreateBuffer(const v1::CreateBufferRequest& request, Reply& reply) {
    if (request.bytes() < 1)
      return InvalidArgument("a buffer must have at least 1 byte, not %d bytes", request.bytes());
    if (client_->memory.HasBuffer(request.buffer())) {
      return Aborted("buffer %d was created by a server that has since exited", request.buffer());
    }
    KVKEEP_ASSIGN_OR_RETURN(DeviceExecutor* const executor, pools_.FindExecutor(request.device()));
    KVKEEP_ASSIGN_OR_RETURN(SharedMemory buffer, SharedMemory::Create(*executor, request.bytes()));
    KVKEEP_RETURN_IF_ERROR(buffer.ExportDescriptors(reply.message, reply.descriptors));
    const std::string name = client_->GetBufferEntryName(request.buffer());
    if (!request.transient()) KVKEEP_RETURN_IF_ERROR(buffer.PersistDescriptors(store_, name));
    absl::Status status = client_->memory.AddBuffer(request.buffer(), std::move(buffer.mapping),
                                                    executor->device().id());
    if (!status.ok() && !request.transient()) store_.RemoveEntry(name);
    return status;
  }

  // Returns the pool of this client's worker `id`, or null. The search takes each pool's lock, so
  // it is done only for a worker that an earlier server activated.
  std::shared_ptr<Pool> FindWorkerPool(uint64_t id) const {
    const auto cached_pool = worker_pools_.find(id);
    for (const auto& pool : cached_pool == worker_pools_.end()
                                ? clients_.ListUsedPools(*client_)
                                : std::vector{cached_pool->second.lock()}) {
      if (pool != nullptr && std::ranges::contains(pool->workers().ListWorkerIds(client_->id), id))
        return pool;
    }
    return nullptr;
  }

  Fd socket_;
  Fd process_;
  std::shared_ptr<RegisteredClient> client_;
  PoolRegistry& pools_;
  ClientRegistry& clients_;
  Store& store_;
  uint64_t last_request_number_ = 0;
  std::map<uint64_t, PendingWorker> pending_workers_;
  // Maps the id of each worker that this server activated to its pool.
  std::map<uint64_t, std::weak_ptr<Pool>> worker_pools_;
};

}  // namespace

void ServeLocalSession(LocalConnection connection, PoolRegistry& pools, ClientRegistry& clients) {
  LocalSession(std::move(connection), pools, clients).RunSession();
}

}  // namespace kvkeep
