// Tests what an interrupted C++ call does while the daemon is running its kernels.
#include <csignal>
#include <memory>
#include <optional>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "client/cpp/client.h"
#include "client/examples/demo/daemon_process.h"
#include "kernels/device/device.h"
#include "tests/support/status_testing.h"

namespace kvkeep::client {
namespace {

// Plans two steps. The launch of the first rotates `query_` in place for about one second. The
// query is cudaMalloc memory on a GPU, and a buffer on the cpu device, which shares no other
// memory.
class LaunchInterruptionTest : public testing::TestWithParam<DeviceKind> {
 protected:
  static constexpr int32_t kTokenCount = 2048;
  static constexpr int64_t kRotaryDim = 64;
  static constexpr int kAppendCount = 1000;
  static constexpr float kRowValue = 1;

  void SetUp() override {
    const absl::StatusOr<Device*> device = Device::Open({GetParam(), 0});
    if (!device.ok()) GTEST_SKIP() << "needs a GPU: " << device.status().message();
    device_ = *device;
    ASSERT_OK_AND_ASSIGN(daemon_, DaemonProcess::Start(device_->id()));
    ASSERT_OK_AND_ASSIGN(client_, Client::Connect(daemon_->runtime_dir()));
    ASSERT_OK(PlanSteps());
    ASSERT_OK(AllocateTensors());
  }

  absl::Status PlanSteps() {
    v1::PoolSpec spec;
    spec.mutable_shape()->set_layers(1);
    spec.mutable_shape()->set_kv_heads(1);
    spec.mutable_shape()->set_head_dim(kRotaryDim);
    spec.mutable_shape()->set_rotary_dim(kRotaryDim);
    spec.set_pairing(v1::PAIRING_HALF);
    spec.set_dtype("fp32");
    spec.set_pages(256);
    spec.set_max_tokens(kTokenCount);
    KVKEEP_ASSIGN_OR_RETURN(pool_, client_->CreatePool("p", spec));
    KVKEEP_ASSIGN_OR_RETURN(
        worker_, Worker::Attach(*pool_, {.daemon_launches = true, .max_step_tokens = kTokenCount}));
    KVKEEP_ASSIGN_OR_RETURN(sequence_, pool_->Admit(MakePrompt("s", {})));
    KVKEEP_ASSIGN_OR_RETURN(step_, pool_->Step({{sequence_->id(), kTokenCount}}));
    KVKEEP_ASSIGN_OR_RETURN(next_sequence_, pool_->Admit(MakePrompt("s", {})));
    KVKEEP_ASSIGN_OR_RETURN(next_step_, pool_->Step({{next_sequence_->id()}}));
    return absl::OkStatus();
  }

  absl::Status AllocateTensors() {
    if (device_->id().is_cuda()) {
      query_.tensor =
          Tensor::Dense(nullptr, DType::kFloat32, device_->id(), {kTokenCount, 2048, kRotaryDim});
      KVKEEP_ASSIGN_OR_RETURN(
          DeviceResource memory,
          device_->AllocateMemory(query_.tensor.element_count() * sizeof(float)));
      query_.tensor.data = memory.data();
      query_.owner = std::make_shared<DeviceResource>(std::move(memory));
    } else {
      KVKEEP_ASSIGN_OR_RETURN(query_, CreateRowBuffer());
    }
    KVKEEP_ASSIGN_OR_RETURN(rows_, CreateRowBuffer());
    KVKEEP_ASSIGN_OR_RETURN(output_values_, CreateRowBuffer());
    const std::vector<float> values(kTokenCount * kRotaryDim, kRowValue);
    KVKEEP_RETURN_IF_ERROR(
        device_->CopyMemory(rows_.tensor.data, values.data(), values.size() * sizeof(float), {}));
    return device_->SynchronizeStream({});
  }

  absl::StatusOr<Array> CreateRowBuffer() const {
    return client_->CreateBuffer(DType::kFloat32, {kTokenCount, 1, kRotaryDim});
  }

  // Begins the step, and queues its appends until the next Flush.
  absl::Status QueueAppends() {
    KVKEEP_RETURN_IF_ERROR(worker_->Begin(*step_));
    KVKEEP_RETURN_IF_ERROR(worker_->Defer());
    const RopeAppendArgs args = {
        .q = query_.tensor, .k = rows_.tensor, .v = rows_.tensor, .v_out = output_values_.tensor};
    for (int i = 0; i < kAppendCount; ++i) KVKEEP_RETURN_IF_ERROR(worker_->RopeAppend(0, args));
    return absl::OkStatus();
  }

  // Returns whether an append has written `output_values_`.
  bool HasLaunchStarted() const {
    float value = 0;
    EXPECT_OK(device_->CopyMemory(&value, output_values_.tensor.data, sizeof(value), {}));
    EXPECT_OK(device_->SynchronizeStream({}));
    return value == kRowValue;
  }

  Device* device_ = nullptr;
  // `query_` is declared first, so that it is freed only after the daemon has exited.
  Array query_;
  std::unique_ptr<DaemonProcess> daemon_;
  std::optional<Client> client_;
  std::optional<Pool> pool_;
  std::unique_ptr<Worker> worker_;
  std::optional<Sequence> sequence_;
  std::optional<Step> step_;
  std::optional<Sequence> next_sequence_;
  std::optional<Step> next_step_;
  Array rows_;
  Array output_values_;
};

TEST_P(LaunchInterruptionTest, ClientHoldsTensorOwnerUntilAbandonedLaunchHasFinished) {
  ASSERT_OK_AND_ASSIGN(const v1::GetStatusResponse daemon_status, client_->Status());
  const auto server_pid = static_cast<pid_t>(daemon_status.server_pid());
  ASSERT_GT(server_pid, 0);
  ASSERT_OK(QueueAppends());
  std::weak_ptr<void> weak_owner;
  {
    const absl::Cleanup resume_server = [&] { kill(server_pid, SIGCONT); };
    {
      const TensorOwnerScope owner_scope([&] {
        const std::shared_ptr<void> owner = std::make_shared<Array>(query_);
        weak_owner = owner;
        return owner;
      });
      const InterruptScope interrupt_scope(
          [&] { return HasLaunchStarted() && kill(server_pid, SIGSTOP) == 0; });
      ASSERT_TRUE(HasError(worker_->Flush(), absl::StatusCode::kCancelled, "has started"));
    }
    EXPECT_FALSE(weak_owner.expired());
  }
  ASSERT_OK(worker_->End(/*ok=*/false));
  EXPECT_TRUE(HasError(worker_->Begin(*next_step_), absl::StatusCode::kAborted, "overwritten"));
  EXPECT_TRUE(weak_owner.expired());
  EXPECT_TRUE(absl::IsAborted(step_->Commit()));
  EXPECT_OK(worker_->Begin(*next_step_));
}

TEST_P(LaunchInterruptionTest, CallWithoutOwnerScopeWaitsOnlyIfLaunchWritesCudaMallocMemory) {
  ASSERT_OK(QueueAppends());
  absl::Status status;
  {
    const InterruptScope interrupt_scope([&] { return HasLaunchStarted(); });
    status = worker_->Flush();
    ASSERT_TRUE(interrupt_scope.interrupted());
  }
  if (device_->id().is_cuda()) {
    EXPECT_OK(status);
    EXPECT_OK(worker_->End());
    EXPECT_OK(step_->Commit());
    EXPECT_OK(worker_->Begin(*next_step_));
  } else {
    EXPECT_TRUE(HasError(status, absl::StatusCode::kCancelled, "has started"));
    EXPECT_OK(worker_->End(/*ok=*/false));
    EXPECT_TRUE(absl::IsAborted(worker_->Begin(*next_step_)));
  }
}

INSTANTIATE_TEST_SUITE_P(Each, LaunchInterruptionTest,
                         testing::Values(DeviceKind::kCpu, DeviceKind::kCuda),
                         [](const auto& info) { return info.index == 0 ? "cpu" : "cuda"; });

}  // namespace
}  // namespace kvkeep::client
