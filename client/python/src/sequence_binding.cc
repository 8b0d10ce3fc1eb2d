// Binds `kvkeep.Sequence`.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "client/python/src/bindings.h"
#include "client/python/src/gil.h"
#include "client/python/src/value_conversions.h"

namespace kvkeep {
namespace {

using client::Sequence;

int32_t GetCachedTokens(const Sequence& self) {
  if (self.cached_tokens() == Sequence::kNotApplied) {
    RaiseError(FailedPrecondition(
        "the order that creates sequence %d has not been sent, or was rejected; to prefill it in "
        "the same batch, step with clip_to_prompt",
        self.id()));
  }
  return self.cached_tokens();
}

bool HasSequenceFailed(const Sequence& self) {
  return CallBlockingFunction([&] { return self.Describe(); }).failed();
}

void AcceptTreePath(const Sequence& self, int32_t leaf, nb::handle ids) {
  const auto token_ids = ToTokenIds(ids);
  CallBlockingFunction([&] { return self.Accept(leaf, token_ids); });
}

void SetSequenceWindow(const Sequence& self, int32_t tokens, int32_t sink_tokens,
                       bool relative_positions) {
  CallBlockingFunction(
      [&] { return self.SetWindow(ToWindow(tokens, sink_tokens, relative_positions)); });
}

nb::object ReadSequence(const Sequence& self, int32_t layer, int32_t begin,
                        std::optional<int32_t> end, nb::handle dtype, double timeout) {
  const client::ReadOptions options = {
      begin, end, dtype.is_none() ? std::nullopt : std::optional(ToDType(dtype)),
      absl::Seconds(timeout)};
  return ToPython(CallBlockingFunction([&] { return self.Read(layer, options); }));
}

void WriteSequence(const Sequence& self, nb::handle keys, nb::handle values, nb::handle ids) {
  TensorBorrower tensors;
  const Tensor key_rows = tensors.BorrowInput(keys, "keys");
  const Tensor value_rows = tensors.BorrowInput(values, "values");
  const auto token_ids = ToTokenIds(ids);
  const Stream stream = tensors.ChooseStream(nb::none());
  CallBlockingFunction([&] { return self.Write(key_rows, value_rows, token_ids, stream); });
}

}  // namespace

void BindSequence(nb::module_& module) {
  using nb::arg;
  nb::class_<Sequence>(module, "Sequence")
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__",
           [](const Sequence& self, const nb::args& exception_info) {
             ExitContext(exception_info, [&](bool /*ok*/) { return self.Close(); });
           })
      .def_prop_ro("id", &Sequence::id)
      .def_prop_ro("cached_tokens", GetCachedTokens)
      .def_prop_ro("length", WrapBlockingMethod(&Sequence::Length))
      .def_prop_ro("reserved", WrapBlockingMethod(&Sequence::Reserved))
      .def_prop_ro("failed", HasSequenceFailed)
      .def("fork", WrapBlockingMethod(&Sequence::Fork), MakeOptionalArg("at"))
      .def("truncate", WrapBlockingMethod(&Sequence::Truncate), arg("length"))
      .def("pop", WrapBlockingMethod(&Sequence::Pop), arg("tokens"))
      .def("accept", AcceptTreePath, arg("leaf"), MakeOptionalArg("ids"))
      .def("set_window", SetSequenceWindow, arg("tokens"), arg("sink_tokens") = 0,
           arg("relative_positions") = false)
      .def("release", WrapBlockingMethod(&Sequence::Release), arg("preempt") = false)
      .def("read", ReadSequence, arg("layer"), arg("begin") = 0, MakeOptionalArg("end"),
           nb::kw_only(), MakeOptionalArg("dtype"), arg("timeout") = 30.0)
      .def("write", WriteSequence, arg("keys"), MakeOptionalArg("values"), nb::kw_only(),
           MakeOptionalArg("ids"))
      .def("ticket", WrapBlockingMethod(&Sequence::Ticket))
      .def("__repr__",
           [](const Sequence& self) { return absl::StrFormat("<kvkeep.Sequence %d>", self.id()); });
}

}  // namespace kvkeep
