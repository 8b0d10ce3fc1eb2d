// Converts Python arrays to tensors. All functions require the GIL, and raise on failure.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "client/python/src/errors.h"
#include "kernels/base/tensor.h"

namespace kvkeep {

// The C++ type of `kvkeep.Tensor`. The memory stays valid while `owner` exists, and every array
// that is exported from the tensor shares `owner`. `owner` may be destroyed on any thread, with or
// without the GIL.
struct OwnedTensor {
  Tensor tensor;
  std::shared_ptr<void> owner;
  bool writable = true;
};

// Borrows the tensor arguments of one call. The tensors are valid while both the borrower and the
// Python arguments exist.
class TensorBorrower {
 public:
  // Returns an absent tensor for None, and shape [1] for a scalar array. Errors refer to `name`.
  Tensor BorrowInput(nb::handle object, const char* name);
  // Like BorrowInput, but rejects a read-only array.
  Tensor BorrowOutput(nb::handle object, const char* name);
  // Raises if the input called `name` was read-only. Required for an input that is modified in
  // place.
  void CheckInputWritable(absl::string_view name) const;
  bool has_read_only_input() const { return !read_only_names_.empty(); }

  // Returns `stream` unless it is None. Otherwise returns the current stream of the first CUDA
  // tensor's framework, or the default stream if all tensors are on the host.
  Stream ChooseStream(nb::handle stream) const;

  // Returns a tensor that owns a reference to `object`. If `dtype` is set, integers of the same
  // width are reinterpreted as that type.
  static OwnedTensor RetainTensor(nb::handle object, const char* name,
                                  std::optional<DType> dtype = {});

 private:
  struct ForeignArray;

  void ImportArray(nb::handle object, const char* name, ForeignArray& array);
  void ImportCapsule(nb::handle object, const char* name, ForeignArray& array);

  std::vector<nb::object> capsules_;
  std::vector<const char*> read_only_names_;
  nb::handle first_cuda_array_;
  DeviceId device_;
};

}  // namespace kvkeep
