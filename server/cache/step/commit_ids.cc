#include "server/cache/step/commit_ids.h"

#include "absl/container/flat_hash_map.h"
#include "kernels/base/status_macros.h"
#include "server/cache/base/salted_hash.h"

namespace kvkeep {
namespace {

using IdSpans = std::vector<absl::Span<const uint32_t>>;

absl::Status SplitIdsByRow(absl::Span<const uint32_t> token_ids, const StepRecord& step,
                           IdSpans& member_ids) {
  if (std::ssize(token_ids) != step.token_count) {
    return InvalidArgument("the step has %d tokens, but %d ids were given", step.token_count,
                           token_ids.size());
  }
  const uint32_t* next_ids = token_ids.data();
  for (int32_t i = 0; i < step.batch_size; next_ids += step.members[i++].token_count) {
    member_ids[i] = absl::MakeConstSpan(next_ids, step.members[i].token_count);
  }
  return absl::OkStatus();
}

absl::Status SplitIdsBySequence(const CommitRequest& request, const StepRecord& step,
                                IdSpans& member_ids) {
  // Maps each sequence id to its batch index. Filled only if the order of `request.sequences`
  // differs from the batch order.
  absl::flat_hash_map<SequenceId, int32_t, SaltedHash> member_indices;
  absl::Span<const uint32_t> remaining_ids = request.ids;
  for (int32_t i = 0; i < std::ssize(request.sequences); ++i) {
    const SequenceId id{request.sequences[i]};
    int32_t member_index = i;
    if (i >= step.batch_size || step.members[i].id != id) {
      for (int32_t j = std::ssize(member_indices); j < step.batch_size; ++j) {
        member_indices[step.members[j].id] = j;
      }
      const auto entry = member_indices.find(id);
      if (entry == member_indices.end()) {
        return InvalidArgument("sequence %d is not in the step", request.sequences[i]);
      }
      member_index = entry->second;
    }
    if (!member_ids[member_index].empty()) {
      return InvalidArgument("the commit lists sequence %d twice", request.sequences[i]);
    }
    const int32_t count = request.counts.empty() ? 1 : request.counts[i];
    if (count < 0 || count > std::ssize(remaining_ids)) {
      return InvalidArgument("the count for sequence %d is %d, but %d ids remain",
                             request.sequences[i], count, remaining_ids.size());
    }
    member_ids[member_index] = remaining_ids.first(count);
    remaining_ids.remove_prefix(count);
  }
  if (remaining_ids.empty()) return absl::OkStatus();
  return InvalidArgument("%d of the %d token ids are not assigned to any sequence by the counts",
                         remaining_ids.size(), request.ids.size());
}

}  // namespace

absl::Status SplitCommitIds(const CommitRequest& request, const StepRecord& step,
                            IdSpans& member_ids) {
  if (!request.counts.empty() && request.counts.size() != request.sequences.size()) {
    return InvalidArgument("the commit has %d sequences but %d counts", request.sequences.size(),
                           request.counts.size());
  }
  member_ids.assign(step.batch_size, {});
  if (!request.sequences.empty()) return SplitIdsBySequence(request, step, member_ids);
  return request.ids.empty() ? absl::OkStatus() : SplitIdsByRow(request.ids, step, member_ids);
}

}  // namespace kvkeep
