// Lets an interrupted launch by the daemon keep the caller's tensors allocated.
#pragma once

#include <functional>
#include <memory>

namespace kvkeep::client {

// The daemon cannot stop a kernel that it has started, and it writes cudaMalloc memory directly.
// A call on this thread whose launch writes such memory therefore ignores its timeout and its
// InterruptScope until the kernels finish, unless a TensorOwnerScope exists. With a scope, the call
// returns immediately, and the scope's destructor calls `make_owner`. The client holds the result,
// which must keep all of the launch's tensors allocated, until the kernels have finished. The
// result may be destroyed on any thread.
//
// Scopes nest, and the innermost scope applies.
class TensorOwnerScope {
 public:
  explicit TensorOwnerScope(std::function<std::shared_ptr<void>()> make_owner);
  TensorOwnerScope(const TensorOwnerScope&) = delete;
  TensorOwnerScope& operator=(const TensorOwnerScope&) = delete;
  ~TensorOwnerScope();

 private:
  friend class LaunchChannel;

  // Returns an object that will hold the result of the innermost scope's `make_owner`, or null if
  // this thread has no scope.
  static std::shared_ptr<void> RequestOwner();

  std::function<std::shared_ptr<void>()> make_owner_;
  TensorOwnerScope* outer_;
  std::shared_ptr<std::shared_ptr<void>> requested_owner_;
};

}  // namespace kvkeep::client
