// Transfers a sequence from a prefill daemon to a decode daemon. The receiver's admission has
// already fetched the indexed prefix. FetchSequenceSuffix fetches the remaining suffix, which
// includes the partial last page.
#pragma once

#include "server/peers/peer.h"
#include "server/peers/transfer_protocol.h"

namespace kvkeep {

// Implements the ReceiveSequence RPC of peer.proto.
absl::Status FetchSequenceSuffix(Peer& peer, Pool& pool, const v1::ReceiveSequenceRequest& request,
                                 CancelCheck is_cancelled = IsNeverCancelled);

// References the pages of the requested rows, after waiting for the steps that write them.
absl::StatusOr<OutgoingTransfer> ServeSequenceSuffix(Pool& pool,
                                                     const v1::LoanRequest::Tail& request,
                                                     const DropFilter& filter,
                                                     const WaitOptions& wait_options);

}  // namespace kvkeep
