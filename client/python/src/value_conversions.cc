#include "client/python/src/value_conversions.h"

#include <nanobind/stl/string.h>

#include <limits>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "client/cpp/json.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

template <typename T>
[[noreturn]] void RaiseRangeError(const char* name, nb::handle value) {
  RaiseError(InvalidArgument("%s has %s, which is outside the range from %d to %d", name,
                             nb::repr(value).c_str(), std::numeric_limits<T>::min(),
                             std::numeric_limits<T>::max()));
}

template <typename From, typename T>
void AppendArray(const Tensor& array, const char* name,
                 google::protobuf::RepeatedField<T>& output) {
  output.Reserve(output.size() + array.shape[0]);
  T* const destination = output.AddNAlreadyReserved(array.shape[0]);
  for (int64_t i = 0; i < array.shape[0]; ++i) {
    const From value = array.as<From>()[i * array.strides[0]];
    if (!std::in_range<T>(value)) RaiseRangeError<T>(name, nb::int_(value));
    destination[i] = static_cast<T>(value);
  }
}

// Appends positions of shape [tokens] or [3, tokens].
void AppendPositions(nb::handle rows, google::protobuf::RepeatedField<int32_t>& output) {
  for (const nb::handle row : GetConversionFunction("to_rows")(rows))
    AppendIntegers(row, "positions", output);
}

}  // namespace

nb::object GetConversionFunction(const char* name) {
  return nb::module_::import_("kvkeep._values").attr(name);
}

template <typename T>
T ToInteger(nb::handle item, const char* name, const char* expected) {
  int overflow = 0;
  const int64_t value = PyLong_AsLongAndOverflow(item.ptr(), &overflow);
  if (value == -1 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    RaiseArgumentTypeError(name, expected, item);
  }
  if (overflow != 0 || !std::in_range<T>(value)) RaiseRangeError<T>(name, item);
  return static_cast<T>(value);
}

template int32_t ToInteger(nb::handle, const char*, const char*);
template int64_t ToInteger(nb::handle, const char*, const char*);

template <typename T>
void AppendIntegers(nb::handle values, const char* name,
                    google::protobuf::RepeatedField<T>& output) {
  if (values.is_none()) return;
  if (PyLong_Check(values.ptr())) return output.Add(ToInteger<T>(values, name));
  if (!PyList_Check(values.ptr()) && !PyTuple_Check(values.ptr())) {
    // The result is either an array that can be read without a copy, or a list.
    const nb::object converted = GetConversionFunction("to_integers")(values, name);
    if (PyList_Check(converted.ptr())) return AppendIntegers(converted, name, output);
    TensorBorrower borrower;
    const Tensor array = borrower.BorrowInput(converted, name);
    return array.dtype == DType::kInt32 ? AppendArray<int32_t>(array, name, output)
                                        : AppendArray<int64_t>(array, name, output);
  }
  output.Reserve(output.size() + PySequence_Fast_GET_SIZE(values.ptr()));
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(values.ptr()); ++i) {
    output.Add(ToInteger<T>(PySequence_Fast_GET_ITEM(values.ptr(), i), name, "integers"));
  }
}

template void AppendIntegers(nb::handle, const char*, google::protobuf::RepeatedField<int32_t>&);
template void AppendIntegers(nb::handle, const char*, google::protobuf::RepeatedField<uint32_t>&);

google::protobuf::RepeatedField<uint32_t> ToTokenIds(nb::handle ids) {
  google::protobuf::RepeatedField<uint32_t> field;
  AppendIntegers(ids, "ids", field);
  return field;
}

void AppendMedia(nb::handle spans, google::protobuf::RepeatedPtrField<v1::MediaSpan>& output) {
  if (spans.is_none()) return;
  for (const nb::handle span : spans) {
    if (!PySequence_Check(span.ptr()) || nb::len(span) != 3) {
      RaiseArgumentTypeError("each item of media", "(begin, length, digest)", span);
    }
    v1::MediaSpan& media = *output.Add();
    media.set_begin(ToInteger<int32_t>(span[0], "media"));
    media.set_length(ToInteger<int32_t>(span[1], "media"));
    nb::bytes digest;
    media.set_digest(nb::try_cast(span[2], digest)
                         ? std::string(digest.c_str(), digest.size())
                         : CastArgument<std::string>(span[2], "a digest", "bytes or text"));
  }
}

std::string ToScope(nb::handle scope) {
  return CastArgument<std::string>(scope, "scope", "text that names the weights");
}

std::string ToPeer(nb::handle peer) {
  return peer.is_none() ? "" : CastArgument<std::string>(peer, "peer", "a peer's name");
}

v1::Window ToWindow(int32_t tokens, int32_t sink_tokens, bool relative_positions) {
  v1::Window window;
  window.set_tokens(tokens);
  window.set_sink_tokens(sink_tokens);
  window.set_relative_positions(relative_positions);
  return window;
}

v1::Prompt ToPrompt(nb::handle tokens, nb::handle scope, const nb::kwargs& keywords) {
  v1::Prompt prompt;
  prompt.set_scope(ToScope(scope));
  if (PyLong_Check(tokens.ptr()))
    RaiseArgumentTypeError("tokens", "a sequence of token ids", tokens);
  AppendIntegers(tokens, "tokens", *prompt.mutable_tokens());
  for (const auto [key, value] : keywords) {
    const std::string name = nb::cast<std::string>(key);
    if (value.is_none()) continue;
    if (name == "media") {
      AppendMedia(value, *prompt.mutable_media());
    } else if (name == "positions") {
      AppendPositions(value, *prompt.mutable_positions());
    } else if (name == "max_tokens") {
      prompt.set_max_tokens(ToInteger<int32_t>(value, "max_tokens"));
      if (prompt.max_tokens() == 0)
        RaiseError(InvalidArgument("max_tokens is 0, and must be positive"));
    } else if (name == "rope_mode") {
      RaiseIfError(client::FromJson({{name, CastArgument<std::string>(value, "rope_mode", "text")}},
                                    prompt));
    } else if (name == "window") {
      prompt.mutable_window()->set_tokens(ToInteger<int32_t>(value, "window"));
    } else if (name == "sink_tokens") {
      prompt.mutable_window()->set_sink_tokens(ToInteger<int32_t>(value, "sink_tokens"));
    } else if (name == "relative_positions") {
      prompt.mutable_window()->set_relative_positions(
          CastArgument<bool>(value, name.c_str(), "a bool"));
    } else {
      PyErr_Format(PyExc_TypeError, "unknown keyword argument %R", key.ptr());
      nb::raise_python_error();
    }
  }
  return prompt;
}

bool PopResidentOnlyKeyword(const nb::kwargs& keywords) {
  if (keywords.empty()) return false;
  return CastArgument<bool>(keywords.attr("pop")("resident_only", false), "resident_only",
                            "a bool");
}

std::string PopPeer(const nb::kwargs& keywords) {
  return keywords.empty() ? "" : ToPeer(keywords.attr("pop")("peer", nb::none()));
}

uint64_t ToSequenceId(nb::handle sequence) {
  if (PyLong_Check(sequence.ptr()))
    return CastArgument<uint64_t>(sequence, "a sequence id", "unsigned");
  const client::Sequence* handle = nullptr;
  if (!nb::try_cast(sequence, handle, /*convert=*/false) || handle == nullptr) {
    RaiseArgumentTypeError("a sequence", "a kvkeep.Sequence", sequence);
  }
  return handle->id();
}

DType ToDType(nb::handle dtype) {
  return GetValueOrRaise(
      ParseDType(nb::cast<std::string>(GetConversionFunction("get_dtype_name")(dtype))));
}

void FromPython(nb::handle fields, google::protobuf::Message& message) {
  const auto text = nb::cast<std::string>(GetConversionFunction("to_json")(fields));
  const auto json = nlohmann::ordered_json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (json.is_discarded())
    RaiseError(InvalidArgument("an option is infinite, NaN, or not valid UTF-8: %s", Quote(text)));
  RaiseIfError(client::FromJson(json, message));
}

nb::object ToPython(const google::protobuf::Message& message) {
  return GetConversionFunction("from_json")(
      client::ToJson(message).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
}

nb::object ToPython(client::Array array) {
  if (!array.tensor.present()) return nb::none();
  return nb::cast(OwnedTensor{array.tensor, std::move(array.owner)});
}

nb::object ToPython(client::KeysAndValues keys_and_values) {
  nb::object keys = ToPython(std::move(keys_and_values.keys));
  if (!keys_and_values.values.tensor.present()) return keys;
  return nb::make_tuple(keys, ToPython(std::move(keys_and_values.values)));
}

}  // namespace kvkeep
