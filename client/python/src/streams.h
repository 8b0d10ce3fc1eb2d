// Determines the CUDA stream of a call from Python. Both functions require the GIL.
#pragma once

#include <optional>

#include "client/python/src/errors.h"
#include "kernels/base/tensor.h"

namespace kvkeep {

// Returns the current stream of `device`: CuPy's stream if `tensor` is a CuPy array, and otherwise
// the stream of PyTorch or CuPy, whichever is imported, in that order. Falls back to the default
// stream.
Stream GetCurrentStream(DeviceId device, nb::handle tensor = {});

// Converts a `stream` argument, which is an integer or an object with `cuda_stream` or
// `__cuda_stream__`. Returns nullopt for None.
std::optional<Stream> ToStream(nb::handle stream);

}  // namespace kvkeep
