// A keeper and a succession of servers in one process, with crashes at chosen write points. A write
// point precedes each write to state that outlives a server (see RunWritePointHook).
//
// A crash copies everything that the keeper holds at that instant. The crashed server runs to the
// end of its call on memory that is then discarded, and the next server recovers from the copy.
#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "proto/cpp/plan_ring.h"
#include "server/registry/pool_registry.h"
#include "tests/simulation/memory_store.h"

namespace kvkeep {

// A worker's mapping of its plan ring.
struct WorkerRing {
  PlanRing* operator->() const { return mapping.as<PlanRing>(); }
  std::string ReadPlanBytes(uint32_t plan_number) const;

  DeviceResource mapping;
};

// Has at most one pool. Not thread-safe, and only one instance may be in use at a time.
class SimulatedDaemon {
 public:
  static constexpr uint64_t kPoolId = 7;
  static constexpr char kPoolName[] = "sim";
  static constexpr int kPageCount = 16;
  static constexpr int kPageTokens = 4;

  struct Options {
    StoreImage image;  // The keeper's initial entries.
    int64_t segment_bytes = 1;
    std::launch compaction_policy = std::launch::deferred;
    // If false, crashes simulate external kills, which recovery does not count against a pool.
    bool counts_crashes = true;
    PeerDirectory* peers = nullptr;
  };

  explicit SimulatedDaemon(const Options& options);
  ~SimulatedDaemon();

  // Write points are numbered from 0, across all servers and their recoveries.
  int write_point_count() const { return write_point_count_; }
  void ScheduleCrash(int write_point) { crash_points_.insert(write_point); }
  int crash_count() const { return crash_count_; }
  // The number of write points in the recovery from the first crash.
  int first_recovery_point_count() const { return first_recovery_point_count_; }

  // Runs `call`. Returns false if the server crashed during it; a new server has then recovered.
  bool TryCall(absl::FunctionRef<void()> call);
  // Repeats `call` until the server does not crash during it.
  void RetryCall(absl::FunctionRef<void()> call);
  // Replaces the server between calls. With `is_upgrade`, the old server writes a checkpoint first.
  void RestartServer(bool is_upgrade);
  // Called before each recovery, with the rings in the state that the previous server left.
  std::function<void()> before_recovery = [] {};

  // Returns the request for the simulated pool, with `overrides` merged into its spec.
  static v1::CreatePoolRequest MakePoolRequest(int shard_count, const v1::PoolSpec& overrides);
  // CreatePool, SendRequest, AttachWorker and ListWorkerIds retry after a crash, as the client
  // library does.
  void CreatePool(int shard_count, const v1::PoolSpec& overrides = {});
  v1::ScheduleResponse SendRequest(const v1::ScheduleRequest& request);
  // Returns the id of the new worker, whose ring it maps.
  uint64_t AttachWorker(ClientId owner, int shard, v1::Launch launch_mode);
  std::vector<uint64_t> ListWorkerIds(ClientId owner);

  PoolRegistry& pools() { return *pools_; }
  // Aborts the process if the pool does not exist.
  Pool& GetPool();
  MemoryStore& store() { return *store_; }
  void MapRing(uint64_t worker_id);
  const WorkerRing& GetRing(uint64_t worker_id) const { return rings_.at(worker_id); }
  // Returns the warnings that the servers have logged.
  static std::vector<std::string>& GetWarnings();

 private:
  void OnWritePoint();
  // Starts servers on `image` until one completes its recovery.
  void RecoverFromImage(StoreImage image);

  Options options_;
  std::unique_ptr<DeviceExecutor> executor_;
  std::unique_ptr<MemoryStore> store_;
  std::unique_ptr<PoolRegistry> pools_;
  std::map<uint64_t, WorkerRing> rings_;

  std::set<int> crash_points_;
  std::optional<StoreImage> crash_image_;  // Set from a crash until the next recovery begins.
  int write_point_count_ = 0;
  int crash_count_ = 0;
  int first_recovery_point_count_ = 0;
};

}  // namespace kvkeep
