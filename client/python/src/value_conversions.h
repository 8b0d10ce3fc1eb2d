// Converts between Python values and the client library's types. All functions require the GIL,
// and raise on failure.
#pragma once

#include <cstdint>
#include <string>

#include "client/cpp/pool.h"
#include "client/python/src/tensor_borrower.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {

// Returns the function `name` of the module kvkeep._values.
nb::object GetConversionFunction(const char* name);

// Converts an integer of argument `name`. `expected` is for RaiseArgumentTypeError. T is int32_t or
// int64_t.
template <typename T>
T ToInteger(nb::handle item, const char* name, const char* expected = "an integer");
// Appends `values` to `output`. `values` is None, an integer, or a sequence or array of integers.
// T is int32_t or uint32_t.
template <typename T>
void AppendIntegers(nb::handle values, const char* name,
                    google::protobuf::RepeatedField<T>& output);

google::protobuf::RepeatedField<uint32_t> ToTokenIds(nb::handle ids);
// Appends `spans`, which is None or an iterable of (begin, length, digest), to `output`.
void AppendMedia(nb::handle spans, google::protobuf::RepeatedPtrField<v1::MediaSpan>& output);
std::string ToScope(nb::handle scope);
// Returns an empty name for None.
std::string ToPeer(nb::handle peer);
v1::Window ToWindow(int32_t tokens, int32_t sink_tokens, bool relative_positions);
// Raises for a keyword that does not describe a prompt.
v1::Prompt ToPrompt(nb::handle tokens, nb::handle scope, const nb::kwargs& keywords);
// PopResidentOnlyKeyword and PopPeer remove `resident_only` or `peer` from `keywords`, and return
// the keyword's value or default.
bool PopResidentOnlyKeyword(const nb::kwargs& keywords);
std::string PopPeer(const nb::kwargs& keywords);

// Accepts a kvkeep.Sequence or its id.
uint64_t ToSequenceId(nb::handle sequence);
// Accepts a dtype's name, or a NumPy or PyTorch dtype.
DType ToDType(nb::handle dtype);

// Sets the fields of `message` that the dict `fields` names.
void FromPython(nb::handle fields, google::protobuf::Message& message);
// Returns a SimpleNamespace with the fields of `message`.
nb::object ToPython(const google::protobuf::Message& message);
// Returns a kvkeep.Tensor, or None if the tensor is absent.
nb::object ToPython(client::Array array);
// Returns a pair of tensors, or only the keys for MLA.
nb::object ToPython(client::KeysAndValues keys_and_values);

template <typename T>
nb::list ToList(absl::Span<const T> values) {
  nb::list list;
  for (const T value : values) list.append(value);
  return list;
}

}  // namespace kvkeep
