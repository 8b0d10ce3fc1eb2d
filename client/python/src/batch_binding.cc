// Binds `kvkeep.Batch` and `kvkeep.PendingPages`.
#include <nanobind/stl/optional.h>

#include "client/cpp/batch.h"
#include "client/python/src/bindings.h"
#include "client/python/src/page_methods.h"
#include "client/python/src/step_arguments.h"

namespace kvkeep {
namespace {

using client::Batch;

client::Sequence QueueAdmit(Batch& self, nb::handle tokens, nb::handle scope,
                            const nb::kwargs& keywords) {
  const client::LoadOptions load = {PopResidentOnlyKeyword(keywords), PopPeer(keywords)};
  return self.Admit(ToPrompt(tokens, scope, keywords), load);
}

void QueuePrefetch(Batch& self, nb::handle tokens, nb::handle scope, const nb::kwargs& keywords) {
  const std::string peer = PopPeer(keywords);
  self.Prefetch(ToPromptOrKeyList(tokens, scope, keywords), peer);
}

void QueueAccept(Batch& self, const client::Sequence& sequence, int32_t leaf, nb::handle ids) {
  self.Accept(sequence, leaf, ToTokenIds(ids));
}

void QueueSetWindow(Batch& self, const client::Sequence& sequence, int32_t tokens,
                    int32_t sink_tokens, bool relative_positions) {
  self.SetWindow(sequence, ToWindow(tokens, sink_tokens, relative_positions));
}

void QueueCommit(Batch& self, const client::Step& step, nb::handle ids) {
  VisitCommitIds(ids, [&](auto token_ids) { RaiseIfError(self.Commit(step, token_ids)); });
}

void QueueAbort(Batch& self, const client::Step& step) { RaiseIfError(self.Abort(step)); }

nb::list TakePendingPages(const client::PendingPages& self) {
  return ToList<int32_t>(GetValueOrRaise(self.Take()).pages());
}

}  // namespace

void BindBatch(nb::module_& module) {
  using nb::arg;
  nb::class_<client::PendingPages>(module, "PendingPages").def("take", TakePendingPages);
  nb::class_<Batch> batch_class(module, "Batch");
  batch_class.def("admit", QueueAdmit, arg("tokens"), arg("scope"), arg("keywords"))
      .def("prefetch", QueuePrefetch, MakeOptionalArg("tokens"), arg("scope"), arg("keywords"))
      .def("fork", &Batch::Fork, arg("sequence"), MakeOptionalArg("at"))
      .def("truncate", &Batch::Truncate, arg("sequence"), arg("length"))
      .def("pop", &Batch::Pop, arg("sequence"), arg("tokens"))
      .def("accept", QueueAccept, arg("sequence"), arg("leaf"), MakeOptionalArg("ids"))
      .def("set_window", QueueSetWindow, arg("sequence"), arg("tokens"), arg("sink_tokens") = 0,
           arg("relative_positions") = false)
      .def("release", &Batch::Release, arg("sequence"), arg("preempt") = false)
      .def("commit", QueueCommit, arg("step"), MakeOptionalArg("ids"))
      .def("abort", QueueAbort, arg("step"))
      .def("send", [](Batch& self) { CallBlockingFunction([&] { return self.Send(); }); })
      .def("__len__", &Batch::size);
  DefineStepMethod(batch_class);
  DefinePageMethods(batch_class);
}

}  // namespace kvkeep
