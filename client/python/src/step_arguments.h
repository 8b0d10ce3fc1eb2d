// Converts the arguments of `step` and `commit`, which Pool, Batch and Step share.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <forward_list>
#include <optional>
#include <vector>

#include "client/python/src/bindings.h"
#include "client/python/src/gil.h"
#include "client/python/src/value_conversions.h"

namespace kvkeep {

// The extends of one step, and the storage that they refer to.
struct StepArguments {
  std::vector<client::Extend> extends;
  std::forward_list<google::protobuf::RepeatedField<int32_t>> tree_parents;
  nb::object items;  // Keeps the sequence handles alive, because an iterator may not retain them.
};

StepArguments ToStepArguments(nb::handle items, nb::handle lookahead, nb::handle trees,
                              bool clip_to_prompt);

// Adds the method `step` to the Python class of Pool or Batch.
template <typename Scheduler>
void DefineStepMethod(nb::class_<Scheduler>& python_class) {
  const auto reserve_step = [](Scheduler& self, nb::handle items,
                               const std::optional<std::vector<uint64_t>>& workers,
                               nb::handle lookahead, nb::handle trees, bool clip_to_prompt) {
    const StepArguments arguments = ToStepArguments(items, lookahead, trees, clip_to_prompt);
    if (workers && workers->empty()) {
      RaiseError(InvalidArgument("workers is empty; expected one worker id for each shard"));
    }
    const auto worker_ids = workers ? absl::MakeConstSpan(*workers) : absl::Span<const uint64_t>();
    return CallBlockingFunction([&] { return self.Step(arguments.extends, worker_ids); });
  };
  python_class.def("step", reserve_step, nb::arg("items"), MakeOptionalArg("workers"),
                   nb::kw_only(), MakeOptionalArg("lookahead"), MakeOptionalArg("trees"),
                   nb::arg("clip_to_prompt") = false);
}

// Converts a dict from sequences to token ids. The result's spans point into `storage`.
std::vector<client::SequenceIds> ToSequenceIds(nb::handle ids,
                                               google::protobuf::RepeatedField<uint32_t>& storage);

// Calls `commit` with `ids` as a span of SequenceIds if it is a dict, and as TokenIds otherwise.
template <typename Function>
void VisitCommitIds(nb::handle ids, Function commit) {
  if (!PyDict_Check(ids.ptr())) return commit(client::TokenIds(ToTokenIds(ids)));
  google::protobuf::RepeatedField<uint32_t> storage;
  commit(absl::Span<const client::SequenceIds>(ToSequenceIds(ids, storage)));
}

}  // namespace kvkeep
