#include "server/peers/prefix_transfer.h"

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "server/state/operations.h"

namespace kvkeep {
namespace {

// Exposes the pages of a peer's offer as a PageSource.
class PeerPrefixSource final : public PageSource {
 public:
  explicit PeerPrefixSource(Peer::IncomingTransfer transfer) : transfer_(std::move(transfer)) {
    const absl::string_view keys = transfer_.offer().keys();
    for (int32_t index = 0; (index + 1) * sizeof(PageKey) <= keys.size(); ++index) {
      offer_indices_[keys.substr(index * sizeof(PageKey), sizeof(PageKey))] = index;
    }
  }

  bool ContainsKey(const PageKey& key) override {
    return offer_indices_.contains(GetKeyBytes(key));
  }

  void LoadPages(absl::Span<PageLoad> pages) override {
    std::vector<PageLoad*> requested_loads;
    std::vector<int32_t> offer_indices;
    std::vector<PageId> ids;
    for (PageLoad& load : pages) {
      const auto offered = offer_indices_.find(GetKeyBytes(load.page.key));
      if (load.is_loaded || offered == offer_indices_.end()) continue;
      requested_loads.push_back(&load);
      offer_indices.push_back(offered->second);
      ids.push_back(load.page.page);
    }
    if (requested_loads.empty() || is_cancelled_) return;
    offer_indices_.clear();
    size_t received_count = 0;
    transfer_
        .ReceivePages(offer_indices, ids, received_count, [this] { return is_cancelled_.load(); })
        .IgnoreError();
    for (size_t i = 0; i < received_count; ++i) requested_loads[i]->is_loaded = true;
  }

  void CancelTransfer() override { is_cancelled_ = true; }

 private:
  std::atomic<bool> is_cancelled_ = false;
  Peer::IncomingTransfer transfer_;
  absl::flat_hash_map<absl::string_view, int32_t> offer_indices_;
};

}  // namespace

std::unique_ptr<PageSource> FetchPrefix(Peer& peer, Pool& pool, const v1::Prompt& prompt,
                                        int32_t known_tokens, int32_t tokens,
                                        CancelCheck is_cancelled) {
  v1::LoanRequest request = CreateTransferRequest(pool, prompt.scope());
  *request.mutable_prefix()->mutable_prompt() = prompt;
  request.mutable_prefix()->set_known(known_tokens);
  request.mutable_prefix()->set_tokens(tokens);
  absl::StatusOr<Peer::IncomingTransfer> transfer = peer.BeginTransfer(pool, request, is_cancelled);
  if (!transfer.ok() || transfer->offer().pages() == 0) return nullptr;
  return std::make_unique<PeerPrefixSource>(*std::move(transfer));
}

absl::StatusOr<OutgoingTransfer> ServePrefix(Pool& pool, const v1::LoanRequest::Prefix& request,
                                             const DropFilter& filter, CancelCheck is_cancelled) {
  v1::Order order;
  *order.mutable_match()->mutable_prompt() = request.prompt();
  KVKEEP_ASSIGN_OR_RETURN(const std::optional<Prompt> prompt,
                          HashPrompt(order, pool.cache_options()));
  KVKEEP_ASSIGN_OR_RETURN(ReferencedPrefix prefix,
                          pool.loader().AcquirePrefix(*prompt, request.tokens(), is_cancelled));
  OutgoingTransfer transfer;
  if (prefix.token_count <= request.known()) return transfer;
  transfer.page_refs.push_back(std::move(prefix.page_refs));
  pool.state().InspectState([&](const PoolState& state) {
    std::erase_if(prefix.pages, [&](const KeyedPage& page) {
      return page.page == kNoPage || !filter.AllowsPage(state, page.page);
    });
  });
  for (const KeyedPage& page : prefix.pages) {
    transfer.pages.push_back({page.page, pool.pages().geometry.page_tokens});
    absl::StrAppend(&transfer.keys, GetKeyBytes(page.key));
  }
  return transfer;
}

}  // namespace kvkeep
