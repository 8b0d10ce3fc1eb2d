// Binds `kvkeep.Worker`, its context managers, and `kvkeep.Plan`.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "client/python/src/bindings.h"
#include "client/python/src/gil.h"
#include "client/python/src/python_worker.h"
#include "client/python/src/value_conversions.h"

namespace kvkeep {
namespace {

// The context manager of `worker.run(step)` and `worker.dry_run()`.
struct StepContext {
  PythonWorker& worker;
  nb::object step;
};

// The context manager of `worker.batch()`.
struct DeferralContext {
  PythonWorker& worker;
};

// The context manager of `worker.redirect_to_scratch()`.
struct RedirectionContext {
  client::Worker& worker;
};

void BindWorkerContexts(nb::module_& module) {
  nb::class_<RedirectionContext>(module, "_RedirectionContext")
      .def("__enter__",
           [](RedirectionContext& self) {
             CallBlockingFunction([&] { return self.worker.RedirectToScratch(); });
           })
      .def("__exit__", [](RedirectionContext& self, const nb::args& exception_info) {
        ExitContext(exception_info, [&](bool /*ok*/) { return self.worker.EndRedirection(); });
      });
  nb::class_<StepContext>(module, "_StepContext")
      .def("__enter__",
           [](StepContext& self) {
             self.worker.BeginStep(self.step);
             return self.step;
           })
      .def("__exit__", [](StepContext& self, const nb::args& exception_info) {
        self.worker.EndStep(exception_info);
      });
  nb::class_<DeferralContext>(module, "_DeferralContext")
      .def("__enter__", [](DeferralContext& self) { self.worker.BeginDeferral(); })
      .def("__exit__", [](DeferralContext& self, const nb::args& exception_info) {
        self.worker.EndDeferral(exception_info);
      });
}

}  // namespace

void BindPlan(nb::module_& module) {
  using client::PlanView;
  nb::class_<PythonPlan> plan_class(module, "Plan");
  for (const auto& [name, member] : {std::pair{"sequences", &PlanView::sequences},
                                     {"tokens", &PlanView::tokens},
                                     {"max_query_length", &PlanView::max_query_length},
                                     {"max_kv_length", &PlanView::max_kv_length}}) {
    plan_class.def_prop_ro(name, [member](const PythonPlan& self) { return self.view.*member; });
  }
  for (const auto& [name, member] : {std::pair{"query_starts", &PlanView::query_starts},
                                     {"lengths", &PlanView::lengths},
                                     {"positions", &PlanView::positions},
                                     {"rope_offsets", &PlanView::rope_offsets},
                                     {"slots", &PlanView::slots},
                                     {"page_table", &PlanView::page_table},
                                     {"kv_lengths", &PlanView::kv_lengths},
                                     {"sink_rows", &PlanView::sink_rows},
                                     {"window_rows", &PlanView::window_rows},
                                     {"dropped_tokens", &PlanView::dropped_tokens},
                                     {"indptr", &PlanView::indptr},
                                     {"indices", &PlanView::indices},
                                     {"last_page_len", &PlanView::last_page_len},
                                     {"tree_sizes", &PlanView::tree_sizes},
                                     {"tree_mask", &PlanView::tree_mask}}) {
    plan_class.def_prop_ro(name, [name, member](const PythonPlan& self) {
      if (!(self.view.*member).present()) {
        RaiseError(FailedPrecondition("%s requires a worker attached with csr=True", name));
      }
      return OwnedTensor{self.view.*member, self.memory};
    });
  }
}

void BindWorker(nb::module_& module) {
  using nb::arg;
  BindWorkerContexts(module);
  const std::string rope_keywords = DescribeRopeAppendKeywords(CacheOwner::kPool);
  const std::string mla_keywords = DescribeMlaRopeAppendKeywords(CacheOwner::kPool);
  nb::class_<PythonWorker>(module, "Worker")
      .def_prop_ro("id", [](const PythonWorker& self) { return self.worker().info().id(); })
      .def_prop_ro("device",
                   [](const PythonWorker& self) { return GetName(self.worker().device()); })
      .def_prop_ro("info", [](const PythonWorker& self) { return ToPython(self.worker().info()); })
      .def("get_page_buffer", &PythonWorker::GetPageBuffer)
      .def("signal_fence", &PythonWorker::SignalFence, arg("fence"), MakeOptionalArg("stream"))
      .def(
          "redirect_to_scratch",
          [](PythonWorker& self) { return RedirectionContext{self.worker()}; },
          nb::keep_alive<0, 1>())
      .def("next_step", &PythonWorker::WaitForStep, MakeOptionalArg("timeout"))
      .def(
          "run",
          [](PythonWorker& self, nb::handle step) { return StepContext{self, nb::borrow(step)}; },
          arg("step"), nb::keep_alive<0, 1>())
      .def(
          "dry_run", [](PythonWorker& self) { return StepContext{self, nb::none()}; },
          nb::keep_alive<0, 1>())
      .def(
          "batch", [](PythonWorker& self) { return DeferralContext{self}; }, nb::keep_alive<0, 1>())
      .def("rope_append", &PythonWorker::LaunchRopeAppend, arg("layer"), MakeOptionalArg("q"),
           MakeOptionalArg("k"), MakeOptionalArg("v"), arg("keywords"), rope_keywords.c_str())
      .def("mla_rope_append", &PythonWorker::LaunchMlaRopeAppend, arg("layer"), arg("q").none(),
           arg("latent"), arg("keywords"), mla_keywords.c_str())
      .def("append", &PythonWorker::LaunchPlainAppend, arg("layer"), arg("k"), MakeOptionalArg("v"))
      .def("pages", &PythonWorker::GetPages, arg("layer"))
      .def("cos_sin", &PythonWorker::GetRopeTable, arg("layer"))
      .def("plan", &PythonWorker::GetPlan, arg("layer") = 0, nb::kw_only(), arg("host") = false,
           arg("padded") = false)
      .def("detach", [](PythonWorker& self) {
        CallBlockingFunction([&] { return self.worker().Detach(); });
      });
}

}  // namespace kvkeep
