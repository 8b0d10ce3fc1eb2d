// Tables that map names to the members of the kernels' argument structs. The names are the Python
// keyword arguments and the argument names of the Launch RPC.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "absl/types/span.h"
#include "kernels/ops/copy_blocks.h"
#include "kernels/ops/mla_rope_append.h"
#include "kernels/ops/rope_append.h"

namespace kvkeep {

// A pointer to one member of an argument struct.
using ArgumentField = std::variant<Tensor*, bool*, int32_t*, float*, Scale*, std::optional<Scale>*,
                                   Pairing*, absl::Span<const int32_t>*, absl::Span<const Tensor>*>;

enum class ArgumentAccess : uint8_t {
  kRead,
  kWrite,
  kInPlace,  // Written unless a separate output is given; see IsWritten.
};

template <typename Args>
struct Argument {
  const char* name;
  ArgumentField (*field)(Args&);
  ArgumentAccess access;
  bool set_by_pool;  // In a launch on a pool, the pool supplies this argument.
  const char* doc;
};

// Returns the argument table of RopeAppendArgs, MlaRopeAppendArgs or CopyBlocksArgs.
template <typename Args>
absl::Span<const Argument<Args>> GetArguments();

// Returns whether a launch writes `tensor`, which must be a member of `args` with access kInPlace.
bool IsWritten(const RopeAppendArgs& args, const Tensor& tensor);
bool IsWritten(const MlaRopeAppendArgs& args, const Tensor& tensor);
inline bool IsWritten(const CopyBlocksArgs& /*args*/, const Tensor& /*tensor*/) { return true; }

// Overloads that launch each of the three kernels, for code that is generic over the argument type.
inline absl::Status LaunchKernel(const RopeAppendArgs& args, Stream stream) {
  return RopeAppend(args, stream);
}
inline absl::Status LaunchKernel(const MlaRopeAppendArgs& args, Stream stream) {
  return MlaRopeAppend(args, stream);
}
inline absl::Status LaunchKernel(const CopyBlocksArgs& args, Stream stream) {
  return CopyBlocks(args, stream);
}

}  // namespace kvkeep
