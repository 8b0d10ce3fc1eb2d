// Checks that a kernel that overlaps its predecessor still observes all of the predecessor's
// writes.

#include "kernels/device/cuda_call.h"
#include "kernels/ops/copy_blocks.h"
#include "kernels/ops/rope_append.h"
#include "tests/unit/kernels/append_reference.h"
#include "tests/unit/kernels/delayed_copy.h"

namespace kvkeep {
namespace {

using OverlapTest = DeviceTest;
INSTANTIATE_TEST_SUITE_P(, OverlapTest, testing::Values(DeviceKind::kCuda),
                         [](const auto&) { return "cuda"; });

using Launches = std::function<absl::Status(Stream)>;

// Runs `launches` as a CUDA graph, which also prevents lazy module loading from serializing them.
absl::Status RunAsGraph(const Launches& launches, Stream stream) {
  auto* handle = static_cast<cudaStream_t>(stream.handle);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t graph_exec = nullptr;
  KVKEEP_RETURN_IF_ERROR(
      KVKEEP_CUDA_CALL(cudaStreamBeginCapture, handle, cudaStreamCaptureModeGlobal));
  const absl::Status capture_status = launches(stream);
  KVKEEP_RETURN_IF_ERROR(KVKEEP_CUDA_CALL(cudaStreamEndCapture, handle, &graph));
  KVKEEP_RETURN_IF_ERROR(capture_status);
  KVKEEP_RETURN_IF_ERROR(KVKEEP_CUDA_CALL(cudaGraphInstantiate, &graph_exec, graph, 0));
  KVKEEP_RETURN_IF_ERROR(KVKEEP_CUDA_CALL(cudaGraphLaunch, graph_exec, handle));
  KVKEEP_RETURN_IF_ERROR(KVKEEP_CUDA_CALL(cudaGraphExecDestroy, graph_exec));
  return KVKEEP_CUDA_CALL(cudaGraphDestroy, graph);
}

// Input tensors that contain 0xff bytes until a delayed kernel copies their values in.
class DelayedInputs {
 public:
  explicit DelayedInputs(Workspace& workspace) : workspace_(workspace) {}

  Tensor MakeDelayedTensor(const Tensor& source) {
    const Tensor delayed = workspace_.MakeDenseTensor(
        source.dtype, Dims(&source.shape[0], &source.shape[source.rank]));
    copies_.emplace_back(delayed, source);
    return delayed;
  }

  absl::Status RunCopiesAndConsumer(const Tensor& flag, bool as_graph, const Launches& consumer) {
    const Launches launch_all = [&](Stream stream) {
      for (const auto& [delayed, source] : copies_) {
        KVKEEP_RETURN_IF_ERROR(LaunchDelayedCopy(delayed, source, stream));
      }
      return consumer(stream);
    };
    KVKEEP_RETURN_IF_ERROR(workspace_.RunWithFlag(flag, [&](Stream stream) {
      return as_graph ? RunAsGraph(launch_all, stream) : launch_all(stream);
    }));
    for (auto [delayed, source] : copies_) {
      delayed =
          Tensor::Dense(delayed.data, delayed.dtype, delayed.device, {delayed.element_count()});
      source = Tensor::Dense(source.data, source.dtype, source.device, {source.element_count()});
      for (int64_t i = 0; i < delayed.shape[0]; ++i) {
        workspace_.ExpectBits(delayed, {i}, workspace_.GetBits(source, {i}));
      }
    }
    return absl::OkStatus();
  }

 private:
  Workspace& workspace_;
  std::vector<std::pair<Tensor, Tensor>> copies_;
};

TEST_P(OverlapTest, AppendWaitsForEveryInputThatMayChange) {
  for (int options = 0; options < 16; ++options) {
    const bool settled = (options & 1) != 0;
    const bool normed = (options & 2) != 0;
    Workspace workspace(device(), options);
    DelayedInputs inputs(workspace);
    const auto make_index = [&](const Tensor& source) {
      return settled ? source : inputs.MakeDelayedTensor(source);
    };
    const BatchCase batch = {
        .tokens = {{5, {2}}, {0, {7}}},
        .rotation = {.cos_sin = workspace.FillWithRandomValues(
                         workspace.MakeDenseTensor(DType::kFloat32, {8, 64}))}};
    const Tensor k =
        workspace.FillWithRandomValues(workspace.MakeDenseTensor(DType::kBFloat16, {2, 1, 64}));
    const Tensor weight =
        workspace.FillWithRandomValues(workspace.MakeDenseTensor(DType::kBFloat16, {64}));
    const auto make_table_placement = [&] {
      const Tensor table = make_index(workspace.MakeInt32({1, 0}));
      return Placement{.page_table = Tensor::Dense(table.data, table.dtype, table.device, {2, 1}),
                       .lengths = make_index(workspace.MakeInt32({2, 1}))};
    };
    const RopeAppendArgs args = {
        .k = inputs.MakeDelayedTensor(k),
        .rotation = {.cos_sin = make_index(batch.rotation.cos_sin),
                     .positions = make_index(workspace.MakeInt32({2, 7}))},
        .key_cache = workspace.MakeDenseTensor(DType::kBFloat16, {2, 4, 1, 64}),
        .placement = (options & 8) != 0 ? make_table_placement()
                                        : Placement{make_index(workspace.MakeInt32({5, 0}))},
        .k_norm_weight = normed ? inputs.MakeDelayedTensor(weight) : Tensor(),
        .settled = settled,
        .error_flag = workspace.MakeInt32({0})};
    ASSERT_OK(inputs.RunCopiesAndConsumer(args.error_flag, (options & 4) != 0,
                                          [&](Stream stream) { return RopeAppend(args, stream); }));
    for (int64_t token = 0; token < 2; ++token) {
      Head head = ReadHead(workspace, k, token, 0, 0, 64);
      if (normed) NormalizeHead(workspace, weight, args.norm_epsilon, 0, head);
      RotateHead(workspace, batch, token, 64, head);
      ExpectCachedHead(workspace, head, args.key_cache, batch.tokens[token].slot, 0, 0, 1);
    }
    EXPECT_TRUE(workspace.VerifyResults()) << "options " << options;
  }
}

TEST_P(OverlapTest, CopyBlocksWaitsForItsLists) {
  Workspace workspace(device(), 1);
  DelayedInputs inputs(workspace);
  const CopyBlocksArgs args = {.pool = workspace.FillWithRandomValues(
                                   workspace.MakeDenseTensor(DType::kInt32, {2, 1, 1, 1, 1, 1})),
                               .sources = inputs.MakeDelayedTensor(workspace.MakeInt32({1})),
                               .destinations = inputs.MakeDelayedTensor(workspace.MakeInt32({0})),
                               .error_flag = workspace.MakeInt32({0})};
  ASSERT_OK(inputs.RunCopiesAndConsumer(args.error_flag, /*as_graph=*/true,
                                        [&](Stream stream) { return CopyBlocks(args, stream); }));
  workspace.ExpectBits(args.pool, {0}, workspace.GetBits(args.pool, {1}));
  EXPECT_TRUE(workspace.VerifyResults());
}

}  // namespace
}  // namespace kvkeep
