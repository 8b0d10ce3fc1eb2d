// Maintains a worker's page tables and the arrays of PlanView. Internal; not thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "client/cpp/plan_view.h"
#include "client/cpp/staged_device_array.h"
#include "kernels/step/pool_view.h"
#include "kvkeep/v1/local.pb.h"

namespace kvkeep::client {

struct WorkerOptions;

class PlanArrays {
 public:
  static absl::StatusOr<std::unique_ptr<PlanArrays>> Create(Device& device,
                                                            const v1::PoolInfo& pool,
                                                            const v1::WorkerInfo& worker,
                                                            const WorkerOptions& options);

  // Applies the page table edits of `plan`. Must be called for every plan in order, including
  // cancelled plans.
  void ApplyTableEdits(const v1::Plan& plan);
  // Enqueues the upload of `plan`, which must be the last plan passed to ApplyTableEdits. Unless
  // `stores_rows` is set, the step's slots remain -1.
  absl::StatusOr<PageOperations> UploadPlan(const v1::Plan& plan, bool stores_rows, Stream stream);
  // Records the write marker of an append that the daemon launches, because a kernel stores the
  // marker only in a local launch.
  void SetMarker(int32_t layer, int32_t marker);
  // Enqueues the step's epilogue, which resets the slots and markers. The step succeeds if `ok` is
  // set and the markers match the step. See StepEpilogueArgs for `result_words`.
  absl::Status LaunchEpilogue(int32_t* result_words, bool ok, Stream stream);

  // Returns the arrays at full capacity. The caller must set `token_count` and `applies_rope`.
  StepIndices GetStepIndices() const;
  PlanView GetView(int32_t group_index, PlanViewOptions options) const;

 private:
  // A fixed range of the staged array. The first `used_count` words hold values, and the remaining
  // words hold `padding`.
  struct Column {
    int64_t offset = 0;
    int64_t capacity = 0;
    int64_t used_count = 0;
    int32_t padding = 0;
  };
  // One sequence's pages in one group. The first `synced_count` pages are already in row `row` of
  // the dense page table.
  struct Table {
    std::vector<int32_t> pages;
    int32_t row = -1;
    int32_t synced_count = 0;
  };
  struct Row {
    int32_t table = -1;
    int32_t page_count = 0;
  };
  struct Group {
    Column slots, kv_lengths, sink_rows, window_rows, dropped_tokens;
    Column page_table, indptr, indices, last_page_len;
    std::vector<Table> tables;
    std::vector<Row> rows;
    int32_t width = 0;  // The page count of the step's longest table.
    int32_t max_kv_length = 0;
  };

  PlanArrays() = default;

  void SetColumn(Column& column, absl::Span<const int32_t> values, int32_t padding = 0);
  void SetAxisColumns(std::vector<Column>& axes, absl::Span<const int32_t> values);
  void SetDenseTable(const v1::Plan& plan, Group& group);
  void SetCsrTable(const v1::Plan& plan, const v1::GroupPlan& group_plan, Group& group);
  void SetTreeMask(const v1::Plan& plan);

  DeviceId device_;
  int32_t page_tokens_ = 0;
  int64_t max_table_pages_ = 0;
  int32_t max_query_length_ = 0;
  std::unique_ptr<StagedDeviceArray> staged_array_;
  bool applies_rope_ = false;     // The uploaded plan's RoPE mode is "normal".
  bool markers_on_host_ = false;  // SetMarker has been called in this step.
  Column markers_;                // Empty if WorkerOptions::external_writes is set.
  Column error_flag_, query_starts_, lengths_, rope_offsets_, tree_sizes_, tree_mask_;
  std::vector<Column> positions_;
  std::vector<Column> rope_rows_;  // Empty if the RoPE table rows equal the positions.
  std::vector<Group> groups_;
  std::vector<int32_t> scratch_;
};

}  // namespace kvkeep::client
