// Binds `kvkeep.Step`.
#include <nanobind/stl/string.h>

#include "client/python/src/bindings.h"
#include "client/python/src/step_arguments.h"

namespace kvkeep {
namespace {

using client::Step;

void CommitStep(const Step& self, nb::handle ids) {
  VisitCommitIds(
      ids, [&](auto token_ids) { CallBlockingFunction([&] { return self.Commit(token_ids); }); });
}

void WaitForStep(const Step& self, double timeout) {
  CallBlockingFunction([&] { return self.Wait(absl::Seconds(timeout)); });
}

}  // namespace

void BindStep(nb::module_& module) {
  nb::class_<Step>(module, "Step")
      .def_prop_ro("id", &Step::id)
      .def_prop_ro("sequence_ids", [](const Step& self) { return ToList(self.sequences()); })
      .def_prop_ro("counts", [](const Step& self) { return ToList(self.counts()); })
      .def_prop_ro("lengths", [](const Step& self) { return ToList(self.lengths()); })
      .def("commit", CommitStep, MakeOptionalArg("ids"))
      .def("abort", WrapBlockingMethod(&Step::Abort))
      .def("wait", WaitForStep, nb::arg("timeout") = 30.0)
      .def("__repr__",
           [](const Step& self) { return absl::StrFormat("<kvkeep.Step %d>", self.id()); });
}

}  // namespace kvkeep
