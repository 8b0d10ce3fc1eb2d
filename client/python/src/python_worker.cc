#include "client/python/src/python_worker.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "absl/time/clock.h"
#include "client/python/src/gil.h"
#include "client/python/src/page_arguments.h"
#include "client/python/src/streams.h"
#include "client/python/src/value_conversions.h"

namespace kvkeep {

PythonWorker::PythonWorker(const client::Pool& pool, const client::WorkerOptions& options,
                           nb::handle stream)
    : fixed_stream_(ToStream(stream)),
      stream_object_(nb::borrow(stream)),
      is_mla_(pool.info().mla()),
      worker_(CallBlockingFunction([&] { return client::Worker::Attach(pool, options); })) {}

Stream PythonWorker::GetStepStream() const {
  return fixed_stream_ ? *fixed_stream_ : GetCurrentStream(worker_->device());
}

client::TensorOwnerScope PythonWorker::MakeOwnerScope() const {
  return client::TensorOwnerScope([this] { return deferred_arguments_; });
}

std::optional<client::Step> PythonWorker::WaitForStep(std::optional<double> timeout_seconds) {
  // Worker::NextStep does not poll the InterruptScope, so signals are checked between short waits.
  constexpr absl::Duration kSignalPollPeriod = absl::Milliseconds(200);
  absl::Duration remaining = absl::Seconds(timeout_seconds.value_or(INFINITY));
  const absl::Time deadline = absl::Now() + remaining;
  while (true) {
    std::optional<client::Step> step = GetValueOrRaise([&] {
      const ScopedGilRelease gil_release;
      return worker_->NextStep(std::min(remaining, kSignalPollPeriod));
    }());
    if (step || remaining <= kSignalPollPeriod) return step;
    if (PyErr_CheckSignals() != 0) nb::raise_python_error();
    remaining = deadline - absl::Now();
  }
}

void PythonWorker::BeginStep(nb::handle step) {
  const Stream stream = GetStepStream();
  if (step.is_none()) {
    CallBlockingFunction([&] { return worker_->BeginDryRun(stream); });
  } else if (nb::isinstance<client::Step>(step)) {
    const auto& step_handle = nb::cast<const client::Step&>(step);
    CallBlockingFunction([&] { return worker_->Begin(step_handle, stream); });
  } else {
    const auto step_id = CastArgument<uint64_t>(step, "step", "a kvkeep.Step or its id");
    CallBlockingFunction([&] { return worker_->Begin(step_id, stream); });
  }
}

void PythonWorker::EndStep(const nb::args& exception_info) {
  const Stream last_stream = GetStepStream();
  const client::TensorOwnerScope owner_scope = MakeOwnerScope();
  ExitContext(exception_info, [&](bool ok) { return worker_->End(ok, last_stream); });
}

void PythonWorker::BeginDeferral() {
  CallBlockingFunction([&] { return worker_->Defer(); });
  if (worker_->info().launch() == v1::LAUNCH_DAEMON) {
    deferred_arguments_ = RetainedArguments::Create();
  }
}

void PythonWorker::EndDeferral(const nb::args& exception_info) {
  std::shared_ptr<RetainedArguments> arguments = std::exchange(deferred_arguments_, nullptr);
  const client::TensorOwnerScope owner_scope([&] { return arguments; });
  ExitContext(exception_info, [&](bool ok) { return worker_->Flush(ok); });
}

template <typename Args, typename Converter>
void PythonWorker::LaunchAppend(AppendMethod<Args> method, int32_t layer,
                                std::initializer_list<nb::handle> objects, Converter convert) {
  KernelCall immediate_call;
  KernelCall& call =
      deferred_arguments_ ? deferred_arguments_->AddCall({}, objects) : immediate_call;
  const Args args = convert(call);
  const Stream stream = fixed_stream_ ? *fixed_stream_ : call.tensors.ChooseStream(nb::none());
  const auto make_owner = [&] {
    return RetainedArguments::Create(std::move(immediate_call), objects);
  };
  const client::TensorOwnerScope owner_scope(std::ref(make_owner));
  CallBlockingFunction([&] { return (*worker_.*method)(layer, args, stream); });
}

void PythonWorker::LaunchRopeAppend(int32_t layer, nb::handle q, nb::handle k, nb::handle v,
                                    const nb::kwargs& keywords) {
  LaunchAppend(&client::Worker::RopeAppend, layer, {q, k, v, keywords}, [&](KernelCall& call) {
    return ToRopeAppendArgs(q, k, v, keywords, CacheOwner::kPool, call);
  });
}

void PythonWorker::LaunchMlaRopeAppend(int32_t layer, nb::handle q, nb::handle latent,
                                       const nb::kwargs& keywords) {
  LaunchAppend(&client::Worker::MlaRopeAppend, layer, {q, latent, keywords}, [&](KernelCall& call) {
    return ToMlaRopeAppendArgs(q, latent, keywords, CacheOwner::kPool, call);
  });
}

void PythonWorker::LaunchPlainAppend(int32_t layer, nb::handle k, nb::handle v) {
  if (!is_mla_) {
    return LaunchAppend<RopeAppendArgs>(
        &client::Worker::Append, layer, {k, v}, [&](KernelCall& call) {
          return RopeAppendArgs{.k = call.tensors.BorrowInput(k, "k"),
                                .v = call.tensors.BorrowInput(v, "v")};
        });
  }
  if (!v.is_none()) RaiseError(InvalidArgument("v must be None, because an MLA pool stores no v"));
  LaunchAppend<MlaRopeAppendArgs>(&client::Worker::Append, layer, {k}, [&](KernelCall& call) {
    return MlaRopeAppendArgs{.latent = call.tensors.BorrowInput(k, "k")};
  });
}

nb::object PythonWorker::GetPageBuffer() {
  const client::TensorOwnerScope owner_scope = MakeOwnerScope();
  client::Array buffer = CallBlockingFunction([&] { return worker_->GetPageBuffer(); });
  buffer.owner = std::shared_ptr<void>(
      buffer.tensor.data, [memory = std::move(buffer.owner), worker = worker_](void*) {});
  return ToPython(std::move(buffer));
}

void PythonWorker::SignalFence(nb::handle fence, nb::handle stream) {
  const uint64_t fence_value = ToFence(fence);
  const Stream fence_stream = stream.is_none() ? GetStepStream() : *ToStream(stream);
  CallBlockingFunction([&] { return worker_->SignalFence(fence_value, fence_stream); });
  fence_stream_object_ = nb::borrow(stream);
}

nb::object PythonWorker::GetPages(int32_t layer) {
  const client::TensorOwnerScope owner_scope = MakeOwnerScope();
  return ToPython(CallBlockingFunction([&] { return worker_->Pages(layer); }));
}

nb::object PythonWorker::GetRopeTable(int32_t layer) {
  return ToPython(CallBlockingFunction([&] { return worker_->CosSin(layer); }));
}

PythonPlan PythonWorker::GetPlan(int32_t layer, bool host, bool padded) {
  return CallBlockingFunction([&]() -> absl::StatusOr<PythonPlan> {
    KVKEEP_ASSIGN_OR_RETURN(const client::PlanView view, worker_->Plan(layer, {host, padded}));
    return PythonPlan{view, worker_->memory()};
  });
}

}  // namespace kvkeep
