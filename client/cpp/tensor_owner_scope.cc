#include "client/cpp/tensor_owner_scope.h"

#include <utility>

namespace kvkeep::client {
namespace {

thread_local TensorOwnerScope* current_owner_scope = nullptr;

}  // namespace

TensorOwnerScope::TensorOwnerScope(std::function<std::shared_ptr<void>()> make_owner)
    : make_owner_(std::move(make_owner)), outer_(std::exchange(current_owner_scope, this)) {}

TensorOwnerScope::~TensorOwnerScope() {
  current_owner_scope = outer_;
  if (requested_owner_ != nullptr) *requested_owner_ = make_owner_();
}

std::shared_ptr<void> TensorOwnerScope::RequestOwner() {
  if (current_owner_scope == nullptr) return nullptr;
  auto& owner = current_owner_scope->requested_owner_;
  if (owner == nullptr) owner = std::make_shared<std::shared_ptr<void>>();
  return owner;
}

}  // namespace kvkeep::client
