#include "server/rpc/anonymous_call_limiter.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

namespace kvkeep {
namespace {

class AnonymousCallLimiterTest : public testing::Test {
 protected:
  // Returns whether the limiter accepted the call.
  bool StartCall(const std::string& peer) {
    const size_t index = calls_.size();
    calls_.push_back(limiter_.RegisterCall("/grpc.health.v1.Health/Watch", peer,
                                           [=, this] { cancelled_indices_.push_back(index); }));
    return calls_.back() != nullptr;
  }

  AnonymousCallLimiter limiter_;
  std::vector<AnonymousCallLimiter::Registration> calls_;
  std::vector<size_t> cancelled_indices_;
};

TEST_F(AnonymousCallLimiterTest, EvictsOldestCallOfHostWithMostCalls) {
  ASSERT_TRUE(StartCall("ipv4:127.0.0.1:1"));
  for (int port = 1; port <= AnonymousCallLimiter::kMaxCallsPerMethod; ++port) {
    ASSERT_TRUE(StartCall("ipv4:127.0.0.2:" + std::to_string(port)));
  }
  EXPECT_THAT(cancelled_indices_, testing::ElementsAre(1));
}

TEST_F(AnonymousCallLimiterTest, EvictedCallsCountTowardsConnectionLimitUntilDestroyed) {
  for (int index = 0; index < AnonymousCallLimiter::kMaxCallsPerConnection; ++index) {
    ASSERT_TRUE(StartCall("ipv4:127.0.0.1:1"));
  }
  EXPECT_FALSE(StartCall("ipv4:127.0.0.1:1"));
  calls_[0] = nullptr;
  EXPECT_TRUE(StartCall("ipv4:127.0.0.1:1"));
}

}  // namespace
}  // namespace kvkeep
