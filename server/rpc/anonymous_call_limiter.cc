#include "server/rpc/anonymous_call_limiter.h"

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

namespace kvkeep {
namespace {

std::string_view GetPeerHost(const AnonymousCallLimiter::Call* call) {
  return std::string_view(call->peer).substr(0, call->peer.rfind(':'));
}

}  // namespace

AnonymousCallLimiter::Registration AnonymousCallLimiter::RegisterCall(
    std::string method, std::string peer, std::function<void()> cancel) {
  const absl::MutexLock lock(&mutex_);
  if (std::ranges::count(calls_, peer, &Call::peer) >= kMaxCallsPerConnection) return nullptr;
  const Call& added = calls_.emplace_back(std::move(method), std::move(peer), std::move(cancel));
  std::vector<Call*> same_method_calls;
  for (Call& call : calls_) {
    if (call.cancel && call.method == added.method) same_method_calls.push_back(&call);
  }
  if (same_method_calls.size() > kMaxCallsPerMethod) {
    Call* const victim = std::ranges::max(same_method_calls, {}, [&](const Call* call) {
      return std::ranges::count(same_method_calls, GetPeerHost(call), GetPeerHost);
    });
    std::exchange(victim->cancel, nullptr)();
  }
  return Registration(&added, {this});
}

void AnonymousCallLimiter::Unregisterer::operator()(const Call* call) const {
  const absl::MutexLock lock(&limiter->mutex_);
  limiter->calls_.remove_if([call](const Call& other) { return &other == call; });
}

}  // namespace kvkeep
