// The extension module `kvkeep._core`.
#include "client/python/src/bindings.h"
#include "client/python/src/errors.h"
#include "client/python/src/function_wrapper.h"

NB_MODULE(_core, module) {
  // Frameworks keep tensors until after interpreter shutdown, which nanobind would report as leaks.
  nanobind::set_leak_warnings(false);
  kvkeep::BindErrors(module);
  kvkeep::BindTensor(module);
  kvkeep::BindOps(module);
  kvkeep::BindSequence(module);
  kvkeep::BindStep(module);
  kvkeep::BindBatch(module);
  kvkeep::BindPlan(module);
  kvkeep::BindWorker(module);
  kvkeep::BindPool(module);
  kvkeep::BindPageLease(module);
  kvkeep::BindClient(module);
  kvkeep::WrapFunctions(module);
}
