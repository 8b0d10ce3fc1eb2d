// An engine rank's mapping of one shard of a pool.
//
//   KVKEEP_RETURN_IF_ERROR(worker->Begin(step.id(), stream));
//   for (each layer) { worker->RopeAppend(layer, {.q = q, .k = k, .v = v}); attention; }
//   KVKEEP_RETURN_IF_ERROR(worker->End(/*ok=*/true));
//
// An engine that leases pages uses GetPageBuffer and SignalFence instead of steps.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "client/cpp/annotated_mutex.h"
#include "client/cpp/array.h"
#include "client/cpp/plan_view.h"
#include "client/cpp/pool.h"
#include "kernels/ops/mla_rope_append.h"
#include "kernels/ops/rope_append.h"

namespace kvkeep::v1 {
class Plan;
}  // namespace kvkeep::v1

namespace kvkeep::client {

class Launcher;
class ResizeWatcher;
struct WorkerMemory;

// The options of Worker::Attach.
struct WorkerOptions {
  // The index of the shard to map.
  int32_t shard = 0;
  // If `daemon_launches` is set, the kernels run in the daemon instead of in this process.
  bool daemon_launches = false;
  // The limits of one step, which determine the sizes of the plan's arrays. 0 selects the default.
  int32_t max_sequences = 0;
  int32_t max_step_tokens = 0;
  int32_t max_table_pages = 0;
  // If `csr` is set, the worker also maintains PlanView's CSR page tables, at a cost that is linear
  // in the step's page count.
  bool csr = false;
  // If `zero_rows` is set, the unused rows of new pages are zeroed, for attention kernels that load
  // those rows and multiply them by 0.
  bool zero_rows = true;
  // If `external_writes` is set, the engine writes pages with its own kernels, and guarantees that
  // every step writes every layer as the sequences' rope_mode specifies. Otherwise a step fails
  // unless the worker's appends wrote every layer.
  bool external_writes = false;
};

// Runs the steps that the daemon assigns to it, in order. Thread-safe. Unless the daemon launches
// the kernels, no call between Begin and End sends a message or waits for the GPU.
class Worker {
 public:
  // Maps a shard of `pool`. Requires a client on the daemon's Unix socket.
  static absl::StatusOr<std::unique_ptr<Worker>> Attach(const Pool& pool,
                                                        const WorkerOptions& options = {});
  // Detaches the worker.
  ~Worker();
  // Waits for the work that this process has queued on the device, and fails all of the worker's
  // steps that have not ended. The process must not access the pages afterwards. Idempotent.
  absl::Status Detach() ABSL_LOCKS_EXCLUDED(mutex_);

  // Returns the worker's id, shard and limits.
  const v1::WorkerInfo& info() const { return info_; }
  // Returns the device that holds the shard.
  DeviceId device() const { return device_; }

  // Returns the shard as uint8 [pages, page_bytes], indexed by page id. Requires a page-major
  // layout. In an opaque pool, page 0 is private to this worker and initially zero.
  absl::StatusOr<Array> GetPageBuffer() ABSL_LOCKS_EXCLUDED(mutex_);
  // Makes `stream` report `fence` to the daemon after the work that is queued on it, and after the
  // previous fence. Sends no message, and does not wait. `fence` must exceed the previous fence,
  // and `stream` must remain valid until the next call.
  absl::Status SignalFence(uint64_t fence, Stream stream = {}) ABSL_LOCKS_EXCLUDED(mutex_);
  // Until EndRedirection, the page buffer's addresses map a small private allocation repeatedly, so
  // that warmup and graph capture cannot access shared pages. EndRedirection zeroes page 0. Both
  // calls wait for the device, and no thread may access the buffer during them. Requires an opaque
  // pool.
  absl::Status RedirectToScratch() ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status EndRedirection() ABSL_LOCKS_EXCLUDED(mutex_);

  // The methods from NextStep to Plan, except Defer and Flush, return kFailedPrecondition for an
  // opaque pool.

  // Returns the step that must be passed to Begin next, or nullopt if none arrives within
  // `timeout`.
  absl::StatusOr<std::optional<Step>> NextStep(absl::Duration timeout) ABSL_LOCKS_EXCLUDED(mutex_);

  // Enqueues the upload of the step's plan and its page copies on `stream`, which must remain valid
  // until the next Begin or Detach. A cancelled step can still be run, so that ranks stay in
  // lockstep, but it stores nothing.
  absl::Status Begin(uint64_t step_id, Stream stream = {}) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Begin(const Step& step, Stream stream = {}) ABSL_LOCKS_EXCLUDED(mutex_);
  // Begins an empty step in which appends store nothing, for warmup.
  absl::Status BeginDryRun(Stream stream = {}) ABSL_LOCKS_EXCLUDED(mutex_);
  // Enqueues the step's completion signal after the work on Begin's stream, on the streams of the
  // appends and on `last_stream`. All other work on the pages must be ordered before the work on
  // one of those streams. If `ok` is false, the step fails.
  absl::Status End(bool ok = true, std::optional<Stream> last_stream = {})
      ABSL_LOCKS_EXCLUDED(mutex_);

  // RopeAppend and MlaRopeAppend apply RoPE to the queries and keys of `layer`, and store its keys
  // and values. The worker sets the cache, scales, slots and RoPE table in `args`. Tensors may have
  // more rows than the step has tokens. `stream` defaults to Begin's stream. Outside a step, an
  // append can only be captured in a CUDA graph, which can then be replayed in any step whose
  // tokens fit its tensors.
  absl::Status RopeAppend(int32_t layer, const RopeAppendArgs& args,
                          std::optional<Stream> stream = {}) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status MlaRopeAppend(int32_t layer, const MlaRopeAppendArgs& args,
                             std::optional<Stream> stream = {}) ABSL_LOCKS_EXCLUDED(mutex_);
  // Like RopeAppend and MlaRopeAppend, but without applying RoPE.
  absl::Status Append(int32_t layer, const RopeAppendArgs& args, std::optional<Stream> stream = {})
      ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Append(int32_t layer, const MlaRopeAppendArgs& args,
                      std::optional<Stream> stream = {}) ABSL_LOCKS_EXCLUDED(mutex_);

  // If the daemon launches the kernels, queues the appends until Flush, which sends them in one
  // RPC. Their tensors must remain valid and unchanged until then. Otherwise has no effect.
  absl::Status Defer() ABSL_LOCKS_EXCLUDED(mutex_);
  // Ends the deferral. If `send` is false, discards any queued appends, which fails the step.
  absl::Status Flush(bool send = true) ABSL_LOCKS_EXCLUDED(mutex_);

  // Returns views of the pages of `layer`, as [pages, page_tokens, kv_heads, head_dim] with the
  // strides of the pool's layout. MLA has only keys, as [pages, page_tokens, head_dim].
  absl::StatusOr<KeysAndValues> Pages(int32_t layer) ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns the RoPE table of `layer`, as float32 [rows, rotary_dim] with cosines before sines. The
  // tensor is absent for a layer without RoPE.
  absl::StatusOr<Array> CosSin(int32_t layer) ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns the current step's plan for `layer`. Outside a step, only a padded view is available.
  // The tensors are valid while the worker is attached, or a result of memory() exists.
  absl::StatusOr<PlanView> Plan(int32_t layer, PlanViewOptions options = {})
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns an owner of the worker's mappings and plan arrays, or null after Detach.
  std::shared_ptr<void> memory() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  friend class PoolImpl;
  struct StepState;

  Worker(std::shared_ptr<PoolImpl> pool, v1::WorkerInfo info, std::shared_ptr<WorkerMemory> memory);

  absl::Status DetachLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Detaches the worker, unless a tensor still refers to its memory.
  void DetachIfUnused() ABSL_LOCKS_EXCLUDED(mutex_);

  absl::Status CheckWorkerAttached() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Like CheckWorkerAttached, but also fails for an opaque pool.
  absl::Status CheckPoolHasSteps() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckRingOpen() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckLayer(int32_t layer) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckCanBeginStep(Stream stream) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckStreamNotCapturing(Stream stream) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status MakeNoStepError() const;

  // Returns the oldest plan in the ring, or null, after consuming the cancelled plans for which
  // `can_skip` returns true.
  template <typename Predicate>
  absl::StatusOr<const v1::Plan*> PeekPlan(Predicate can_skip)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Begins the step of `step_->plan`, and fails that step on error. `ring_entry` is nullopt for a
  // step that stores nothing.
  absl::Status BeginStep(std::optional<uint32_t> ring_entry, Stream stream)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status EnqueueStepPrologue(Stream stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status EndStep(bool ok, std::optional<Stream> last_stream)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  template <typename Args>
  absl::Status AppendLayer(int32_t layer, Args args, bool skips_rope, std::optional<Stream> stream)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Orders `stream` after the plan's upload, the first time that a step uses it.
  absl::Status AddSideStream(Stream stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Makes Begin's stream wait for the step's other streams.
  absl::Status JoinSideStreams() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Runs the launcher's queued work, if there is any. An error fails the step.
  absl::Status FlushLauncher() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Logs, once per worker, that an append without RoPE excludes the step from the prefix index.
  void WarnIfStepNotIndexed(int32_t layer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<PoolImpl> pool_;
  const v1::WorkerInfo info_;
  const DeviceId device_;

  AnnotatedMutex mutex_;
  std::shared_ptr<WorkerMemory> memory_ ABSL_GUARDED_BY(mutex_);           // Null after Detach.
  std::unique_ptr<ResizeWatcher> resize_watcher_ ABSL_GUARDED_BY(mutex_);  // Null unless elastic.
  // Launches the kernels of steps that store rows: a LocalLauncher or a DaemonLauncher.
  std::unique_ptr<Launcher> launcher_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<StepState> step_ ABSL_GUARDED_BY(mutex_) ABSL_PT_GUARDED_BY(mutex_);
  uint64_t last_fence_ ABSL_GUARDED_BY(mutex_) = 0;
  Stream last_fence_stream_ ABSL_GUARDED_BY(mutex_);
  bool is_deferring_ ABSL_GUARDED_BY(mutex_) = false;
  bool has_warned_not_indexed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace kvkeep::client
