#include "server/peers/sequence_transfer.h"

#include <algorithm>

#include "kernels/base/page_shortfall.h"
#include "kernels/base/status_macros.h"
#include "server/cache/base/windows.h"

namespace kvkeep {
namespace {

// Returns the pages that contain `slots`. Fails unless each page's rows are contiguous from its
// start.
absl::StatusOr<std::vector<OutgoingPage>> ConvertSlotsToPages(absl::Span<const int32_t> slots,
                                                              int32_t page_tokens) {
  std::vector<OutgoingPage> pages;
  for (size_t row = 0; row < slots.size(); ++row) {
    if (row % page_tokens == 0) pages.push_back({PageId{slots[row] / page_tokens}});
    OutgoingPage& last_page = pages.back();
    if (slots[row] != static_cast<int32_t>(last_page.page) * page_tokens + last_page.row_count++) {
      return FailedPrecondition(
          "row %d is not contiguous in its page: the rows of an accepted tree move in the "
          "sequence's next step; transfer the sequence after that step",
          row);
    }
  }
  return pages;
}

absl::StatusOr<std::string> ComputeFingerprint(const Cache& cache, uint64_t client,
                                               uint64_t sequence, const std::string& scope,
                                               int32_t length) {
  KVKEEP_ASSIGN_OR_RETURN(const ScopeTag sequence_scope,
                          cache.GetScope(ClientId{client}, SequenceId{sequence}));
  if (sequence_scope != ComputeScopeTag(scope)) {
    return InvalidArgument("sequence %d is not in the requested scope", sequence);
  }
  KVKEEP_ASSIGN_OR_RETURN(const PageKey key,
                          cache.ComputeFingerprint(ClientId{client}, SequenceId{sequence}, length));
  return std::string(GetKeyBytes(key));
}

// Describes the rows of the ticket's sequence that the receiver's sequence does not have yet.
absl::StatusOr<v1::LoanRequest::Tail> BuildSuffixRequest(
    Pool& pool, const v1::ReceiveSequenceRequest& request) {
  v1::LoanRequest::Tail tail;
  *tail.mutable_ticket() = request.ticket();
  tail.set_scope(request.scope());
  absl::Status status;
  pool.state().InspectState([&](const PoolState& pool_state) {
    const Cache& cache = pool_state.cache();
    status = [&] {
      KVKEEP_ASSIGN_OR_RETURN(
          const SequenceState state,
          cache.GetSequenceState(ClientId{request.client()}, SequenceId{request.sequence()}));
      tail.set_begin(state.length);
      KVKEEP_ASSIGN_OR_RETURN(*tail.mutable_fingerprint(),
                              ComputeFingerprint(cache, request.client(), request.sequence(),
                                                 request.scope(), request.ticket().length()));
      return absl::OkStatus();
    }();
  });
  KVKEEP_RETURN_IF_ERROR(status);
  return tail;
}

// Checks that `pool` has enough pages for the rows from `begin` that a sequence of `end` tokens
// still attends to.
absl::Status CheckSuffixFits(Pool& pool, int32_t begin, int32_t end) {
  const int32_t page_tokens = pool.info().page_tokens();
  int64_t required_page_count = 0;
  for (const GroupOptions& group : pool.cache_options().groups) {
    const int32_t first_token =
        std::max(begin, GetFirstAttendedToken(group, (end - 1) / page_tokens * page_tokens));
    required_page_count += (end - 1) / page_tokens + 1 - first_token / page_tokens;
  }
  const v1::PoolStats stats = pool.GetStatus().stats();
  return CheckPagesAvailable(required_page_count, stats.free() + stats.cached());
}

absl::Status ReceiveStepPages(Pool& pool, const v1::Plan& plan, Peer::IncomingTransfer& transfer,
                              CancelCheck is_cancelled) {
  std::vector<PageId> pages;
  std::vector<int32_t> offer_indices;
  for (const auto& group : plan.groups()) {
    KVKEEP_ASSIGN_OR_RETURN(const std::vector<OutgoingPage> group_pages,
                            ConvertSlotsToPages(group.slots(), pool.info().page_tokens()));
    for (const OutgoingPage& page : group_pages) {
      offer_indices.push_back(static_cast<int32_t>(pages.size()));
      pages.push_back(page.page);
    }
  }
  if (std::ssize(pages) != transfer.offer().pages()) {
    return Internal("the peer offers %d pages, expected %d", transfer.offer().pages(),
                    pages.size());
  }
  size_t received_count = 0;
  return transfer.ReceivePages(offer_indices, pages, received_count, is_cancelled);
}

}  // namespace

absl::Status FetchSequenceSuffix(Peer& peer, Pool& pool, const v1::ReceiveSequenceRequest& request,
                                 CancelCheck is_cancelled) {
  KVKEEP_RETURN_IF_ERROR(pool.CheckHasSequences("a sequence transfer"));
  const auto should_stop = [&] { return pool.is_shut_down() || is_cancelled(); };
  v1::LoanRequest transfer_request = CreateTransferRequest(pool, request.scope());
  KVKEEP_ASSIGN_OR_RETURN(*transfer_request.mutable_tail(), BuildSuffixRequest(pool, request));
  const int32_t begin = transfer_request.tail().begin();
  const int32_t end = request.ticket().length();
  if (begin >= end) return absl::OkStatus();
  absl::StatusOr<Peer::IncomingTransfer> transfer =
      peer.BeginTransfer(pool, transfer_request, should_stop);
  // A nearly full pool loads a shorter prefix than the peer has, which can cause kOutOfRange.
  // CheckSuffixFits then reports the lack of pages instead.
  if (absl::IsOutOfRange(transfer.status())) {
    KVKEEP_RETURN_IF_ERROR(CheckSuffixFits(pool, begin, end));
  }
  KVKEEP_RETURN_IF_ERROR(transfer.status());

  const ClientId client{request.client()};
  KVKEEP_ASSIGN_OR_RETURN(
      DaemonOperations::SequenceWrite write,
      pool.daemon_operations().BeginWrite(client, request.sequence(), end - begin));
  const v1::Plan& plan = write.plan();
  // The client may have changed the sequence before BeginWrite. A change after BeginWrite fails the
  // commit.
  KVKEEP_ASSIGN_OR_RETURN(const v1::LoanRequest::Tail current_suffix,
                          BuildSuffixRequest(pool, request));
  if (current_suffix.fingerprint() != transfer_request.tail().fingerprint() ||
      current_suffix.begin() != begin || plan.lengths(0) != end || !plan.moves().empty()) {
    return FailedPrecondition("sequence %d has changed since its admission", request.sequence());
  }
  KVKEEP_RETURN_IF_ERROR(ReceiveStepPages(pool, plan, *transfer, should_stop));
  return write.CommitRows();
}

absl::StatusOr<OutgoingTransfer> ServeSequenceSuffix(Pool& pool,
                                                     const v1::LoanRequest::Tail& request,
                                                     const DropFilter& filter,
                                                     const WaitOptions& wait_options) {
  KVKEEP_RETURN_IF_ERROR(pool.CheckHasSequences("a sequence transfer"));
  const v1::Ticket& ticket = request.ticket();
  const int32_t page_tokens = pool.info().page_tokens();
  if (request.begin() % page_tokens != 0) {
    return FailedPrecondition(
        "page_tokens is %d, but the receiver has %d tokens, which is not a multiple of it",
        page_tokens, request.begin());
  }
  const auto check_fingerprint = [&](const Cache& cache) {
    KVKEEP_ASSIGN_OR_RETURN(const std::string fingerprint,
                            ComputeFingerprint(cache, ticket.client(), ticket.sequence(),
                                               request.scope(), ticket.length()));
    if (fingerprint == request.fingerprint()) return absl::OkStatus();
    return FailedPrecondition(
        "the first %d tokens of sequence %d, or their media, positions or tables, differ from the "
        "receiver's",
        ticket.length(), ticket.sequence());
  };
  v1::Record::Read rows;
  rows.set_sequence(ticket.sequence());
  rows.set_begin(request.begin());
  rows.set_end(ticket.length());
  OutgoingTransfer transfer;
  while (rows.group() < pool.info().groups()) {
    KVKEEP_ASSIGN_OR_RETURN(DaemonOperations::RowRead read,
                            pool.daemon_operations().BeginRead(ClientId{ticket.client()}, rows,
                                                               wait_options, check_fingerprint));
    transfer.page_refs.push_back(std::move(read.page_refs));
    if (std::ssize(read.slots) != rows.end() - rows.begin()) {
      // Reindexing lets the receiver's next admission fetch a longer prefix.
      KVKEEP_RETURN_IF_ERROR(
          pool.daemon_operations().ReindexSequence(ClientId{ticket.client()}, ticket.sequence()));
      return OutOfRange(
          "the receiver requires the rows starting at %d, and some are outside the sender's "
          "sliding window",
          rows.begin());
    }
    KVKEEP_ASSIGN_OR_RETURN(const std::vector<OutgoingPage> pages,
                            ConvertSlotsToPages(read.slots, page_tokens));
    transfer.pages.append_range(pages);
    rows.set_group(rows.group() + 1);
  }
  bool is_allowed = false;
  pool.state().InspectState([&](const PoolState& pool_state) {
    is_allowed = std::ranges::all_of(transfer.pages, [&](const OutgoingPage& page) {
      return filter.AllowsPage(pool_state, page.page);
    });
  });
  if (is_allowed) return transfer;
  return FailedPrecondition(
      "the receiver has dropped the scope, and sequence %d has rows that may predate that drop; "
      "drop the scope at this peer too",
      ticket.sequence());
}

}  // namespace kvkeep
