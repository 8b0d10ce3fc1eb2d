// Transfers a cached prefix. The sender hashes the prompt itself, which proves the scope of the
// pages that it offers. The receiver accepts only pages whose keys it has also computed.
#pragma once

#include <memory>

#include "server/peers/peer.h"
#include "server/peers/transfer_protocol.h"

namespace kvkeep {

// Implements PeerDirectory::RequestPrefix for `peer`.
std::unique_ptr<PageSource> FetchPrefix(Peer& peer, Pool& pool, const v1::Prompt& prompt,
                                        int32_t known_tokens, int32_t tokens,
                                        CancelCheck is_cancelled);

// References the cached pages of the requested prefix that `filter` allows, loading them from the
// pool's tiers if necessary.
absl::StatusOr<OutgoingTransfer> ServePrefix(Pool& pool, const v1::LoanRequest::Prefix& request,
                                             const DropFilter& filter, CancelCheck is_cancelled);

}  // namespace kvkeep
