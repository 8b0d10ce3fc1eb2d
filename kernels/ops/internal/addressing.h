// Address computation shared by all kernels: from a token to its page and row, and then to its
// bytes.
#pragma once

#include "kernels/base/tensor.h"
#include "kernels/ops/internal/indices.h"

namespace kvkeep::ops {

// A [token, head, dim] tensor whose last dimension is contiguous. Strides are in bytes.
template <typename Stride>
struct BasicRows {
  KVKEEP_HD char* GetAddress(uint32_t token, uint32_t head, uint32_t byte_offset = 0) const {
    return data + (token * token_stride + head * head_stride + byte_offset);
  }

  char* data = nullptr;
  Stride token_stride = 0;
  Stride head_stride = 0;
};

struct CacheRow {
  uint32_t page = 0;
  uint32_t row = 0;
};

// A [page, row, head, dim] cache whose last dimension is contiguous. Strides are in bytes.
template <typename Stride>
struct BasicPagedRows {
  KVKEEP_HD char* GetAddress(CacheRow location, uint32_t head, uint32_t byte_offset = 0) const {
    return rows.GetAddress(location.row, head, byte_offset) + location.page * page_stride;
  }

  BasicRows<Stride> rows;
  int64_t page_stride = 0;
};

using Rows = BasicRows<int64_t>;
using PagedRows = BasicPagedRows<int64_t>;

// Converts indices to cache rows, and checks them against the size of the cache.
struct CacheBounds {
  KVKEEP_HD Fault ResolveSlot(int64_t slot, CacheRow& location) const {
    const auto [page, row] = page_tokens.DivideByConstant(static_cast<uint32_t>(slot));
    location = {page, row};
    return IsInRange(slot, slot_count) ? Fault::kNone : Fault::kSlot;
  }

  // Resolves cache index `index` of `sequence`, whose pages are row `sequence` of `table`.
  template <typename List>
  KVKEEP_HD Fault ResolveCacheIndex(const List& table, uint32_t sequence, int64_t table_stride,
                                    int64_t index, CacheRow& location) const {
    const auto [column, row] = page_tokens.DivideByConstant(static_cast<uint32_t>(index));
    if (!IsInRange(index, kMaxCount) || column >= table.size) return Fault::kTableWidth;
    const int64_t page = table.DecodeEntry(table.FetchEntry(column, sequence * table_stride));
    location = {static_cast<uint32_t>(page), row};
    return IsInRange(page, page_count) ? Fault::kNone : Fault::kPage;
  }

  Divisor page_tokens;
  uint32_t slot_count = 0;
  uint32_t page_count = 0;
};

// A batch of variable-length sequences with a page table; see Placement.
template <typename List>
struct BasicBatch {
  List page_table;  // `page_table.size` is the table's width.
  int64_t page_table_stride = 0;
  List query_starts;
  List token_sequences;
  List lengths;
  uint32_t new_tokens = 0;  // Tokens per sequence, used if `query_starts` is absent.
  Divisor query_length;     // max(new_tokens, 1), as a divisor.
  uint32_t sequence_count = 0;
  // The number of leading sequences that were dropped from every list except `token_sequences`.
  uint32_t skipped_sequence_count = 0;
  bool lengths_are_past = false;
  bool inactive_is_bytes = false;
  Indices inactive;
};

using Batch = BasicBatch<Indices>;

// A token's sequence and its cache index in that sequence. `sequence` is -1 for padding or a fault.
struct SequenceRow {
  int64_t index = -1;
  int32_t sequence = -1;
  bool is_stored = false;
  Fault fault = Fault::kNone;
};

// Returns the token's sequence, which is not yet checked against that sequence's range in
// `query_starts`. The result's `index` is the token's index in the numbering of `query_starts`.
template <typename List>
KVKEEP_HD SequenceRow FindSequence(const BasicBatch<List>& batch, uint32_t token) {
  const List& starts = batch.query_starts;
  if (!starts)
    return {token, static_cast<int32_t>(batch.query_length.DivideByConstant(token).quotient)};
  const typename List::RawEntry fetched[3] = {starts.FetchEntry(0),
                                              starts.FetchEntry(batch.sequence_count),
                                              batch.token_sequences.FetchEntry(token)};
  const int64_t first = starts.DecodeEntry(fetched[0]);
  const int64_t last = starts.DecodeEntry(fetched[1]);
  const int64_t listed_sequence =
      batch.token_sequences ? batch.token_sequences.DecodeEntry(fetched[2]) : 0;
  if (!IsInRange(first, kMaxCount) || last < first || listed_sequence < -1) {
    return {.fault = Fault::kSequence};
  }
  const int64_t global_token = first + token;
  if (global_token >= last || listed_sequence == -1) return {};
  const int64_t sequence =
      batch.token_sequences
          ? listed_sequence - batch.skipped_sequence_count
          : int64_t{FindUpperBound(starts, batch.sequence_count, global_token)} - 1;
  if (!IsInRange(sequence, batch.sequence_count)) return {.fault = Fault::kSequence};
  return {global_token, static_cast<int32_t>(sequence)};
}

// Returns the sequence and cache index of `token`, or the fault in the batch's lists.
template <typename List>
KVKEEP_HD SequenceRow FindSequenceRow(const BasicBatch<List>& batch, uint32_t token) {
  const SequenceRow match = FindSequence(batch, token);
  if (match.sequence < 0) return match;
  const int32_t sequence = match.sequence;
  const List& starts = batch.query_starts;
  const typename List::RawEntry fetched[3] = {starts.FetchEntry(sequence),
                                              starts.FetchEntry(sequence + 1),
                                              batch.lengths.FetchEntry(sequence)};
  const Indices& inactive_flags = batch.inactive;
  const bool inactive =
      inactive_flags &&
      (batch.inactive_is_bytes ? inactive_flags.data[sequence * inactive_flags.stride]
                               : inactive_flags[sequence]) != 0;
  const int64_t begin =
      starts ? starts.DecodeEntry(fetched[0]) : int64_t{sequence} * batch.new_tokens;
  const int64_t end = starts ? starts.DecodeEntry(fetched[1]) : begin + batch.new_tokens;
  const int64_t length = batch.lengths ? batch.lengths.DecodeEntry(fetched[2]) : 0;
  if (!IsInRange(begin, match.index + 1) || end <= match.index) return {.fault = Fault::kSequence};
  if (!IsInRange(length, kMaxCount) || end > kMaxCount) return {.fault = Fault::kLength};
  const int64_t past = batch.lengths && !batch.lengths_are_past ? length - (end - begin) : length;
  if (past < 0 && !inactive) return {.fault = Fault::kLength};
  return {past + match.index - begin, sequence, !inactive};
}

}  // namespace kvkeep::ops
