#include "client/python/src/function_wrapper.h"

#include <structmember.h>

#include <cstddef>
#include <string>

#include "client/python/src/errors.h"

namespace kvkeep {
namespace {

// A Python callable that forwards to a nanobind function or method.
struct FunctionWrapper {
  PyObject base;
  vectorcallfunc call;
  PyObject* function;
  PyObject* docstring;  // Null if the stubs have no docstring for the function.
};

FunctionWrapper& ToWrapper(PyObject* self) { return *reinterpret_cast<FunctionWrapper*>(self); }

PyObject* CallWrappedFunction(PyObject* self, PyObject* const* args, size_t arg_count,
                              PyObject* keyword_names) {
  PyObject* result = PyObject_Vectorcall(ToWrapper(self).function, args, arg_count, keyword_names);
  if (result == nullptr) [[unlikely]] {
    ConvertPendingTypeError();
  }
  return result;
}

// Forwards all attributes to the function, except that `__doc__` includes the stub's docstring.
PyObject* GetWrapperAttribute(PyObject* self, PyObject* name) {
  const FunctionWrapper& wrapper = ToWrapper(self);
  if (wrapper.docstring != nullptr && PyUnicode_CompareWithASCIIString(name, "__doc__") == 0) {
    return Py_NewRef(wrapper.docstring);
  }
  return PyObject_GetAttr(wrapper.function, name);
}

PyObject* BindWrapperToInstance(PyObject* self, PyObject* instance, PyObject* /*type*/) {
  return instance == nullptr ? Py_NewRef(self) : PyMethod_New(self, instance);
}

void DeallocateWrapper(PyObject* self) {
  const nb::object type = nb::steal(reinterpret_cast<PyObject*>(Py_TYPE(self)));
  Py_DECREF(ToWrapper(self).function);
  Py_XDECREF(ToWrapper(self).docstring);
  PyObject_Free(self);
}

nb::object MakeWrapperType() {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(FunctionWrapper, call), READONLY, nullptr}, {}};
  PyType_Slot slots[] = {{Py_tp_members, members},
                         {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                         {Py_tp_getattro, reinterpret_cast<void*>(GetWrapperAttribute)},
                         {Py_tp_descr_get, reinterpret_cast<void*>(BindWrapperToInstance)},
                         {Py_tp_dealloc, reinterpret_cast<void*>(DeallocateWrapper)},
                         {}};
  PyType_Spec spec = {"kvkeep.function", sizeof(FunctionWrapper), 0,
                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL |
                          Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_IMMUTABLETYPE |
                          Py_TPFLAGS_DISALLOW_INSTANTIATION,
                      slots};
  nb::object type = nb::steal(PyType_FromSpec(&spec));
  if (!type) nb::raise_python_error();
  return type;
}

// Inserts `stub_docstring` after the signature in nanobind's docstring, which is the signature,
// optionally followed by a blank line and the keyword list.
nb::object MergeDocstrings(nb::handle function, nb::handle stub_docstring) {
  const nb::object parts = function.attr("__doc__").attr("partition")("\n\n");
  return nb::str("{}\n\n{}{}{}").format(parts[0], stub_docstring, parts[1], parts[2]);
}

nb::object MakeWrapper(nb::handle wrapper_type, nb::handle function, nb::handle stub_docstring) {
  nb::object docstring = stub_docstring ? MergeDocstrings(function, stub_docstring) : nb::object();
  FunctionWrapper* wrapper =
      PyObject_New(FunctionWrapper, reinterpret_cast<PyTypeObject*>(wrapper_type.ptr()));
  if (wrapper == nullptr) nb::raise_python_error();
  wrapper->call = CallWrappedFunction;
  wrapper->function = Py_NewRef(function.ptr());
  wrapper->docstring = docstring.release().ptr();
  return nb::steal(&wrapper->base);
}

// `scope` is a module or a class. `docstrings` is keyed by `name_prefix` and a member's name.
void WrapMembers(nb::handle scope, const std::string& name_prefix, nb::handle docstrings,
                 nb::handle wrapper_type) {
  const bool is_module = PyModule_Check(scope.ptr());
  for (const nb::handle item : nb::list(scope.attr("__dict__").attr("items")())) {
    const nb::str name(item[0]);
    const nb::object member = item[1];
    if (name.equal(nb::str("__init__"))) continue;  // nanobind calls `__init__` without a lookup.
    const std::string qualified_name = name_prefix + name.c_str();
    const nb::handle docstring = PyDict_GetItemString(docstrings.ptr(), qualified_name.c_str());
    const absl::string_view type_name = Py_TYPE(member.ptr())->tp_name;
    if (type_name == (is_module ? "nanobind.nb_func" : "nanobind.nb_method")) {
      nb::setattr(scope, name, MakeWrapper(wrapper_type, member, docstring));
      continue;
    }
    if (docstring && (member.is_type() || type_name == "property")) {
      member.attr("__doc__") = docstring;
    }
    if (PyModule_Check(member.ptr()) || (member.is_type() && nb::type_check(member))) {
      WrapMembers(member, qualified_name + ".", docstrings, wrapper_type);
    }
  }
}

}  // namespace

void WrapFunctions(nb::module_& module) {
  const nb::object docstrings =
      nb::module_::import_("kvkeep._docstrings").attr("load_docstrings")();
  WrapMembers(module, "", docstrings, MakeWrapperType());
}

}  // namespace kvkeep
