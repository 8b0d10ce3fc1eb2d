#include "client/python/src/page_arguments.h"

#include <string>

#include "absl/cleanup/cleanup.h"
#include "client/python/src/value_conversions.h"

namespace kvkeep {
namespace {

// Returns the items of `values`. A string or bytes object is rejected, although it is iterable.
nb::tuple ToItemTuple(nb::handle values, const char* name, const char* expected) {
  PyObject* const object = values.ptr();
  if (PyUnicode_Check(object) || PyBytes_Check(object) || PyByteArray_Check(object) ||
      !nb::isinstance<nb::iterable>(values)) {
    RaiseArgumentTypeError(name, expected, values);
  }
  return nb::tuple(values);
}

std::string ToPageKey(nb::handle key, const char* name) {
  if (PyBytes_Check(key.ptr())) {
    return std::string(PyBytes_AS_STRING(key.ptr()), PyBytes_GET_SIZE(key.ptr()));
  }
  Py_buffer view;
  if (PyObject_GetBuffer(key.ptr(), &view, PyBUF_FULL_RO) != 0) {
    PyErr_Clear();
    RaiseArgumentTypeError(name, "bytes", key);
  }
  const absl::Cleanup release = [&view] { PyBuffer_Release(&view); };
  // NumPy's integer scalars are buffers too.
  if (view.ndim != 1 || view.itemsize != 1) RaiseArgumentTypeError(name, "bytes", key);
  std::string bytes(view.len, '\0');
  if (PyBuffer_ToContiguous(bytes.data(), &view, view.len, 'C') != 0) nb::raise_python_error();
  return bytes;
}

v1::PublishedPage ToPublishedPage(nb::handle entry) {
  constexpr char kExpected[] = "(key, parent_key, page[, tokens[, media]])";
  const nb::tuple fields = ToItemTuple(entry, "each item of entries", kExpected);
  if (fields.size() < 3 || fields.size() > 5) {
    RaiseError(
        InvalidArgument("an item of entries has %d fields; expected %s", fields.size(), kExpected));
  }
  v1::PublishedPage page;
  page.set_key(ToPageKey(fields[0], "key"));
  if (!fields[1].is_none()) page.set_parent_key(ToPageKey(fields[1], "parent_key"));
  page.set_page(ToInteger<int32_t>(fields[2], "page"));
  if (fields.size() > 3) AppendIntegers(fields[3], "tokens", *page.mutable_tokens());
  if (fields.size() > 4) AppendMedia(fields[4], *page.mutable_media());
  return page;
}

void AddKeys(nb::handle keys, v1::Prompt& prompt) {
  for (const nb::handle key : ToItemTuple(keys, "keys", "a sequence of bytes objects")) {
    prompt.add_keys(ToPageKey(key, "each item of keys"));
  }
}

}  // namespace

v1::Prompt ToKeyList(nb::handle scope, nb::handle keys, nb::handle tokens, nb::handle media) {
  v1::Prompt key_list;
  key_list.set_scope(ToScope(scope));
  AddKeys(keys, key_list);
  AppendIntegers(tokens, "tokens", *key_list.mutable_tokens());
  AppendMedia(media, *key_list.mutable_media());
  return key_list;
}

v1::Prompt ToPromptOrKeyList(nb::handle tokens, nb::handle scope, const nb::kwargs& keywords) {
  const nb::object keys = keywords.empty() ? nb::none() : keywords.attr("pop")("keys", nb::none());
  if (keys.is_none() && tokens.is_none()) {
    RaiseArgumentTypeError("tokens", "a sequence of token ids unless keys is given", tokens);
  }
  v1::Prompt prompt = ToPrompt(tokens, scope, keywords);
  if (!keys.is_none()) AddKeys(keys, prompt);
  return prompt;
}

std::vector<v1::PublishedPage> ToPublishedPages(nb::handle entries) {
  const nb::tuple items = ToItemTuple(entries, "entries", "a sequence of tuples");
  std::vector<v1::PublishedPage> pages;
  pages.reserve(items.size());
  for (const nb::handle entry : items) pages.push_back(ToPublishedPage(entry));
  return pages;
}

uint64_t ToFence(nb::handle fence) {
  const auto value = ToInteger<int64_t>(fence, "fence");
  if (value < 0) RaiseError(InvalidArgument("fence is %d, but must not be negative", value));
  return value;
}

std::vector<uint64_t> ToWorkerIds(nb::handle workers) {
  std::vector<uint64_t> ids;
  for (const nb::handle id : ToItemTuple(workers, "workers", "a sequence of worker ids")) {
    ids.push_back(CastArgument<uint64_t>(id, "each item of workers", "the value of Worker.id"));
  }
  return ids;
}

}  // namespace kvkeep
