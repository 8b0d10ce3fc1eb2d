// The C++ types of `kvkeep.Worker` and `kvkeep.Plan`.
#pragma once

#include <memory>
#include <optional>

#include "client/cpp/tensor_owner_scope.h"
#include "client/cpp/worker.h"
#include "client/python/src/kernel_arguments.h"

namespace kvkeep {

struct PythonPlan {
  client::PlanView view;
  std::shared_ptr<void> memory;  // Keeps the tensors of `view` valid.
};

// Adapts client::Worker to Python: selects the framework's stream, and keeps the arguments of
// deferred launches alive. The GIL guards the members. All methods require it, and raise on
// failure.
class PythonWorker {
 public:
  // Attaches to `pool`. If `stream` is None, each call uses the framework's current stream.
  PythonWorker(const client::Pool& pool, const client::WorkerOptions& options, nb::handle stream);

  client::Worker& worker() const { return *worker_; }

  // Returns the next step, or nullopt after `timeout_seconds`. Waits indefinitely if
  // `timeout_seconds` is nullopt.
  std::optional<client::Step> WaitForStep(std::optional<double> timeout_seconds);
  // `step` is a kvkeep.Step, a step id, or None for a dry run.
  void BeginStep(nb::handle step);
  // `exception_info` has the arguments of `__exit__`. An exception fails the step.
  void EndStep(const nb::args& exception_info);
  void BeginDeferral();
  // Sends the deferred launches, or discards them if `exception_info` has an exception.
  void EndDeferral(const nb::args& exception_info);

  void LaunchRopeAppend(int32_t layer, nb::handle q, nb::handle k, nb::handle v,
                        const nb::kwargs& keywords);
  void LaunchMlaRopeAppend(int32_t layer, nb::handle q, nb::handle latent,
                           const nb::kwargs& keywords);
  void LaunchPlainAppend(int32_t layer, nb::handle k, nb::handle v);

  // The result shares the ownership of the worker, whose fences and remapping protect its users.
  nb::object GetPageBuffer();
  // If `stream` is None, uses the stream on which a step would run.
  void SignalFence(nb::handle fence, nb::handle stream);

  nb::object GetPages(int32_t layer);
  nb::object GetRopeTable(int32_t layer);
  PythonPlan GetPlan(int32_t layer, bool host, bool padded);

 private:
  template <typename Args>
  using AppendMethod = absl::Status (client::Worker::*)(int32_t, const Args&,
                                                        std::optional<Stream>);

  Stream GetStepStream() const;
  // Returns the scope for a call that may send the deferred launches.
  client::TensorOwnerScope MakeOwnerScope() const;
  // Calls `method` with the result of `convert(KernelCall&)`. `objects` are the Python arguments.
  template <typename Args, typename Converter>
  void LaunchAppend(AppendMethod<Args> method, int32_t layer,
                    std::initializer_list<nb::handle> objects, Converter convert);

  const std::optional<Stream> fixed_stream_;
  const nb::object stream_object_;  // Keeps `fixed_stream_` alive until the worker has detached.
  const bool is_mla_;
  const std::shared_ptr<client::Worker> worker_;
  nb::object fence_stream_object_;  // Keeps the stream of the last fence alive until the next one.
  // `deferred_arguments_` is non-null inside `with worker.batch():` if the daemon launches the
  // kernels.
  std::shared_ptr<RetainedArguments> deferred_arguments_;
};

}  // namespace kvkeep
