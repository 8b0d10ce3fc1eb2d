// Verifies that snapshots are exact and that rejected calls change no state.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "server/cache/cache.h"
#include "tests/support/status_testing.h"

namespace kvkeep {

// Runs two caches: one that ReloadFromSnapshot replaces with its own snapshot, and a reference that
// is never reloaded and never receives a rejected call. Adds a test failure if their results
// differ.
class SnapshotCheckedCache {
 public:
  explicit SnapshotCheckedCache(const CacheOptions& options)
      : cache_(options), reference_cache_(options) {}

  const Cache& get() const { return cache_; }
  // Destroys the reference, and returns the other cache for direct mutation.
  Cache& DetachReference() {
    reference_cache_.reset();
    return cache_;
  }

  // Calls `method`, such as &Cache::AdmitSequence, on both caches.
  template <typename Method, typename... Args>
  auto CallMethod(Method method, const Args&... args) {
    if constexpr (std::is_void_v<std::invoke_result_t<Method, Cache&, const Args&...>>) {
      (cache_.*method)(args...);
      if (reference_cache_) (*reference_cache_.*method)(args...);
    } else {
      auto result = (cache_.*method)(args...);
      if (reference_cache_ && HasChangedState(result)) {
        EXPECT_EQ(ToComparableValue(result),
                  ToComparableValue((*reference_cache_.*method)(args...)));
      }
      return result;
    }
  }

  absl::Status PlanStep(ClientId client, const StepRequest& request, Plan& plan);
  void ReloadFromSnapshot();

 private:
  template <typename T>
  static bool HasChangedState(const T& result) {
    if constexpr (std::is_same_v<T, bool>) {
      return result;
    } else if constexpr (requires { result.ok(); }) {
      return result.ok();
    }
    return true;
  }

  template <typename T>
  static T ToComparableValue(const T& value) {
    return value;
  }
  static auto ToComparableValue(const SequenceState& state) {
    return std::tuple(state.length, state.reserved, state.cached_tokens, state.failed);
  }
  static auto ToComparableValue(const Cache::RowRead& read) {
    return std::tuple(read.blocked_by, read.id, read.slots);
  }
  static auto ToComparableValue(const Cache::PageRefSet& refs) {
    return std::pair(refs.id, refs.pages);
  }
  static std::vector<std::pair<StepId, absl::Status>> ToComparableValue(
      const std::vector<Cache::StepFailure>& failures);
  template <typename T>
  static auto ToComparableValue(const absl::StatusOr<T>& result) {
    return std::pair(result.status(), ToComparableValue(result.value_or(T{})));
  }

  Cache cache_;
  std::optional<Cache> reference_cache_;
};

}  // namespace kvkeep
