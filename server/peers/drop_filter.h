// Prevents a receiver from fetching pages of a scope that it has dropped. The receiver sends the
// age of its drop, so the two hosts' clocks need not be synchronized.
#pragma once

#include <optional>
#include <string>

#include "absl/time/time.h"
#include "kvkeep/v1/peer.pb.h"
#include "server/pool/pool.h"

namespace kvkeep {

// Stores the age of the receiver's last drop of `scope` in `request`. Leaves `request` unchanged if
// `pool` has never dropped `scope`.
void SetScopeDropAge(Pool& pool, const std::string& scope, v1::LoanRequest& request);

// Selects, at the sender, the pages that were provably written after the receiver's drop.
class DropFilter {
 public:
  // Construct the filter before referencing pages. Otherwise a concurrent drop at the sender would
  // allow pages that were referenced before that drop.
  DropFilter(Pool& pool, const std::string& scope, const v1::LoanRequest& request);

  // REQUIRES: the caller holds a reference to `page`.
  bool AllowsPage(const PoolState& state, PageId page) const {
    return !cutoff_ || state.GetPageComputeTime(page) > *cutoff_;
  }

 private:
  // A time on this host's clock that is no earlier than the drop; std::nullopt allows every page.
  std::optional<absl::Time> cutoff_;
};

}  // namespace kvkeep
