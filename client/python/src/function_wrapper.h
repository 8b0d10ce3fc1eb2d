// Post-processes the functions and classes that nanobind has created.
#pragma once

#include <nanobind/nanobind.h>

namespace kvkeep {

// Wraps every function and method of `module`, its submodules and their classes, except
// constructors, so that they raise kvkeep.WrongType instead of TypeError. nanobind raises TypeError
// for arguments that match no signature. A successful call costs one more indirect jump.
//
// Also sets the docstrings of all functions, classes and properties from the .pyi stubs. Call it
// after everything has been bound.
void WrapFunctions(nanobind::module_& module);

}  // namespace kvkeep
