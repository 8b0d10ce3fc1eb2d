// The functions that add kvkeep's classes to the extension module.
//
// The bindings define no docstrings: WrapFunctions attaches the docstrings of the .pyi stubs.
#pragma once

#include <nanobind/nanobind.h>

namespace kvkeep {

void BindTensor(nanobind::module_& module);
void BindOps(nanobind::module_& module);
void BindSequence(nanobind::module_& module);
void BindStep(nanobind::module_& module);
void BindBatch(nanobind::module_& module);
void BindPlan(nanobind::module_& module);
void BindWorker(nanobind::module_& module);
void BindPool(nanobind::module_& module);
void BindPageLease(nanobind::module_& module);  // Must follow BindPool.
void BindClient(nanobind::module_& module);

// Declares a parameter whose default is None.
inline auto MakeOptionalArg(const char* name) { return nanobind::arg(name) = nanobind::none(); }

}  // namespace kvkeep
