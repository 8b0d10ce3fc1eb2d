// A tensor together with the owner of its memory.
#pragma once

#include <memory>

#include "kernels/base/tensor.h"

namespace kvkeep::client {

// The memory of `tensor` remains valid while any copy of `owner` exists.
struct Array {
  Tensor tensor;
  std::shared_ptr<void> owner;
};

}  // namespace kvkeep::client
