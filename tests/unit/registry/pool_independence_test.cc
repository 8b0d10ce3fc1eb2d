// Tests that a pool or a device that is busy does not delay unrelated work.
#include <future>
#include <thread>

#include "absl/time/clock.h"
#include "server/compute/launch.h"
#include "server/registry/client_registry.h"
#include "tests/simulation/memory_store.h"
#include "tests/support/pool_requests.h"
#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

constexpr absl::Duration kIndependenceTimeout = absl::Seconds(30);

class PoolIndependenceTest : public testing::Test {
 protected:
  void SetUp() override {
    for (const char* name : {"locked", "second", "third"}) {
      ASSERT_OK(pools_.CreatePool(MakeSmallPoolRequest(name)).status());
    }
  }

  std::shared_ptr<RegisteredClient> OpenClientWithSequences(absl::Duration lease) {
    std::shared_ptr<RegisteredClient> client = clients_.OpenClient(lease).value();
    v1::Order order;
    order.mutable_admit()->mutable_prompt()->set_scope("s");
    v1::Result result;
    for (const auto& pool : pools_.ListPools()) {
      client->MarkPoolUsed(pool->info().id());
      EXPECT_OK(pool->operations().ExecuteOperation(client->id, order, result));
    }
    return client;
  }

  // Locks the first pool, calls `start_action`, and waits until the other pools have no sequences.
  void ExpectOtherPoolsToBecomeEmpty(absl::FunctionRef<void()> start_action) {
    const std::vector<std::shared_ptr<Pool>> all_pools = pools_.ListPools();
    all_pools[0]->state().InspectState([&](const PoolState&) {
      start_action();
      std::jthread([&] {
        const absl::Time deadline = absl::Now() + kIndependenceTimeout;
        for (Pool* pool : {all_pools[1].get(), all_pools[2].get()}) {
          while (pool->GetStatus().stats().sequences() > 0 && absl::Now() < deadline) {
            absl::SleepFor(absl::Milliseconds(1));
          }
          EXPECT_EQ(pool->GetStatus().stats().sequences(), 0);
        }
      }).join();
    });
  }

  std::unique_ptr<DeviceExecutor> executor_ = DeviceExecutor::Create({}).value();
  MemoryStore store_{StoreImage()};
  PoolRegistry pools_{{.store = &store_, .executors = {executor_.get()}}};
  ClientRegistry clients_{pools_};
};

TEST_F(PoolIndependenceTest, CloseClientFreesOtherPoolsWhileOneIsLocked) {
  const std::shared_ptr<RegisteredClient> client = OpenClientWithSequences(absl::Hours(1));
  std::jthread closing_thread;
  ExpectOtherPoolsToBecomeEmpty(
      [&] { closing_thread = std::jthread([&] { clients_.CloseClient(*client); }); });
}

TEST_F(PoolIndependenceTest, CloseClientDoesNotWaitForUnusedPool) {
  const std::shared_ptr<RegisteredClient> client = clients_.OpenClient(absl::Hours(1)).value();
  std::future<void> closed;
  pools_.ListPools()[0]->state().InspectState([&](const PoolState&) {
    closed = std::async(std::launch::async, [&] { clients_.CloseClient(*client); });
    EXPECT_EQ(closed.wait_for(absl::ToChronoSeconds(kIndependenceTimeout)),
              std::future_status::ready);
  });
}

TEST_F(PoolIndependenceTest, LeasesExpireWhileAnotherExpiryIsBlocked) {
  std::vector<std::shared_ptr<RegisteredClient>> client_references = {
      OpenClientWithSequences(absl::ZeroDuration()), OpenClientWithSequences(absl::Seconds(1))};
  ExpectOtherPoolsToBecomeEmpty([&] { client_references.clear(); });
}

TEST_F(PoolIndependenceTest, RequestWaitsOnlyForOrderedRequestToSamePool) {
  const std::shared_ptr<RegisteredClient> client = clients_.OpenClient(absl::Hours(1)).value();
  {
    ASSERT_OK_AND_ASSIGN(const auto guard,
                         client->AcquireRequestGuard(/*pool_id=*/1, /*is_ordered=*/true));
    EXPECT_OK(client->AcquireRequestGuard(/*pool_id=*/2, /*is_ordered=*/true));
    EXPECT_OK(client->AcquireRequestGuard(/*pool_id=*/1, /*is_ordered=*/false));
  }
  EXPECT_OK(client->AcquireRequestGuard(/*pool_id=*/1, /*is_ordered=*/true));
  clients_.CloseClient(*client);
  EXPECT_TRUE(
      absl::IsNotFound(client->AcquireRequestGuard(/*pool_id=*/1, /*is_ordered=*/true).status()));
}

TEST_F(PoolIndependenceTest, LockedPoolReportsItsCachedStatus) {
  const std::shared_ptr<RegisteredClient> client = OpenClientWithSequences(absl::Hours(1));
  Pool& pool = *pools_.ListPools()[0];
  EXPECT_EQ(pool.GetCurrentOrCachedStatus().stats().sequences(), 1);
  pool.operations().DropClient(client->id);
  pool.state().InspectState([&](const PoolState&) {
    std::jthread([&] {
      const v1::PoolStatus cached = pool.GetCurrentOrCachedStatus();
      EXPECT_EQ(cached.info().name(), "locked");
      EXPECT_EQ(cached.stats().sequences(), 1);
      EXPECT_FALSE(pool.state().TryInspectState([](const PoolState&) { ADD_FAILURE(); }));
    }).join();
  });
  EXPECT_EQ(pool.GetCurrentOrCachedStatus().stats().sequences(), 0);
}

TEST_F(PoolIndependenceTest, LaunchThatWaitsForTheDeviceIsCancellableAndKeepsItsTicket) {
  ClientMemory memory;
  int claim_count = 0;
  const auto claim_ticket = [&] {
    ++claim_count;
    return absl::AbortedError("the ticket was withdrawn");
  };
  const auto is_cancelled = [] { return true; };
  const auto launch = [&] {
    return LaunchWithoutStep({}, memory, *executor_, {is_cancelled, claim_ticket});
  };
  EXPECT_OK(executor_->RunAndSynchronize([&](DeviceExecutor::ExecutionContext&) {
    std::jthread([&] { EXPECT_TRUE(absl::IsCancelled(launch())); }).join();
    return absl::OkStatus();
  }));
  EXPECT_EQ(claim_count, 0);
  EXPECT_TRUE(absl::IsAborted(launch()));
  EXPECT_EQ(claim_count, 1);
}

}  // namespace
}  // namespace kvkeep
