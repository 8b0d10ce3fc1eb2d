// Lets a thread interrupt the library calls in which it blocks.
#pragma once

#include <functional>

namespace kvkeep::client {

// While the scope exists, a library call that blocks on this thread calls `is_interrupted` every
// 100 ms, and returns kCancelled once `is_interrupted` has returned true. Scopes nest, and the
// innermost scope applies. An empty function disables interruption.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<bool()> is_interrupted);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

  // Returns whether this thread's waits can be interrupted.
  static bool IsActive();
  // Returns whether `is_interrupted` has returned true.
  bool interrupted() const { return interrupted_; }

 private:
  friend class Deadline;

  // Returns whether the innermost scope is interrupted. Calls the scope's `is_interrupted` unless
  // it has already returned true.
  static bool PollCurrentScope();

  std::function<bool()> is_interrupted_;
  InterruptScope* outer_;
  bool interrupted_ = false;
};

}  // namespace kvkeep::client
