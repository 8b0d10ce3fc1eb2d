// Scoped ownership of references to a pool's pages.
#pragma once

#include <memory>
#include <utility>

#include "server/state/journaled_state.h"

namespace kvkeep {

// Owns a read of the cache, and ends it on destruction, which releases the read's pages.
// REQUIRES: it is destroyed before the pool, without `state_mutex` held.
class PageRefGuard {
 public:
  PageRefGuard() = default;
  // `dependent` is kept alive until the pages have been released.
  PageRefGuard(JournaledState& state, PageRefId read_id, std::shared_ptr<const void> dependent = {})
      : state_(&state), read_id_(read_id), dependent_(std::move(dependent)) {}
  PageRefGuard(PageRefGuard&& other) noexcept { *this = std::move(other); }
  // The previous references of this guard are released when `other` is destroyed.
  PageRefGuard& operator=(PageRefGuard&& other) noexcept {
    std::swap(state_, other.state_);
    std::swap(read_id_, other.read_id_);
    std::swap(dependent_, other.dependent_);
    return *this;
  }

  ~PageRefGuard() {
    if (state_ == nullptr) return;
    v1::Record record;
    record.set_end_read(std::to_underlying(read_id_));
    const JournaledState::PollingGuard guard(*state_);
    state_->ApplyAndLog(record).IgnoreError();
  }

  PageRefId read_id() const { return read_id_; }

 private:
  JournaledState* state_ = nullptr;
  PageRefId read_id_ = {};
  std::shared_ptr<const void> dependent_;
};

}  // namespace kvkeep
