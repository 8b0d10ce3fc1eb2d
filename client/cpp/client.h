// The C++ client of a kvkeep daemon. This header includes the whole public API.
//
//   KVKEEP_ASSIGN_OR_RETURN(Client client, Client::Connect());
//   KVKEEP_ASSIGN_OR_RETURN(Pool pool, client.OpenPool("llama"));
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/array.h"
#include "client/cpp/batch.h"
#include "client/cpp/connect_options.h"
#include "client/cpp/interrupt_scope.h"
#include "client/cpp/pool.h"
#include "client/cpp/tensor_owner_scope.h"
#include "client/cpp/worker.h"
#include "kernels/ops/copy_blocks.h"
#include "kvkeep/v1/admin.pb.h"

namespace kvkeep::client {

struct ClientImpl;

// A connection to a daemon. Client, Pool, Sequence and Step are thread-safe handles that are cheap
// to copy. The daemon releases a client's sequences, steps and workers when Close is called, when
// the last handle is destroyed, or when the process exits. A forked child cannot use a client.
class Client {
 public:
  // Connects to a daemon. Returns kUnavailable if none is running.
  static absl::StatusOr<Client> Connect(const ConnectOptions& options = {});
  static absl::StatusOr<Client> Connect(const std::string& runtime_dir);
  // Closes the client, and waits for the daemon to release its resources. Later calls fail with
  // kFailedPrecondition. Leased pages stay quarantined until their workers have detached, and Close
  // detaches a worker of an opaque pool only if no result of its GetPageBuffer exists.
  void Close() const;

  // Returns the daemon's version, devices and counters.
  absl::StatusOr<v1::GetStatusResponse> Status() const;
  // Replaces the server process with the installed binary, preserving all state. Returns the new
  // server's status.
  absl::StatusOr<v1::GetStatusResponse> Restart() const;
  // Returns the status of every pool.
  absl::StatusOr<std::vector<v1::PoolStatus>> ListPools() const;
  // Creates a pool. ReadModelConfig in kernels/base/file_reader.h reads a file for `spec.config`.
  absl::StatusOr<Pool> CreatePool(const std::string& name, v1::PoolSpec spec) const;
  // Opens an existing pool. Returns kNotFound if no pool has that name.
  absl::StatusOr<Pool> OpenPool(const std::string& name) const;
  // Deletes a pool. Unless `force` is set, returns kFailedPrecondition while the pool has workers
  // or sequences.
  absl::Status DeletePool(const std::string& name, bool force = false) const;

  // Each administrative method calls the RPC of the same name, which admin.proto documents.
  absl::StatusOr<v1::GetActivityResponse> GetActivity() const;
  absl::StatusOr<v1::ListClientsResponse> ListClients(const v1::ListClientsRequest& request) const;
  absl::StatusOr<v1::ListSequencesResponse> ListSequences(
      const v1::ListSequencesRequest& request) const;
  absl::StatusOr<v1::ListPinsResponse> ListPins(const v1::ListPinsRequest& request) const;
  absl::Status ReleaseClient(const std::string& name) const;
  absl::StatusOr<int64_t> ReleaseSequences(const v1::SequenceFilter& filter) const;

  // Allocates a zeroed tensor on the daemon's first device. Both processes map it, so launches by
  // the daemon use it without a copy.
  absl::StatusOr<Array> CreateBuffer(DType dtype, absl::Span<const int64_t> shape) const;

  // Runs a kernel in the daemon on the caller's tensors, after the work that is queued on `stream`,
  // and blocks until it has finished. cudaMalloc memory and buffers are shared; other memory is
  // copied in and out.
  //
  // After a timeout or an interruption, the kernel may still write shared outputs (see
  // TensorOwnerScope). The client's next launch or Worker::Begin then waits for it, and returns
  // kAborted once.
  absl::Status Launch(const RopeAppendArgs& args, Stream stream = {}) const;
  absl::Status Launch(const MlaRopeAppendArgs& args, Stream stream = {}) const;
  absl::Status Launch(const CopyBlocksArgs& args, Stream stream = {}) const;

 private:
  explicit Client(std::shared_ptr<ClientImpl> impl) : impl_(std::move(impl)) {}

  absl::StatusOr<Pool> MakePoolHandle(v1::PoolInfo info) const;

  std::shared_ptr<ClientImpl> impl_;
};

}  // namespace kvkeep::client
