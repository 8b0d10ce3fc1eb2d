#include "client/python/src/step_arguments.h"

#include "absl/container/flat_hash_map.h"

namespace kvkeep {
namespace {

// Converts a (sequence, token count) pair, or a sequence alone, which appends one token.
client::Extend ToExtend(nb::handle item) {
  if (!PyTuple_Check(item.ptr()) && !PyList_Check(item.ptr())) return {ToSequenceId(item)};
  if (PySequence_Fast_GET_SIZE(item.ptr()) != 2) {
    RaiseArgumentTypeError("each item of a step", "a sequence or (sequence, tokens)", item);
  }
  return {
      ToSequenceId(PySequence_Fast_GET_ITEM(item.ptr(), 0)),
      CastArgument<int32_t>(PySequence_Fast_GET_ITEM(item.ptr(), 1), "tokens", "a 32-bit integer")};
}

bool IsMapping(nb::handle object) {
  return !PyList_Check(object.ptr()) && !object.is_none() && nb::hasattr(object, "items");
}

// Calls `apply(extend, value)` for each entry of `mapping`, whose keys are the step's sequences.
template <typename Function>
void ApplyPerSequenceOption(nb::handle mapping, const char* name,
                            std::vector<client::Extend>& extends, Function apply) {
  if (mapping.is_none()) return;
  if (!IsMapping(mapping)) RaiseArgumentTypeError(name, "a dict keyed by sequence", mapping);
  absl::flat_hash_map<uint64_t, client::Extend*> extends_by_id;
  for (client::Extend& extend : extends) extends_by_id[extend.sequence] = &extend;
  for (const nb::handle entry : mapping.attr("items")()) {
    const uint64_t id = ToSequenceId(entry[0]);
    if (!extends_by_id.contains(id)) {
      RaiseError(InvalidArgument("%s names sequence %d, which is not in the step", name, id));
    }
    apply(*extends_by_id[id], entry[1]);
  }
}

}  // namespace

StepArguments ToStepArguments(nb::handle items, nb::handle lookahead, nb::handle trees,
                              bool clip_to_prompt) {
  StepArguments arguments;
  std::vector<client::Extend>& extends = arguments.extends;
  extends.reserve(nb::len_hint(items));
  const bool is_uniform = !lookahead.is_none() && !IsMapping(lookahead);
  const int32_t uniform_lookahead =
      is_uniform ? CastArgument<int32_t>(lookahead, "lookahead", "an integer") : 0;
  arguments.items = IsMapping(items) ? items.attr("items")() : nb::borrow(items);
  if (PyIter_Check(arguments.items.ptr()) != 0) arguments.items = nb::list(arguments.items);
  for (const nb::handle item : arguments.items) {
    client::Extend& extend = extends.emplace_back(ToExtend(item));
    extend.lookahead = uniform_lookahead;
    extend.clip_to_prompt = clip_to_prompt && extend.tokens > 1;
  }
  const auto set_lookahead = [](client::Extend& extend, nb::handle row_count) {
    extend.lookahead = CastArgument<int32_t>(row_count, "lookahead", "an integer");
  };
  if (!is_uniform) ApplyPerSequenceOption(lookahead, "lookahead", extends, set_lookahead);
  ApplyPerSequenceOption(trees, "trees", extends, [&](client::Extend& extend, nb::handle tree) {
    auto& parents = arguments.tree_parents.emplace_front();
    AppendIntegers(tree, "parents", parents);
    if (parents.empty()) {
      RaiseError(InvalidArgument("the tree of sequence %d has no parents; a root's parent is -1",
                                 extend.sequence));
    }
    extend.parents = parents;
    extend.clip_to_prompt = false;
  });
  return arguments;
}

std::vector<client::SequenceIds> ToSequenceIds(nb::handle ids,
                                               google::protobuf::RepeatedField<uint32_t>& storage) {
  std::vector<client::SequenceIds> sequence_ids;
  std::vector<int> offsets = {0};
  for (const auto [sequence, token_ids] : nb::borrow<nb::dict>(ids)) {
    AppendIntegers(token_ids, "ids", storage);
    sequence_ids.push_back({ToSequenceId(sequence)});
    offsets.push_back(storage.size());
  }
  for (size_t index = 0; index < sequence_ids.size(); ++index) {
    sequence_ids[index].ids =
        client::TokenIds(storage).first(offsets[index + 1]).subspan(offsets[index]);
  }
  return sequence_ids;
}

}  // namespace kvkeep
