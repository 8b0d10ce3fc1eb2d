// Converts Python arguments to the kernel arguments that kernels/ops/named_arguments.h lists.
#pragma once

#include <cstdint>
#include <forward_list>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "client/python/src/tensor_borrower.h"
#include "kernels/ops/named_arguments.h"

namespace kvkeep {

inline bool IsListOrTuple(nb::handle object) {
  return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
}

// Identifies who supplies the cache, its scales, the slots, the RoPE table and the error flag. With
// kPool, the worker sets those fields, and their keywords are rejected, as are `stream` and
// `daemon`.
enum class CacheOwner : uint8_t { kCaller, kPool };

// The storage that kernel arguments point into. It must outlive the launch, and must be destroyed
// with the GIL held.
struct KernelCall {
  TensorBorrower tensors;
  nb::handle stream = nb::none();
  nb::handle daemon = nb::none();

  std::vector<int32_t> mrope_axes;
  std::vector<Tensor> caches;
  nb::object cache_objects;
  std::forward_list<std::vector<int64_t>> lists;
};

// The arguments of launches that outlive the Python calls that made them: deferred launches, and
// launches that were interrupted after the daemon had started them.
class RetainedArguments {
 public:
  // Requires the GIL. The result may be destroyed on any thread, with or without the GIL.
  static std::shared_ptr<RetainedArguments> Create();
  static std::shared_ptr<RetainedArguments> Create(KernelCall call,
                                                   std::initializer_list<nb::handle> objects);

  // Takes ownership of `call` and a reference to each of `objects`. The result remains valid for
  // the lifetime of this object. Requires the GIL.
  KernelCall& AddCall(KernelCall call, std::initializer_list<nb::handle> objects);

 private:
  std::list<KernelCall> calls_;
  nb::list objects_;
};

// The To*Args functions ignore a keyword whose value is None, and raise for an unknown keyword, a
// value of the wrong type, and a read-only array that the kernel would write. The kernel validates
// the shapes.
RopeAppendArgs ToRopeAppendArgs(nb::handle q, nb::handle k, nb::handle v,
                                const nb::kwargs& keywords, CacheOwner owner, KernelCall& call);
MlaRopeAppendArgs ToMlaRopeAppendArgs(nb::handle q, nb::handle latent, const nb::kwargs& keywords,
                                      CacheOwner owner, KernelCall& call);
// `pages` is a pool tensor, a list of cache tensors, or None. Index arguments may be Python lists.
CopyBlocksArgs ToCopyBlocksArgs(nb::handle pages, nb::handle sources, nb::handle destinations,
                                const nb::kwargs& keywords, CacheOwner owner, KernelCall& call);

// Each Describe*Keywords function returns a docstring section with one line per keyword.
std::string DescribeRopeAppendKeywords(CacheOwner owner);
std::string DescribeMlaRopeAppendKeywords(CacheOwner owner);
std::string DescribeCopyBlocksKeywords(CacheOwner owner);

}  // namespace kvkeep
