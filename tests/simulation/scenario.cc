#include "tests/simulation/scenario.h"

#include <algorithm>
#include <array>
#include <deque>
#include <random>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "tests/support/status_testing.h"

namespace kvkeep {
namespace {

constexpr int kActionCount = 70;
constexpr uint64_t kSequencesPerClient = 3;

class Scenario {
 public:
  Scenario(SimulatedDaemon& daemon, uint32_t seed, int aborted_operation)
      : daemon_(daemon),
        random_(seed),
        shard_count_(1 + seed % 2),
        aborted_operation_(aborted_operation) {}

  Transcript RunActions() {
    daemon_.before_recovery = [this] { VerifyPublishedPlans(); };
    daemon_.CreatePool(shard_count_);
    for (Engine& engine : engines_) {
      for (int shard = 0; shard < shard_count_; ++shard) {
        engine.worker_indices.push_back(AttachWorker(engine, shard));
      }
    }
    for (; action_index_ < kActionCount; ++action_index_) RunRandomAction(engines_[DrawIndex(2)]);
    daemon_.RestartServer(/*is_upgrade=*/false);  // Recovery checks the cache's invariants.
    for (Engine& engine : engines_) {
      for (uint64_t sequence_id = 1; sequence_id <= kSequencesPerClient; ++sequence_id) {
        BeginRequest(engine).add_orders()->mutable_describe()->set_sequence(sequence_id);
        SendRequest(engine);
      }
      DropClient(engine);
    }
    DeletePool();
    daemon_.before_recovery = [] {};
    return std::move(transcript_);
  }

 private:
  struct Worker {
    ClientId owner;
    uint64_t id;
    std::vector<std::string> published_plans;
    std::optional<uint32_t> running_plan_number;
    uint64_t launch_count = 0;
  };
  struct Engine {
    ClientId id;
    v1::Launch launch_mode;
    std::vector<int> worker_indices;  // Each shard's index into `workers_`.
    std::set<uint64_t> sequence_ids;
    std::deque<uint64_t> uncommitted_steps;
    bool has_failed = false;
    v1::ScheduleRequest request;  // The latest request.
  };

  // Uses no standard distribution, because their results depend on the standard library.
  int DrawIndex(size_t limit) { return random_() % limit; }

  // Worker ids are random, so the transcript has the workers' indices instead.
  void RecordLine(absl::string_view label, absl::string_view text) {
    std::string line = absl::StrCat(action_index_, " ", label, ": ", text);
    for (size_t i = 0; i < workers_.size(); ++i) {
      absl::StrReplaceAll({{absl::StrCat(workers_[i].id), absl::StrCat("#", i)}}, &line);
    }
    transcript_.lines.push_back(std::move(line));
  }

  v1::PoolStats RecordStats() {
    v1::PoolStats stats;
    daemon_.RetryCall([&] { stats = daemon_.GetPool().GetStatus().stats(); });
    RecordLine("stats",
               absl::StrJoin({stats.free(), stats.held(), stats.cached(), stats.quarantined(),
                              stats.sequences(), stats.sequence_tokens(), stats.steps(),
                              stats.queried_tokens(), stats.hit_tokens(), stats.evicted_pages()},
                             " "));
    VerifyPublishedPlans();
    return stats;
  }

  // A real worker may read a plan as soon as it is published, so it must never change afterwards.
  void VerifyPublishedPlans() {
    for (Worker& worker : workers_) {
      const WorkerRing& ring = daemon_.GetRing(worker.id);
      std::vector<std::string>& plans = worker.published_plans;
      ASSERT_GE(ring->published_count, plans.size()) << "a published plan was retracted";
      for (uint32_t number = ring->consumed_count; number < ring->published_count; ++number) {
        if (number == plans.size()) plans.push_back(ring.ReadPlanBytes(number));
        ASSERT_TRUE(plans[number] == ring.ReadPlanBytes(number))
            << "published plan " << number << " changed";
      }
    }
  }

  void RunRandomAction(Engine& engine) {
    const int choice = DrawIndex(100);
    const int shard = DrawIndex(shard_count_);
    Worker& worker = workers_[engine.worker_indices[shard]];
    if (choice < 42) {
      ScheduleStep(engine);
    } else if (choice < 74) {
      RunAllWorkers(engine);
    } else if (choice < 78) {
      RunWorkerPlans(engine, worker);
    } else if (choice < 86) {
      WriteSequence(engine);
    } else if (choice < 89) {
      ReadSequence(engine);
    } else if (choice < 94) {
      ScheduleStep(engine);
      if (DrawIndex(2) == 0) BeginNextPlan(worker);
      RetireWorker(worker, /*has_process_exited=*/DrawIndex(2) == 0);
      engine.worker_indices[shard] = AttachWorker(engine, shard);
    } else if (choice < 96) {
      daemon_.RestartServer(/*is_upgrade=*/true);
    } else if (choice < 97) {
      DropClient(engine);
    } else if (engine.request.number() != 0) {
      RecordLine("resent", daemon_.SendRequest(engine.request).ShortDebugString());
    }
    RecordStats();
  }

  void DropClient(Engine& engine) {
    daemon_.RetryCall([&] { daemon_.GetPool().operations().DropClient(engine.id); });
    engine.sequence_ids.clear();
    engine.uncommitted_steps.clear();
  }

  static v1::ScheduleRequest& BeginRequest(Engine& engine) {
    engine.request.clear_orders();
    engine.request.set_client(static_cast<uint64_t>(engine.id));
    engine.request.set_number(engine.request.number() + 1);
    return engine.request;
  }

  // There are only four token values, so that prompts often share a prefix.
  void GeneratePrompt(v1::Prompt& prompt) {
    prompt.set_scope("s");
    const int token = DrawIndex(4);
    for (int i = 6 + DrawIndex(8); i > 0; --i) prompt.add_tokens(token);
  }

  void GenerateOperation(const Engine& engine, v1::Order& order) {
    const uint64_t sequence_id = 1 + DrawIndex(kSequencesPerClient);
    const bool exists = engine.sequence_ids.contains(sequence_id);
    const int choice = DrawIndex(10);
    if (!exists && (choice < 8 || engine.sequence_ids.empty())) {
      order.mutable_admit()->set_sequence(sequence_id);
      GeneratePrompt(*order.mutable_admit()->mutable_prompt());
    } else if (!exists) {
      order.mutable_fork()->set_parent(*engine.sequence_ids.begin());
      order.mutable_fork()->set_child(sequence_id);
    } else if (choice < 6) {
      order.mutable_release()->set_sequence(sequence_id);
    } else if (choice < 8) {
      order.mutable_truncate()->set_sequence(sequence_id);
      order.mutable_truncate()->set_pop(DrawIndex(3));
    } else if (choice < 9) {
      GeneratePrompt(*order.mutable_match()->mutable_prompt());
    } else {
      GeneratePrompt(*order.mutable_prioritize()->mutable_prompt());
      order.mutable_prioritize()->set_priority(1);
    }
  }

  // Commits or aborts all but the newest `skipped_step_count` uncommitted steps. If none is
  // skipped, it also repairs failed sequences by truncating them.
  void AddCommits(Engine& engine, size_t skipped_step_count) {
    for (size_t i = 0; i + skipped_step_count < engine.uncommitted_steps.size(); ++i) {
      v1::Order& order = *engine.request.add_orders();
      DrawIndex(8) > 0 ? order.mutable_commit()->set_step(engine.uncommitted_steps[i])
                       : order.mutable_abort()->set_step(engine.uncommitted_steps[i]);
    }
    if (skipped_step_count > 0 || !std::exchange(engine.has_failed, false)) return;
    for (const uint64_t sequence_id : engine.sequence_ids) {
      v1::TruncateOrder& repair = *engine.request.add_orders()->mutable_truncate();
      repair.set_sequence(sequence_id);
      repair.set_pop(0);
    }
  }

  // Some of the request's operations are invalid. Their errors are part of the transcript.
  void ScheduleStep(Engine& engine) {
    v1::ScheduleRequest& request = BeginRequest(engine);
    AddCommits(engine, /*skipped_step_count=*/DrawIndex(5) == 0 ? 1 : 0);
    v1::Order& order = *request.add_orders();
    GenerateOperation(engine, order);
    std::set<uint64_t> sequence_ids = engine.sequence_ids;
    UpdateSequenceIds(order, sequence_ids);
    v1::StepOrder& step = *request.add_orders()->mutable_step();
    for (const uint64_t sequence_id : sequence_ids) {
      const bool is_prefill = order.has_admit() && order.admit().sequence() == sequence_id;
      step.add_sequences(sequence_id);
      step.add_counts(is_prefill ? 9 : 1 + DrawIndex(2));
    }
    SendRequest(engine);
  }

  static void UpdateSequenceIds(const v1::Order& order, std::set<uint64_t>& sequence_ids) {
    if (order.has_admit()) sequence_ids.insert(order.admit().sequence());
    if (order.has_fork()) sequence_ids.insert(order.fork().child());
    if (order.has_release()) sequence_ids.erase(order.release().sequence());
  }

  void SendRequest(Engine& engine) {
    const v1::ScheduleResponse response = daemon_.SendRequest(engine.request);
    RecordLine("response", response.ShortDebugString());
    engine.has_failed |= response.has_refusal() || !response.failures().empty();
    for (int i = 0; i < std::min(response.results_size() + 1, engine.request.orders_size()); ++i) {
      const v1::Order& order = engine.request.orders(i);
      std::erase(engine.uncommitted_steps,
                 order.has_abort() ? order.abort().step() : order.commit().step());
      if (i == response.results_size()) break;
      UpdateSequenceIds(order, engine.sequence_ids);
      if (response.results(i).has_step()) {
        engine.uncommitted_steps.push_back(response.results(i).step().step());
      }
    }
  }

  // Returns the index of the new worker in `workers_`.
  int AttachWorker(const Engine& engine, int shard) {
    workers_.push_back({engine.id, daemon_.AttachWorker(engine.id, shard, engine.launch_mode)});
    return workers_.size() - 1;
  }

  void RetireWorker(const Worker& worker, bool has_process_exited) {
    daemon_.RetryCall([&] {
      WorkerManager& manager = daemon_.GetPool().workers();
      if (std::ranges::contains(manager.ListWorkerIds(worker.owner), worker.id)) {
        manager.RetireWorker(worker.id, has_process_exited);
      }
    });
    EXPECT_TRUE(daemon_.GetRing(worker.id)->closed);
  }

  // Returns true if the worker is now running a step.
  bool BeginNextPlan(Worker& worker) {
    const WorkerRing& ring = daemon_.GetRing(worker.id);
    while (!worker.running_plan_number && ring->consumed_count != ring->published_count) {
      const uint32_t number = ring->consumed_count++;
      int32_t state = kPending;
      if (ring->entry(number).state.compare_exchange_strong(state, kRunning)) {
        worker.running_plan_number = number;
      }
      RecordLine(worker.running_plan_number ? "plan" : "cancelled plan",
                 absl::BytesToHexString(ring.ReadPlanBytes(number)));
    }
    return worker.running_plan_number.has_value();
  }

  // Runs the worker's plans, and sometimes stalls in one. The server polls each completion at once,
  // because the order in which it would poll several workers is unspecified.
  void RunWorkerPlans(const Engine& engine, Worker& worker) {
    const WorkerRing& ring = daemon_.GetRing(worker.id);
    while (BeginNextPlan(worker) && DrawIndex(8) > 0) {
      if (engine.launch_mode == v1::LAUNCH_DAEMON) {
        RunDaemonLaunch(worker, ring->entry(*worker.running_plan_number).step);
      }
      ring->entry(*worker.running_plan_number).state = DrawIndex(12) > 0 ? kFinished : kFailed;
      worker.running_plan_number.reset();
      RecordStats();
    }
  }

  void RunAllWorkers(const Engine& engine) {
    for (const int index : engine.worker_indices) RunWorkerPlans(engine, workers_[index]);
  }

  // Sends the launch twice. The duplicate launch must not run.
  void RunDaemonLaunch(Worker& worker, uint64_t step_id) {
    v1::StepTarget target;
    target.set_worker(worker.id);
    target.set_step(step_id);
    target.set_number(++worker.launch_count);
    const bool should_abort = ++daemon_operation_count_ == aborted_operation_;
    int run_count = 0;
    absl::Status status;
    const auto send_launch = [&] {
      auto launch = daemon_.GetPool().daemon_operations().BeginLaunch(worker.owner, target);
      status = launch.status();
      if (!status.ok() || !launch->has_value()) return;
      (*launch)->ReportResult(should_abort
                                  ? absl::AbortedError("the server exited during a daemon launch")
                                  : absl::OkStatus());
      ++run_count;
    };
    daemon_.RetryCall(send_launch);
    run_count = 0;
    daemon_.RetryCall(send_launch);
    if (!status.ok()) transcript_.aborted_operation = daemon_operation_count_;
    RecordLine("launch", absl::StrCat(status.ToString(), ", then ran again ", run_count, " times"));
  }

  int32_t GetSequenceLength(const Engine& engine, uint64_t sequence_id) {
    v1::Order order;
    order.mutable_describe()->set_sequence(sequence_id);
    v1::Result result;
    daemon_.RetryCall([&] {
      EXPECT_OK(daemon_.GetPool().operations().ExecuteOperation(engine.id, order, result));
    });
    return result.sequence().length();
  }

  // As in the client library, the sequence's length shows whether an interrupted write was
  // committed.
  void WriteSequence(Engine& engine) {
    if (engine.sequence_ids.empty()) return;
    RunAllWorkers(engine);
    BeginRequest(engine);
    AddCommits(engine, /*skipped_step_count=*/0);
    SendRequest(engine);
    const uint64_t sequence_id = *engine.sequence_ids.rbegin();
    const int32_t initial_length = GetSequenceLength(engine, sequence_id);
    const int64_t initial_step_count = RecordStats().steps();
    absl::Status status;
    const auto write_rows = [&](bool should_commit) {
      auto write = daemon_.GetPool().daemon_operations().BeginWrite(engine.id, sequence_id, 3);
      status = write.ok() && should_commit ? write->CommitRows() : write.status();
    };
    if (++daemon_operation_count_ == aborted_operation_) write_rows(/*should_commit=*/false);
    while (!daemon_.TryCall([&] { write_rows(/*should_commit=*/true); }) &&
           GetSequenceLength(engine, sequence_id) == initial_length) {
      if (daemon_.GetPool().GetStatus().stats().steps() > initial_step_count) {
        transcript_.aborted_operation = daemon_operation_count_;
      }
    }
    RecordLine("write", absl::StrCat(status.ToString(), ", length ",
                                     GetSequenceLength(engine, sequence_id)));
  }

  // A read of rows that a worker has not written yet times out at once.
  void ReadSequence(const Engine& engine) {
    if (engine.sequence_ids.empty()) return;
    v1::Record::Read range;
    range.set_sequence(*engine.sequence_ids.begin());
    std::string result;
    daemon_.RetryCall([&] {
      const auto read = daemon_.GetPool().daemon_operations().BeginRead(
          engine.id, range, {absl::ZeroDuration(), IsNeverCancelled});
      result = read.ok() ? absl::StrJoin(read->slots, " ") : read.status().ToString();
    });
    RecordLine("read", result);
  }

  // Checks that no page or keeper entry leaks, and that the deletion is atomic.
  void DeletePool() {
    const Worker& last_worker = workers_[AttachWorker(engines_[0], 0)];
    for (const Worker& worker : workers_) {
      if (&worker != &last_worker) RetireWorker(worker, /*has_process_exited=*/true);
    }
    const v1::PoolStats stats = RecordStats();
    EXPECT_EQ(stats.free() + stats.cached(), stats.capacity());
    const auto is_ring = [](const auto& entry) { return absl::StrContains(entry.first, "worker"); };
    EXPECT_EQ(std::ranges::count_if(daemon_.store().CopyEntries(), is_ring), 1);
    EXPECT_THAT(SimulatedDaemon::GetWarnings(), testing::IsEmpty());

    while (!daemon_.pools().ListPools().empty()) {
      EXPECT_FALSE(daemon_.GetRing(last_worker.id)->closed);
      daemon_.TryCall(
          [&] { EXPECT_OK(daemon_.pools().DeletePool(SimulatedDaemon::kPoolName, true)); });
    }
    EXPECT_TRUE(daemon_.GetRing(last_worker.id)->closed);
    EXPECT_TRUE(daemon_.store().CopyEntries().empty());
  }

  SimulatedDaemon& daemon_;
  std::mt19937 random_;
  const int shard_count_;
  const int aborted_operation_;
  int action_index_ = 0;
  int daemon_operation_count_ = 0;  // The number of sequence writes and daemon launches.
  std::array<Engine, 2> engines_ = {
      {{ClientId{1}, v1::LAUNCH_WORKER}, {ClientId{2}, v1::LAUNCH_DAEMON}}};
  std::deque<Worker> workers_;
  Transcript transcript_;
};

}  // namespace

Transcript RunScenario(SimulatedDaemon& daemon, uint32_t seed, int aborted_operation) {
  return Scenario(daemon, seed, aborted_operation).RunActions();
}

}  // namespace kvkeep
