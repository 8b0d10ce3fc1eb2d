#include "client/cpp/interrupt_scope.h"

#include <utility>

namespace kvkeep::client {
namespace {

thread_local InterruptScope* current_interrupt_scope = nullptr;

}  // namespace

InterruptScope::InterruptScope(std::function<bool()> is_interrupted)
    : is_interrupted_(std::move(is_interrupted)),
      outer_(std::exchange(current_interrupt_scope, this)) {}

InterruptScope::~InterruptScope() { current_interrupt_scope = outer_; }

bool InterruptScope::IsActive() {
  return current_interrupt_scope != nullptr && current_interrupt_scope->is_interrupted_;
}

bool InterruptScope::PollCurrentScope() {
  if (!IsActive()) return false;
  InterruptScope& scope = *current_interrupt_scope;
  const InterruptScope no_recursion(nullptr);  // `is_interrupted_` may call the library.
  scope.interrupted_ = scope.interrupted_ || scope.is_interrupted_();
  return scope.interrupted_;
}

}  // namespace kvkeep::client
