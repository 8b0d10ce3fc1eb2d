// Tests the parts of the C++ client that the Python tests do not cover.
#include "client/cpp/client.h"

#include <numeric>
#include <thread>
#include <vector>

#include "client/examples/demo/daemon_process.h"
#include "kernels/device/device.h"
#include "tests/support/status_testing.h"

namespace kvkeep::client {
namespace {

constexpr int64_t kHeadDim = 8;

class ClientTest : public testing::TestWithParam<DeviceKind> {
 protected:
  void SetUp() override {
    const absl::StatusOr<Device*> device = Device::Open({GetParam(), 0});
    if (!device.ok()) GTEST_SKIP() << "needs a GPU: " << device.status().message();
    device_ = *device;
    ASSERT_OK_AND_ASSIGN(daemon_, DaemonProcess::Start(device_->id()));
    ASSERT_OK_AND_ASSIGN(client_, Client::Connect(daemon_->runtime_dir()));
    v1::PoolSpec spec;
    spec.mutable_shape()->set_layers(1);
    spec.mutable_shape()->set_kv_heads(1);
    spec.mutable_shape()->set_head_dim(kHeadDim);
    spec.set_pages(32);
    spec.set_dtype("fp32");
    ASSERT_OK_AND_ASSIGN(pool_, client_->CreatePool("small", spec));
  }

  // Runs `step`, and writes `value` to every element of its rows.
  absl::Status RunStep(Worker& worker, const Step& step, float value) {
    const int64_t tokens = std::accumulate(step.counts().begin(), step.counts().end(), 0);
    const std::vector<float> host(tokens * kHeadDim, value);
    KVKEEP_ASSIGN_OR_RETURN(const Array rows,
                            client_->CreateBuffer(DType::kFloat32, {tokens, 1, kHeadDim}));
    KVKEEP_RETURN_IF_ERROR(
        device_->CopyMemory(rows.tensor.data, host.data(), host.size() * sizeof(float), {}));
    KVKEEP_RETURN_IF_ERROR(worker.Begin(step));
    KVKEEP_RETURN_IF_ERROR(worker.Append(0, RopeAppendArgs{.k = rows.tensor, .v = rows.tensor}));
    KVKEEP_RETURN_IF_ERROR(worker.End());
    return step.Wait();
  }

  // Returns the first element of each value row of `sequence`.
  static std::vector<float> ReadFirstValues(const Sequence& sequence) {
    const Array values = sequence.Read(0).value().values;
    std::vector<float> first_values(values.tensor.shape[0]);
    for (size_t i = 0; i < first_values.size(); ++i)
      first_values[i] = values.tensor.as<float>()[i * kHeadDim];
    return first_values;
  }

  Device* device_ = nullptr;
  std::unique_ptr<DaemonProcess> daemon_;
  std::optional<Client> client_;
  std::optional<Pool> pool_;
};

TEST_P(ClientTest, BatchCommitsForksAndStepsInOneMessage) {
  ASSERT_OK_AND_ASSIGN(const auto worker, Worker::Attach(*pool_));
  Batch batch(*pool_);
  const Sequence parent = batch.Admit(MakePrompt("s", {7, 8}));
  ASSERT_OK_AND_ASSIGN(const Step prefill, batch.Step({{parent.id(), 100, true}}));
  EXPECT_THAT(prefill.counts(), testing::ElementsAre(2));
  ASSERT_OK(RunStep(*worker, prefill, 1));

  ASSERT_OK(batch.Commit(prefill));
  const Sequence child = batch.Fork(parent, 1);
  ASSERT_OK_AND_ASSIGN(const Step decode, batch.Step({{child.id()}, {parent.id()}}));
  EXPECT_EQ(child.Length().value(), 1);
  EXPECT_EQ(child.Reserved().value(), 2);
  ASSERT_OK(RunStep(*worker, decode, 2));
  ASSERT_OK(decode.Commit());
  EXPECT_THAT(ReadFirstValues(parent), testing::ElementsAre(1, 1, 2));
  EXPECT_THAT(ReadFirstValues(child), testing::ElementsAre(1, 2));
}

TEST_P(ClientTest, OutOfPagesErrorReportsShortfall) {
  ASSERT_OK_AND_ASSIGN(const auto worker, Worker::Attach(*pool_));
  ASSERT_OK_AND_ASSIGN(const Sequence sequence, pool_->Admit(MakePrompt("s", {})));
  EXPECT_EQ(GetPageShortfall(pool_->Step({{sequence.id(), 35 * 16}}).status()), 3);
  EXPECT_EQ(GetPageShortfall(pool_->Step({{sequence.id() + 1}}).status()), std::nullopt);
}

TEST_P(ClientTest, KernelErrorFlagFailsStep) {
  ASSERT_OK_AND_ASSIGN(const auto worker, Worker::Attach(*pool_));
  ASSERT_OK_AND_ASSIGN(const Sequence sequence, pool_->Admit(MakePrompt("s", {1})));
  ASSERT_OK_AND_ASSIGN(const Step step, pool_->Step({{sequence.id()}}));
  ASSERT_OK_AND_ASSIGN(const Array row, client_->CreateBuffer(DType::kFloat32, {1, 1, kHeadDim}));
  ASSERT_OK(worker->Begin(step));
  const int32_t out_of_range_slot = 33 * 16;
  ASSERT_OK(
      device_->CopyMemory(worker->Plan(0)->slots.data, &out_of_range_slot, sizeof(int32_t), {}));
  ASSERT_OK(device_->SynchronizeStream({}));
  ASSERT_OK(worker->Append(0, RopeAppendArgs{.k = row.tensor, .v = row.tensor}));
  ASSERT_OK(worker->End());
  EXPECT_TRUE(HasError(step.Commit(), absl::StatusCode::kAborted, "slot"));
  EXPECT_TRUE(sequence.Describe()->failed());

  ASSERT_OK(sequence.Truncate(0));
  ASSERT_OK_AND_ASSIGN(const Step retried_step, pool_->Step({{sequence.id()}}));
  ASSERT_OK(RunStep(*worker, retried_step, 3));
  EXPECT_OK(retried_step.Commit());
}

TEST_P(ClientTest, ThreadsShareOneClient) {
  std::vector<std::jthread> threads(4);
  for (int thread = 0; thread < 4; ++thread) {
    threads[thread] = std::jthread([&, thread] {
      ASSERT_OK_AND_ASSIGN(const auto worker, Worker::Attach(*pool_));
      ASSERT_OK_AND_ASSIGN(const Sequence sequence, pool_->Admit(MakePrompt("s", {})));
      std::vector<float> expected;
      for (int i = 0; i < 40; ++i) {
        ASSERT_OK_AND_ASSIGN(const Step step,
                             pool_->Step({{sequence.id()}}, {worker->info().id()}));
        ASSERT_OK(RunStep(*worker, step, expected.emplace_back(100 * thread + i)));
        ASSERT_OK(step.Commit());
      }
      EXPECT_EQ(ReadFirstValues(sequence), expected);
    });
  }
}

TEST_P(ClientTest, DestroyingLastHandleReleasesSequence) {
  std::optional<Sequence> copy;
  {
    ASSERT_OK_AND_ASSIGN(const Sequence sequence, pool_->Admit(MakePrompt("s", {1})));
    copy = sequence;
  }
  EXPECT_EQ(pool_->Describe()->stats().sequences(), 1);
  copy.reset();
  EXPECT_EQ(pool_->Describe()->stats().sequences(), 0);
}

TEST_P(ClientTest, UnparsableOrderDoesNotDropOtherOrders) {
  Batch batch(*pool_);
  const Sequence before = batch.Admit(MakePrompt("s", {1}));
  batch.Admit(MakePrompt("not UTF-8: \xff", {1}));
  const Sequence after = batch.Admit(MakePrompt("s", {2}));
  EXPECT_TRUE(HasError(batch.Send(), absl::StatusCode::kInvalidArgument, "ScheduleRequest"));
  EXPECT_EQ(batch.size(), 1);
  ASSERT_OK(batch.Send());
  EXPECT_OK(before.Describe().status());
  EXPECT_OK(after.Describe().status());
}

TEST_P(ClientTest, InterruptScopeCancelsWait) {
  ASSERT_OK_AND_ASSIGN(const auto worker, Worker::Attach(*pool_));
  ASSERT_OK_AND_ASSIGN(const Sequence sequence, pool_->Admit(MakePrompt("s", {1})));
  ASSERT_OK_AND_ASSIGN(const Step step, pool_->Step({{sequence.id()}}));
  {
    const InterruptScope scope([] { return true; });
    EXPECT_TRUE(absl::IsCancelled(step.Wait(absl::Hours(1))));
  }
  EXPECT_OK(RunStep(*worker, step, 1));
}

TEST_P(ClientTest, PlanRingWrapsAroundWithPlansInFlight) {
  ASSERT_OK_AND_ASSIGN(const auto worker, Worker::Attach(*pool_, {.external_writes = true}));
  constexpr int kStepCount = 3000;
  std::jthread worker_thread([&] {
    for (int i = 0; i < kStepCount; ++i) {
      ASSERT_OK_AND_ASSIGN(const std::optional<Step> step, worker->NextStep(absl::Seconds(60)));
      ASSERT_TRUE(step.has_value());
      ASSERT_THAT(step->counts(), testing::ElementsAre(1 + i % 50));
      ASSERT_OK(worker->Begin(*step));
      ASSERT_OK(worker->End());
    }
  });
  Batch batch(*pool_);
  std::vector<Step> steps;
  for (int i = 0; i < kStepCount; ++i) {
    if (i >= 5) {
      ASSERT_OK(steps[i - 5].Wait());
    }
    const Sequence sequence = batch.Admit(MakePrompt("s", {}));
    ASSERT_OK_AND_ASSIGN(const Step step, batch.Step({{sequence.id(), 1 + i % 50}}));
    ASSERT_OK(batch.Commit(steps.emplace_back(step)));
    batch.Release(sequence);
  }
  ASSERT_OK(batch.Send());
  ASSERT_OK(steps.back().Wait());
  EXPECT_EQ(pool_->Describe()->stats().free(), 32);
}

INSTANTIATE_TEST_SUITE_P(Each, ClientTest, testing::Values(DeviceKind::kCpu, DeviceKind::kCuda),
                         [](const auto& info) { return info.index == 0 ? "cpu" : "cuda"; });

}  // namespace
}  // namespace kvkeep::client
