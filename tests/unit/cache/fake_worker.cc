#include "tests/unit/cache/fake_worker.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "kernels/base/status_macros.h"
#include "tests/unit/cache/fake_attention.h"

namespace kvkeep {

absl::Status FakeWorker::ApplyTableEdits(const Plan& plan) {
  for (int32_t group = 0; group < std::ssize(plan.groups); ++group) {
    const std::vector<int32_t>& edits = plan.groups[group].table_edits;
    for (auto edit = edits.begin(); edit != edits.end(); edit += 5 + edit[4]) {
      std::vector<int32_t>& table = tables_[{plan.tables[edit[0]], group}];
      if (edit[1] + edit[2] > std::ssize(table) || edit[2] + edit[3] > std::ssize(table)) {
        return Internal("a table edit erases %d entries at %d and keeps %d, but the table has %d",
                        edit[2], edit[1], edit[3], table.size());
      }
      table.erase(table.begin() + edit[1], table.begin() + edit[1] + edit[2]);
      table.resize(edit[3]);
      table.insert(table.end(), edit + 5, edit + 5 + edit[4]);
    }
  }
  return absl::OkStatus();
}

void FakeWorker::RunPrologue(const Plan& plan, std::mt19937_64* random) {
  const auto should_skip = [&] { return random != nullptr && (*random)() % 2 == 0; };
  const int32_t page_tokens = options_.page_tokens;
  for (size_t i = 0; i < plan.copies.size(); i += 3) {
    if (should_skip()) continue;
    std::copy_n(&rows_[plan.copies[i] * page_tokens], plan.copies[i + 2],
                &rows_[plan.copies[i + 1] * page_tokens]);
  }
  for (size_t run = 0; run + 1 < plan.move_starts.size(); ++run) {
    for (int32_t i = plan.move_starts[run]; i < plan.move_starts[run + 1]; ++i) {
      if (!should_skip()) rows_[plan.moves[2 * i + 1]] = rows_[plan.moves[2 * i]];
    }
  }
  for (size_t i = 0; i < plan.zeroes.size(); i += 2) {
    if (should_skip()) continue;
    std::fill_n(&rows_[plan.zeroes[i] * page_tokens + plan.zeroes[i + 1]],
                page_tokens - plan.zeroes[i + 1], 0);
  }
}

absl::Status FakeWorker::ValidatePrologue(const Plan& plan) const {
  std::set<int32_t> destinations;
  for (size_t i = 0; i < plan.copies.size(); i += 3) {
    if (!destinations.insert(plan.copies[i + 1]).second) {
      return Internal("page %d is the destination of two copies", plan.copies[i + 1]);
    }
  }
  for (size_t i = 0; i < plan.copies.size(); i += 3) {
    if (destinations.contains(plan.copies[i])) {
      return Internal("page %d is both a source and a destination of copies", plan.copies[i]);
    }
  }
  if (plan.moves.empty() != plan.move_starts.empty() ||
      (!plan.moves.empty() && plan.move_starts.back() * 2 != std::ssize(plan.moves))) {
    return Internal("move_starts, with %d entries, does not cover the %d moves",
                    plan.move_starts.size(), plan.moves.size() / 2);
  }
  return absl::OkStatus();
}

absl::Status FakeWorker::ComputeSequenceRows(const Plan& plan, int32_t group, int32_t index,
                                             int32_t first_token,
                                             const std::vector<uint64_t>& inputs,
                                             std::vector<uint64_t>& written) {
  const GroupPlan& group_plan = plan.groups[group];
  const std::vector<int32_t>& table = tables_[{plan.tables[index], group}];
  const int32_t page_tokens = options_.page_tokens;
  const auto get_entry_or_zero = [&](const std::vector<int32_t>& array) {
    return array.empty() ? 0 : array[index];
  };
  const auto get_slot = [&](int32_t row) {
    return table[row / page_tokens] * page_tokens + row % page_tokens;
  };
  const int32_t end = group_plan.kv_lengths[index];
  const int32_t begin = end - plan.query_lengths[index];
  if (end > std::ssize(table) * page_tokens) {
    return Internal("kv_length is %d, but the page table has only %d pages", end, table.size());
  }

  // Rows from `base` on are the nodes of a tree. Without a tree, `base` equals `end`.
  const int32_t base = end - get_entry_or_zero(plan.tree_sizes);
  const int32_t* parents =
      plan.tree_parents.data() +
      (base == end ? 0 : std::reduce(plan.tree_sizes.begin(), plan.tree_sizes.begin() + index));
  absl::Status status;
  for (int32_t row = begin; row < end; ++row) {
    std::vector<int32_t> visible_rows;
    for (int32_t earlier_row = 0; earlier_row < std::min(row, base); ++earlier_row) {
      if (earlier_row < get_entry_or_zero(group_plan.sink_rows) ||
          earlier_row >= get_entry_or_zero(group_plan.window_rows)) {
        visible_rows.push_back(earlier_row);
      }
    }
    const size_t non_tree_count = visible_rows.size();
    for (int32_t node = row < base ? -1 : parents[row - base]; node >= 0; node = parents[node]) {
      visible_rows.insert(visible_rows.begin() + non_tree_count, base + node);
    }
    const int32_t dropped = get_entry_or_zero(group_plan.dropped_tokens);
    const int32_t query = std::min(row, base) + (visible_rows.size() - non_tree_count) + dropped;
    uint64_t sum = 0;
    for (size_t i = 0; i < visible_rows.size(); ++i) {
      const int32_t key =
          (i < non_tree_count ? visible_rows[i] : base + (i - non_tree_count)) + dropped;
      if (AttendsTo(options_.groups[group], query, key)) sum += rows_[get_slot(visible_rows[i])];
    }
    const int32_t token = first_token + row - begin;
    if (group_plan.slots[token] != get_slot(row)) {
      status = Internal("token %d has slot %d, but its page table gives %d", token,
                        group_plan.slots[token], get_slot(row));
    }
    written.push_back(rows_[group_plan.slots[token]] = ComputeRowValue(inputs[token], group, sum));
  }
  for (int32_t row = 0; row < std::ssize(table) * page_tokens; ++row) {
    if (row < end ? rows_[get_slot(row)] == kPoison : rows_[get_slot(row)] != 0) {
      return Internal("row %d of a table with kv_length=%d has the stale value %d", row, end,
                      rows_[get_slot(row)]);
    }
  }
  return status;
}

absl::StatusOr<std::vector<uint64_t>> FakeWorker::RunPlan(const Plan& plan,
                                                          const std::vector<uint64_t>& inputs) {
  absl::Status status = ValidatePrologue(plan);
  RunPrologue(plan, nullptr);
  std::vector<uint64_t> written;
  for (int32_t group = 0; group < std::ssize(plan.groups); ++group) {
    for (int32_t i = 0, token = 0; i < std::ssize(plan.tables); token += plan.query_lengths[i++]) {
      status.Update(ComputeSequenceRows(plan, group, i, token, inputs, written));
    }
  }
  KVKEEP_RETURN_IF_ERROR(status);
  return written;
}

void FakeWorker::RunPlanWithFailure(const Plan& plan, std::mt19937_64& random) {
  RunPrologue(plan, &random);
  for (const GroupPlan& group : plan.groups) {
    for (const int32_t get_slot : group.slots) {
      if (random() % 4 != 0) rows_[get_slot] = kPoison;
    }
  }
}

}  // namespace kvkeep
