// Binds `kvkeep.Pool`.
#include <nanobind/stl/string.h>

#include <cmath>

#include "absl/time/clock.h"
#include "client/cpp/batch.h"
#include "client/python/src/bindings.h"
#include "client/python/src/page_methods.h"
#include "client/python/src/python_worker.h"
#include "client/python/src/step_arguments.h"

namespace kvkeep {
namespace {

using client::Pool;

v1::PoolStatus DescribePool(const Pool& self) {
  return CallBlockingFunction([&] { return self.Describe(); });
}

nb::list ListWorkers(const Pool& self) {
  const v1::PoolStatus status = DescribePool(self);
  nb::list workers;
  for (const v1::WorkerInfo& worker : status.workers()) workers.append(ToPython(worker));
  return workers;
}

client::Sequence AdmitPrompt(const Pool& self, nb::handle tokens, nb::handle scope,
                             const nb::kwargs& keywords) {
  const client::LoadOptions load = {PopResidentOnlyKeyword(keywords), PopPeer(keywords)};
  v1::Prompt prompt = ToPrompt(tokens, scope, keywords);
  return CallBlockingFunction([&] { return self.Admit(std::move(prompt), load); });
}

client::Sequence ReceiveSequence(const Pool& self, nb::handle tokens, nb::handle scope,
                                 const std::string& peer, const std::string& ticket,
                                 const nb::kwargs& keywords) {
  const v1::Prompt prompt = ToPrompt(tokens, scope, keywords);
  return CallBlockingFunction([&] { return self.Receive(prompt, peer, ticket); });
}

int32_t MatchPrefix(const Pool& self, nb::handle tokens, nb::handle scope,
                    const nb::kwargs& keywords) {
  const bool resident_only = PopResidentOnlyKeyword(keywords);
  v1::Prompt prompt = ToPromptOrKeyList(tokens, scope, keywords);
  return CallBlockingFunction([&] { return self.Match(std::move(prompt), resident_only); });
}

int32_t PrefetchPrefix(const Pool& self, nb::handle tokens, nb::handle scope,
                       const nb::kwargs& keywords) {
  const std::string peer = PopPeer(keywords);
  v1::Prompt prompt = ToPromptOrKeyList(tokens, scope, keywords);
  return CallBlockingFunction([&] { return self.Prefetch(std::move(prompt), peer); });
}

int32_t PinPrefix(const Pool& self, nb::handle tokens, nb::handle scope, double seconds,
                  const nb::kwargs& keywords) {
  // absl::Seconds would convert NaN to an infinite duration.
  if (std::isnan(seconds)) RaiseError(InvalidArgument("seconds must be a number, not nan"));
  v1::Prompt prompt = ToPromptOrKeyList(tokens, scope, keywords);
  return CallBlockingFunction([&] { return self.Pin(std::move(prompt), absl::Seconds(seconds)); });
}

int32_t PrioritizePrefix(const Pool& self, nb::handle tokens, nb::handle scope, int32_t priority,
                         const nb::kwargs& keywords) {
  v1::Prompt prompt = ToPromptOrKeyList(tokens, scope, keywords);
  return CallBlockingFunction([&] { return self.Prioritize(std::move(prompt), priority); });
}

bool ResizePool(const Pool& self, nb::handle size, int32_t pages, double timeout) {
  const std::string size_text = size.is_none() ? "" : nb::str(size).c_str();
  const absl::Time deadline = absl::Now() + absl::Seconds(timeout);
  v1::PoolStatus status = CallBlockingFunction([&] { return self.Resize(size_text, pages); });
  while (status.resize().pending() && absl::Now() < deadline) {
    if (PyErr_CheckSignals() != 0) nb::raise_python_error();
    status = CallBlockingFunction([&] {
      absl::SleepFor(absl::Milliseconds(2));
      return self.Describe();
    });
  }
  return !status.resize().pending();
}

nb::dict TakeStepFailures(const Pool& self) {
  nb::dict causes;
  for (const v1::StepFailure& failure : self.TakeFailures()) {
    causes[nb::int_(failure.step())] = failure.cause();
  }
  return causes;
}

PythonWorker* AttachWorker(const Pool& self, const std::string& launch, int32_t shard,
                           nb::handle stream, int32_t max_sequences, int32_t max_step_tokens,
                           int32_t max_table_pages, bool csr, bool zero_rows,
                           bool external_writes) {
  if (launch != "worker" && launch != "daemon") {
    RaiseError(InvalidArgument(R"(launch is %s; use "worker" or "daemon")",
                               nb::repr(nb::cast(launch)).c_str()));
  }
  return new PythonWorker(self,
                          {shard, launch == "daemon", max_sequences, max_step_tokens,
                           max_table_pages, csr, zero_rows, external_writes},
                          stream);
}

}  // namespace

void BindPool(nb::module_& module) {
  using nb::arg;
  nb::class_<Pool> pool_class(module, "Pool");
  const auto define_info_property = [&](const char* name, auto getter) {
    pool_class.def_prop_ro(name, [getter](const Pool& self) { return (self.info().*getter)(); });
  };
  define_info_property("name", &v1::PoolInfo::name);
  define_info_property("num_layers", &v1::PoolInfo::layers_size);
  define_info_property("kv_heads", &v1::PoolInfo::kv_heads);
  define_info_property("head_dim", &v1::PoolInfo::head_dim);
  define_info_property("dtype", &v1::PoolInfo::dtype);
  define_info_property("page_tokens", &v1::PoolInfo::page_tokens);
  define_info_property("page_bytes", &v1::PoolInfo::page_bytes);
  define_info_property("opaque", &v1::PoolInfo::opaque);
  define_info_property("max_tokens", &v1::PoolInfo::max_tokens);
  define_info_property("shards", &v1::PoolInfo::devices_size);
  DefineStepMethod(pool_class);
  DefinePageMethods(pool_class);
  pool_class.def_prop_ro("info", [](const Pool& self) { return ToPython(self.info()); })
      .def("stats", [](const Pool& self) { return ToPython(DescribePool(self).stats()); })
      .def("describe", [](const Pool& self) { return ToPython(DescribePool(self)); })
      .def("workers", ListWorkers)
      .def("attach", AttachWorker, arg("launch") = "worker", nb::kw_only(), arg("shard") = 0,
           MakeOptionalArg("stream"), arg("max_sequences") = 0, arg("max_step_tokens") = 0,
           arg("max_table_pages") = 0, arg("csr") = false, arg("zero_rows") = true,
           arg("external_writes") = false)
      .def("batch", [](const Pool& self) { return new client::Batch(self); })
      .def("admit", AdmitPrompt, arg("tokens"), arg("scope"), arg("keywords"))
      .def("receive", ReceiveSequence, arg("tokens"), arg("scope"), arg("peer"), arg("ticket"),
           arg("keywords"))
      .def("match", MatchPrefix, MakeOptionalArg("tokens"), arg("scope"), arg("keywords"))
      .def("prefetch", PrefetchPrefix, MakeOptionalArg("tokens"), arg("scope"), arg("keywords"))
      .def("pin", PinPrefix, MakeOptionalArg("tokens"), arg("scope"), arg("seconds"),
           arg("keywords"))
      .def("prioritize", PrioritizePrefix, MakeOptionalArg("tokens"), arg("scope"), arg("priority"),
           arg("keywords"))
      .def("sync", WrapBlockingMethod(&Pool::Sync))
      .def("resize", ResizePool, MakeOptionalArg("size"), nb::kw_only(), arg("pages") = 0,
           arg("timeout") = 30.0)
      .def("drop_scope", WrapBlockingMethod(&Pool::DropScope), arg("scope"))
      .def("clear", WrapBlockingMethod(&Pool::Clear), arg("keep_index") = false)
      .def("take_failures", TakeStepFailures)
      .def("__repr__", [](const Pool& self) { return "<kvkeep.Pool " + self.info().name() + ">"; });
}

}  // namespace kvkeep
