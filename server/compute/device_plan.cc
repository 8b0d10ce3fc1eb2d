#include "server/compute/device_plan.h"

#include <algorithm>
#include <vector>

#include "kernels/base/status_macros.h"

namespace kvkeep {

absl::StatusOr<DevicePlan> DevicePlan::UploadPlan(const v1::Plan& plan, int64_t row_count,
                                                  DeviceExecutor::ExecutionContext& context) {
  const int64_t token_count = plan.groups(0).slots().size();
  const int64_t axis_count = plan.positions().size() / token_count;
  const int64_t group_count = plan.groups_size();
  row_count = std::max(row_count, token_count);

  std::vector<int32_t> words(axis_count * row_count, 0);
  words.resize((axis_count + group_count) * row_count, -1);
  const auto& rope_rows = plan.rope_rows().empty() ? plan.positions() : plan.rope_rows();
  for (int64_t axis = 0; axis < axis_count; ++axis) {
    std::copy_n(&rope_rows[axis * token_count], token_count, &words[axis * row_count]);
  }
  for (int64_t group = 0; group < group_count; ++group) {
    std::copy_n(plan.groups(group).slots().data(), token_count,
                &words[(axis_count + group) * row_count]);
  }
  for (const auto* page_operation :
       {&plan.copies(), &plan.moves(), &plan.move_starts(), &plan.zeroes()}) {
    words.insert(words.end(), page_operation->begin(), page_operation->end());
  }
  KVKEEP_ASSIGN_OR_RETURN(const Tensor uploaded, context.UploadIndices(words));

  int32_t* next_word = uploaded.as<int32_t>();
  const auto take_tensor = [&](absl::Span<const int64_t> shape) {
    const Tensor tensor = Tensor::Dense(next_word, DType::kInt32, uploaded.device, shape);
    next_word += tensor.element_count();
    return tensor;
  };
  return DevicePlan{
      {static_cast<int32_t>(token_count), plan.rope_mode() == v1::ROPE_MODE_NORMAL,
       take_tensor({axis_count, row_count}), take_tensor({group_count, row_count}),
       context.GetErrorFlag()},
      {take_tensor({std::ssize(plan.copies())}), take_tensor({std::ssize(plan.moves())}),
       take_tensor({std::ssize(plan.move_starts())}), take_tensor({std::ssize(plan.zeroes())})}};
}

}  // namespace kvkeep
