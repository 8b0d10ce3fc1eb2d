// Creates, recovers, looks up and deletes the daemon's pools. Thread-safe.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "kvkeep/v1/admin.pb.h"
#include "server/auth/credentials.h"
#include "server/pool/pool.h"

namespace kvkeep {

class PoolRegistry {
 public:
  explicit PoolRegistry(PoolDependencies dependencies) : dependencies_(std::move(dependencies)) {}

  // Recovers the pools in `entries`. A pool whose state is corrupt, or whose recovery has crashed
  // several servers in a row, is logged and dropped. Returns an error, and drops no valid pool, if
  // this server lacks a device or memory.
  absl::Status RecoverPools(StoreEntries& entries, bool after_crash) ABSL_LOCKS_EXCLUDED(mutex_);

  const PoolDependencies& dependencies() const { return dependencies_; }
  // Returns the executor of the device whose unique name is `device`, or the first executor if
  // `device` is empty.
  absl::StatusOr<DeviceExecutor*> FindExecutor(const std::string& device) const;

  // A retry with the same name and nonzero id returns the existing pool.
  absl::StatusOr<std::shared_ptr<Pool>> CreatePool(const v1::CreatePoolRequest& request)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns kPermissionDenied if `caller` may not use `name`, whether or not the pool exists.
  absl::StatusOr<std::shared_ptr<Pool>> FindPool(
      const std::string& name, const Credential& caller = Credential::GetLocalCredential())
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns kNotFound if there is no pool `id` or if `caller` may not use it.
  absl::StatusOr<std::shared_ptr<Pool>> FindPool(
      uint64_t id, const Credential& caller = Credential::GetLocalCredential())
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns the pools that `caller` may use, oldest first.
  std::vector<std::shared_ptr<Pool>> ListPools(
      const Credential& caller = Credential::GetLocalCredential()) ABSL_LOCKS_EXCLUDED(mutex_);
  // If the disk tier's files cannot be removed, the pool is still deleted, and the error reports
  // the remaining files.
  absl::Status DeletePool(const std::string& name, bool force) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  absl::StatusOr<std::shared_ptr<Pool>> RecoverPool(const std::string& name, StoreEntries& tree,
                                                    bool after_crash) const;

  // Creation and deletion are slow, so they do not hold `mutex_`. They lock the pool's name
  // instead, and a creation also locks `created_id`.
  absl::Status LockName(const std::string& name, uint64_t created_id) ABSL_LOCKS_EXCLUDED(mutex_);
  void UnlockName(const std::string& name) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status CheckCanCreatePool(uint64_t id) ABSL_LOCKS_EXCLUDED(mutex_);

  const PoolDependencies dependencies_;
  absl::Mutex mutex_;
  std::vector<std::shared_ptr<Pool>> pools_ ABSL_GUARDED_BY(mutex_);
  // Maps each locked name to the id of the pool that is being created, or to 0 for a deletion.
  std::map<std::string, uint64_t> locked_names_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvkeep
