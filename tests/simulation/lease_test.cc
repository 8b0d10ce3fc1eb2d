// Page leases keep their guarantees when the server crashes at any write point.
#include <string>
#include <vector>

#include "tests/simulation/simulated_daemon.h"
#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

// A scheduler and its two ranks, which are separate clients, and a second scheduler that reads the
// first one's pages.
class LeaseScenario {
 public:
  explicit LeaseScenario(SimulatedDaemon& daemon) : daemon_(daemon) {}

  void RunScenario() {
    v1::PoolSpec spec;
    spec.set_page_bytes(64);
    v1::CreatePoolRequest request = SimulatedDaemon::MakePoolRequest(/*shard_count=*/2, spec);
    request.mutable_spec()->clear_max_tokens();
    daemon_.RetryCall([&] { ASSERT_OK(daemon_.pools().CreatePool(request)); });
    v1::Order order;
    for (const int shard : {0, 1}) {
      worker_ids_.push_back(daemon_.AttachWorker(kRankClient, shard, v1::LAUNCH_WORKER));
      order.mutable_bind_workers()->add_workers(worker_ids_.back());
    }
    ExecuteOrder(kSchedulerClient, order);
    PublishWithFences();
    CloseScheduler();
    EXPECT_THAT(SimulatedDaemon::GetWarnings(), testing::IsEmpty());
  }

 private:
  static constexpr ClientId kSchedulerClient{1};
  static constexpr ClientId kRankClient{2};
  static constexpr ClientId kReaderClient{3};

  void PublishWithFences() {
    v1::Order order;
    order.mutable_allocate_pages()->set_count(3);
    pages_ = ExecuteOrder(kSchedulerClient, order).lease().pages();
    ASSERT_EQ(pages_.size(), 3);
    for (const int index : {0, 1}) {
      order.Clear();
      order.mutable_publish_pages()->set_scope("s");
      order.mutable_publish_pages()->set_fence(index + 1);
      v1::PublishedPage& page = *order.mutable_publish_pages()->add_pages();
      page.set_key(std::to_string(index));
      page.set_page(pages_[index]);
      ExecuteOrder(kSchedulerClient, order);
    }
    order.mutable_release_pages()->add_pages(pages_[0]);
    order.mutable_release_pages()->set_fence(1);
    ExecuteOrder(kSchedulerClient, order);

    daemon_.GetRing(worker_ids_[0])->completed_fence = 2;
    EXPECT_THAT(AcquirePages(), testing::ElementsAre(0, 0)) << "one rank has passed the fence";
    daemon_.RestartServer(/*is_upgrade=*/true);
    daemon_.GetRing(worker_ids_[1])->completed_fence = 1;
    EXPECT_THAT(AcquirePages(), testing::ElementsAre(pages_[0], 0));
  }

  void CloseScheduler() {
    daemon_.RetryCall([&] { daemon_.GetPool().operations().DropClient(kSchedulerClient); });
    EXPECT_EQ(GetStats().quarantined(), 2);
    RetireWorker(worker_ids_[0], /*has_process_exited=*/false);
    EXPECT_EQ(daemon_.ListWorkerIds(kRankClient).size(), 2) << "a closed socket is not an exit";
    RetireWorker(worker_ids_[0], /*has_process_exited=*/true);
    daemon_.GetRing(worker_ids_[1])->completed_fence = 2;
    EXPECT_THAT(AcquirePages(), testing::ElementsAre(pages_[0], 0)) << "a rank was lost";
    EXPECT_EQ(GetStats().quarantined(), 2);

    daemon_.GetRing(worker_ids_[1])->is_detached = 1;
    RetireWorker(worker_ids_[1], /*has_process_exited=*/false);
    daemon_.RetryCall([&] { daemon_.GetPool().operations().DropClient(kReaderClient); });
    EXPECT_EQ(GetStats().cached(), 1);
    EXPECT_EQ(GetStats().free(), SimulatedDaemon::kPageCount - 1);
  }

  v1::Result ExecuteOrder(ClientId client, const v1::Order& order) {
    v1::ScheduleRequest request;
    request.set_client(std::to_underlying(client));
    request.set_number(++request_count_);
    *request.add_orders() = order;
    const v1::ScheduleResponse response = daemon_.SendRequest(request);
    EXPECT_EQ(response.refusal().message(), "");
    return response.results().empty() ? v1::Result() : response.results(0);
  }

  google::protobuf::RepeatedField<int32_t> AcquirePages() {
    v1::Order order;
    v1::Prompt& prompt = *order.mutable_acquire_pages()->mutable_prompt();
    prompt.set_scope("s");
    for (const char* key : {"0", "1"}) prompt.add_keys(key);
    return ExecuteOrder(kReaderClient, order).lease().pages();
  }

  void RetireWorker(uint64_t worker_id, bool has_process_exited) {
    daemon_.RetryCall([&] {
      WorkerManager& manager = daemon_.GetPool().workers();
      if (std::ranges::contains(manager.ListWorkerIds(kRankClient), worker_id)) {
        manager.RetireWorker(worker_id, has_process_exited);
      }
    });
  }

  v1::PoolStats GetStats() {
    v1::PoolStats stats;
    daemon_.RetryCall([&] { stats = daemon_.GetPool().GetStatus().stats(); });
    return stats;
  }

  SimulatedDaemon& daemon_;
  std::vector<uint64_t> worker_ids_;
  google::protobuf::RepeatedField<int32_t> pages_;
  uint64_t request_count_ = 0;
};

TEST(LeaseCrashTest, CrashAtAnyWritePointChangesNoOutcome) {
  int write_point = 0;
  for (bool has_crashed = true; has_crashed && !HasFailure(); ++write_point) {
    SCOPED_TRACE(testing::Message() << "crash at write point " << write_point);
    SimulatedDaemon daemon({});
    daemon.ScheduleCrash(write_point);
    LeaseScenario(daemon).RunScenario();
    has_crashed = daemon.crash_count() > 0;
  }
  EXPECT_GT(write_point, 40);
}

}  // namespace
}  // namespace kvkeep
