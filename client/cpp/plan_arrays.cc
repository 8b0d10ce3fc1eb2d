#include "client/cpp/plan_arrays.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "client/cpp/worker.h"
#include "kernels/base/status_macros.h"
#include "proto/cpp/plan_ring.h"

namespace kvkeep::client {
namespace {

constexpr int64_t kMaskWords = 8;  // A tree has at most 256 nodes.
constexpr int64_t kAlignmentWords = 64;

int32_t GetMaxValue(absl::Span<const int32_t> values) {
  int32_t largest = 0;
  for (const int32_t value : values) largest = std::max(largest, value);
  return largest;
}

}  // namespace

absl::StatusOr<std::unique_ptr<PlanArrays>> PlanArrays::Create(Device& device,
                                                               const v1::PoolInfo& pool,
                                                               const v1::WorkerInfo& worker,
                                                               const WorkerOptions& options) {
  std::unique_ptr<PlanArrays> arrays(new PlanArrays);
  arrays->device_ = device.id();
  arrays->page_tokens_ = pool.page_tokens();
  arrays->max_table_pages_ = worker.max_table_pages();
  const int64_t sequence_count = worker.max_sequences();
  const int64_t token_count = worker.max_step_tokens();
  int64_t words = 0;
  const auto allocate_column = [&](int64_t capacity) {
    return Column{std::exchange(words, RoundUp(words + capacity, kAlignmentWords)), capacity};
  };
  arrays->error_flag_ = allocate_column(1);
  arrays->markers_ = allocate_column(options.external_writes ? 0 : pool.layers_size());
  arrays->query_starts_ = allocate_column(sequence_count + 1);
  for (Column* column : {&arrays->lengths_, &arrays->rope_offsets_, &arrays->tree_sizes_}) {
    *column = allocate_column(sequence_count);
  }
  arrays->tree_mask_ = allocate_column(token_count * kMaskWords);
  // The axes, and the slots of the groups, are evenly spaced, so each set forms a strided tensor.
  const int axes = pool.mrope_axes().empty() ? 1 : 3;
  arrays->positions_.resize(axes);
  arrays->rope_rows_.resize(pool.table_rows_size() > 1 ? axes : 0);
  arrays->groups_.resize(pool.groups());
  for (Column& axis : arrays->positions_) axis = allocate_column(token_count);
  for (Column& axis : arrays->rope_rows_) axis = allocate_column(token_count);
  for (Group& group : arrays->groups_) group.slots = allocate_column(token_count);
  for (Group& group : arrays->groups_) {
    for (Column* column :
         {&group.kv_lengths, &group.sink_rows, &group.window_rows, &group.dropped_tokens}) {
      *column = allocate_column(sequence_count);
    }
    group.page_table = allocate_column(sequence_count * worker.max_table_pages());
    group.rows.resize(sequence_count);
    if (!options.csr) continue;
    group.indptr = allocate_column(sequence_count + 1);
    group.indices = allocate_column(sequence_count * worker.max_table_pages());
    group.last_page_len = allocate_column(sequence_count);
  }
  KVKEEP_ASSIGN_OR_RETURN(arrays->staged_array_, StagedDeviceArray::Create(device, words));

  KVKEEP_ASSIGN_OR_RETURN(const DeviceResource temporary_stream, device.CreateStream());
  const Stream stream = {temporary_stream.data()};
  for (Group& group : arrays->groups_) arrays->SetColumn(group.slots, {}, -1);
  KVKEEP_RETURN_IF_ERROR(arrays->staged_array_->UploadChanges({}, {}, stream));
  KVKEEP_RETURN_IF_ERROR(arrays->LaunchEpilogue(nullptr, /*ok=*/false, stream));
  KVKEEP_RETURN_IF_ERROR(device.SynchronizeStream(stream));
  return arrays;
}

void PlanArrays::SetColumn(Column& column, absl::Span<const int32_t> values, int32_t padding) {
  int32_t* const words = staged_array_->host() + column.offset;
  const int64_t count = values.size();
  const int64_t end =
      padding == column.padding ? std::max(count, column.used_count) : column.capacity;
  const int64_t unchanged_count =
      std::mismatch(values.begin(), values.end(), words).first - values.begin();
  std::copy(values.begin() + unchanged_count, values.end(), words + unchanged_count);
  std::fill(words + count, words + end, padding);
  staged_array_->MarkWordsChanged(column.offset + unchanged_count, end - unchanged_count);
  column.used_count = count;
  column.padding = padding;
}

void PlanArrays::SetAxisColumns(std::vector<Column>& axes, absl::Span<const int32_t> values) {
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    const size_t token_count = values.size() / axes.size();
    SetColumn(axes[axis], values.subspan(axis * token_count, token_count));
  }
}

void PlanArrays::ApplyTableEdits(const v1::Plan& plan) {
  const int32_t tables = 1 + GetMaxValue(plan.tables());
  for (size_t group_index = 0; group_index < groups_.size(); ++group_index) {
    if (std::ssize(groups_[group_index].tables) < tables)
      groups_[group_index].tables.resize(tables);
    const auto& edits = plan.groups(group_index).table_edits();
    for (auto edit = edits.begin(); edit != edits.end(); edit += 5 + edit[4]) {
      const auto [index, erase_index, erase_count, keep_count, add_count] =
          std::array{edit[0], edit[1], edit[2], edit[3], edit[4]};
      Table& table = groups_[group_index].tables[plan.tables(index)];
      std::vector<int32_t>& pages = table.pages;
      if (erase_count > 0) {
        pages.erase(pages.begin() + erase_index, pages.begin() + erase_index + erase_count);
        table.synced_count = std::min(table.synced_count, erase_index);
      }
      table.synced_count = std::min(table.synced_count, keep_count);
      pages.resize(keep_count);
      pages.insert(pages.end(), edit + 5, edit + 5 + add_count);
    }
  }
}

// Only the new pages are uploaded for a sequence whose index in the batch is unchanged.
void PlanArrays::SetDenseTable(const v1::Plan& plan, Group& group) {
  group.width = 0;
  for (int32_t i = 0; i < plan.tables_size(); ++i) {
    Table& table = group.tables[plan.tables(i)];
    Row& row = group.rows[i];
    const int32_t page_count = table.pages.size();
    const int32_t first = table.row == i && row.table == plan.tables(i) ? table.synced_count : 0;
    const int32_t end = std::max(page_count, row.page_count);
    if (first < end) {
      const int64_t offset = group.page_table.offset + i * max_table_pages_;
      int32_t* const words = staged_array_->host() + offset;
      std::copy(table.pages.begin() + first, table.pages.end(), words + first);
      std::fill(words + page_count, words + end, 0);
      staged_array_->MarkWordsChanged(offset + first, end - first);
    }
    row = {plan.tables(i), page_count};
    table.row = i;
    table.synced_count = page_count;
    group.width = std::max(group.width, page_count);
  }
}

void PlanArrays::SetCsrTable(const v1::Plan& plan, const v1::GroupPlan& group_plan, Group& group) {
  std::vector<int32_t> indptr = {0};
  std::vector<int32_t> last_page_len;
  scratch_.clear();
  for (int32_t i = 0; i < plan.tables_size(); ++i) {
    const int32_t last_row = group_plan.kv_lengths(i) - 1;
    const std::vector<int32_t>& pages = group.tables[plan.tables(i)].pages;
    scratch_.insert(scratch_.end(), pages.begin(), pages.begin() + last_row / page_tokens_ + 1);
    indptr.push_back(scratch_.size());
    last_page_len.push_back(last_row % page_tokens_ + 1);
  }
  SetColumn(group.indices, scratch_);
  SetColumn(group.indptr, indptr, indptr.back());
  SetColumn(group.last_page_len, last_page_len);
}

void PlanArrays::SetTreeMask(const v1::Plan& plan) {
  scratch_.clear();
  const int32_t* parents = plan.tree_parents().data();
  for (int32_t i = 0; i < plan.tree_sizes_size(); ++i) {
    const int32_t node_count = plan.tree_sizes(i);
    for (int32_t token = node_count - plan.query_lengths(i); token < node_count; ++token) {
      std::array<uint32_t, kMaskWords> ancestor_mask = {};
      for (int32_t node = token; node >= 0; node = parents[node]) {
        ancestor_mask[node / 32] |= 1U << node % 32;
      }
      scratch_.append_range(ancestor_mask);
    }
    parents += node_count;
  }
  SetColumn(tree_mask_, scratch_);
}

absl::StatusOr<PageOperations> PlanArrays::UploadPlan(const v1::Plan& plan, bool stores_rows,
                                                      Stream stream) {
  scratch_.assign(plan.query_lengths_size() + 1, 0);
  std::partial_sum(plan.query_lengths().begin(), plan.query_lengths().end(), scratch_.begin() + 1);
  SetColumn(query_starts_, scratch_, scratch_.back());
  applies_rope_ = plan.rope_mode() == v1::ROPE_MODE_NORMAL;
  max_query_length_ = GetMaxValue(plan.query_lengths());
  SetColumn(lengths_, plan.lengths());
  SetColumn(rope_offsets_, plan.rope_offsets());
  SetColumn(tree_sizes_, plan.tree_sizes());
  SetTreeMask(plan);
  SetAxisColumns(positions_, plan.positions());
  SetAxisColumns(rope_rows_, plan.rope_rows());
  for (int group_index = 0; group_index < std::ssize(groups_); ++group_index) {
    Group& group = groups_[group_index];
    const v1::GroupPlan& group_plan = group_index < plan.groups_size()
                                          ? plan.groups(group_index)
                                          : v1::GroupPlan::default_instance();
    if (stores_rows) SetColumn(group.slots, group_plan.slots(), -1);
    SetColumn(group.kv_lengths, group_plan.kv_lengths());
    group.max_kv_length = GetMaxValue(group_plan.kv_lengths());
    SetColumn(group.sink_rows, group_plan.sink_rows());
    SetColumn(group.window_rows, group_plan.window_rows());
    SetColumn(group.dropped_tokens, group_plan.dropped_tokens());
    SetDenseTable(plan, group);
    if (group.indptr.capacity > 0) SetCsrTable(plan, group_plan, group);
  }
  std::array<Tensor, 4> lists;
  KVKEEP_RETURN_IF_ERROR(
      staged_array_->UploadChanges({plan.copies(), plan.moves(), plan.move_starts(), plan.zeroes()},
                                   absl::MakeSpan(lists), stream));
  return PageOperations{lists[0], lists[1], lists[2], lists[3]};
}

void PlanArrays::SetMarker(int32_t layer, int32_t marker) {
  if (markers_.capacity == 0) return;
  staged_array_->host()[markers_.offset + layer] = marker;
  markers_on_host_ = true;
}

absl::Status PlanArrays::LaunchEpilogue(int32_t* result_words, bool ok, Stream stream) {
  // On the cpu device, the host array is also the device array.
  if (std::exchange(markers_on_host_, false) && device_.is_cuda()) {
    staged_array_->MarkWordsChanged(markers_.offset, markers_.capacity);
    ok &= staged_array_->UploadChanges({}, {}, stream).ok();
    std::fill_n(staged_array_->host() + markers_.offset, markers_.capacity, 0);
  }
  const StepIndices indices = GetStepIndices();
  const int32_t token_count = groups_[0].slots.used_count;
  for (Group& group : groups_) {
    std::fill_n(staged_array_->host() + group.slots.offset,
                std::exchange(group.slots.used_count, 0), -1);
  }
  return LaunchStepEpilogue({.slots = indices.slots.as<int32_t>(),
                             .slot_stride = indices.slots.strides[0],
                             .group_count = static_cast<int32_t>(groups_.size()),
                             .token_count = token_count,
                             .markers = indices.markers,
                             .marker_count = static_cast<int32_t>(markers_.capacity),
                             .checks_markers = ok,
                             .applies_rope = applies_rope_,
                             .error_flag = indices.error_flag.as<int32_t>(),
                             .result_words = result_words,
                             .outcome = ok ? kFinished : kFailed,
                             .completion_counter = staged_array_->completed_upload_count(),
                             .completion_count = staged_array_->upload_count()},
                            device_, stream);
}

StepIndices PlanArrays::GetStepIndices() const {
  const auto make_strided_view = [&](const Column& first, int64_t count) {
    Tensor tensor = Tensor::Dense(staged_array_->device() + first.offset, DType::kInt32, device_,
                                  {count, first.capacity});
    tensor.strides[0] = RoundUp(first.capacity, kAlignmentWords);
    return tensor;
  };
  return {.rope_rows = make_strided_view((rope_rows_.empty() ? positions_ : rope_rows_)[0],
                                         positions_.size()),
          .slots = make_strided_view(groups_[0].slots, groups_.size()),
          .error_flag = make_strided_view(error_flag_, 1).Select(0, 0),
          .markers = markers_.capacity == 0 ? nullptr : staged_array_->device() + markers_.offset};
}

PlanView PlanArrays::GetView(int32_t group_index, PlanViewOptions options) const {
  const Group& group = groups_[group_index];
  const int64_t sequence_count = lengths_.used_count;
  const int64_t token_count = positions_[0].used_count;
  int32_t* const base = options.host ? staged_array_->host() : staged_array_->device();
  const DeviceId device = options.host ? DeviceId() : device_;
  const auto make_vector = [&](const Column& column, int64_t count) {
    if (column.capacity == 0) return Tensor();
    return Tensor::Dense(base + column.offset, DType::kInt32, device,
                         {options.padded ? column.capacity : count});
  };
  const auto make_matrix = [&](const Column& column, int64_t stride, int64_t rows, int64_t width) {
    const Tensor matrix = Tensor::Dense(base + column.offset, DType::kInt32, device,
                                        {column.capacity / stride, stride});
    return options.padded ? matrix : matrix.Slice(0, 0, rows).Slice(1, 0, width);
  };
  PlanView view = {
      .sequences = static_cast<int32_t>(sequence_count),
      .tokens = static_cast<int32_t>(token_count),
      .max_query_length = max_query_length_,
      .max_kv_length = group.max_kv_length,
      .query_starts = make_vector(query_starts_, sequence_count + 1),
      .lengths = make_vector(lengths_, sequence_count),
      .positions = make_vector(positions_[0], token_count),
      .rope_offsets = make_vector(rope_offsets_, sequence_count),
      .slots = make_vector(group.slots, token_count),
      .page_table = make_matrix(group.page_table, max_table_pages_, sequence_count, group.width),
      .kv_lengths = make_vector(group.kv_lengths, sequence_count),
      .sink_rows = make_vector(group.sink_rows, sequence_count),
      .window_rows = make_vector(group.window_rows, sequence_count),
      .dropped_tokens = make_vector(group.dropped_tokens, sequence_count),
      .indptr = make_vector(group.indptr, sequence_count + 1),
      .indices = make_vector(group.indices, group.indices.used_count),
      .last_page_len = make_vector(group.last_page_len, sequence_count),
      .tree_sizes = make_vector(tree_sizes_, sequence_count),
      .tree_mask = make_matrix(tree_mask_, kMaskWords, token_count, kMaskWords)};
  if (positions_.size() > 1) {
    view.positions = Tensor::Dense(view.positions.data, DType::kInt32, device,
                                   {std::ssize(positions_), view.positions.shape[0]});
    view.positions.strides[0] = positions_[1].offset - positions_[0].offset;
  }
  return view;
}

}  // namespace kvkeep::client
