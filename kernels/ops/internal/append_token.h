// Maps a token's indices to its rows in the cos/sin table and in the cache.
#pragma once

#include "kernels/ops/internal/append_params.h"

namespace kvkeep::ops {

// A token is looked up in three stages (FetchToken, FindAngleRows, ResolveCacheRow), so that a GPU
// can do other work while the loads of each stage are in flight.
struct FetchedToken {
  Indices::RawEntry position;
  Indices::RawEntry slot;
};

// The lookup methods that a kernel supports. Each mode includes the methods of the earlier modes.
enum class LookupMode : uint8_t { kSlots, kTable, kMrope };

// `Params` is AppendParams, or LowLatencyParams, which has the same member names.
template <typename Params>
KVKEEP_HD FetchedToken FetchToken(const Params& p, uint32_t index) {
  return {p.positions.FetchEntry(index), p.slots.FetchEntry(index)};
}

// The result of looking up one token.
struct TokenLookup {
  // Returns the table row for a pair whose position axis is in the low two bits of `axes`.
  KVKEEP_HD uint32_t GetAngleRow(uint32_t axes) const {
    return (axes & 3) == 0 ? angle_rows[0] : (axes & 3) == 1 ? angle_rows[1] : angle_rows[2];
  }

  uint32_t angle_rows[3] = {};
  bool has_angles = false;
  SequenceRow sequence_row;

  CacheRow location;
  bool is_stored = false;
  bool is_skipped = false;
  Fault fault = Fault::kNone;
};

template <LookupMode kLookup, typename Params>
KVKEEP_HD TokenLookup FindAngleRows(const Params& p, uint32_t index, const FetchedToken& fetched) {
  TokenLookup token;
  int64_t positions[3] = {p.angles.per_token ? index : p.positions.DecodeEntry(fetched.position), 0,
                          0};
  if (kLookup >= LookupMode::kTable && p.uses_page_table) {
    token.sequence_row = FindSequenceRow(p.batch, index);
    if (!p.positions && !p.angles.per_token) positions[0] = token.sequence_row.index;
  }
  if (kLookup == LookupMode::kMrope && p.mrope) {
    const Indices::RawEntry height = p.positions.FetchEntry(index, p.position_axis_stride);
    const Indices::RawEntry width = p.positions.FetchEntry(index, 2 * p.position_axis_stride);
    positions[1] = p.positions.DecodeEntry(height);
    positions[2] = p.positions.DecodeEntry(width);
  }
  token.has_angles = true;
  KVKEEP_UNROLL
  for (int axis = 0; axis < (kLookup == LookupMode::kMrope ? 3 : 1); ++axis) {
    token.has_angles &= IsInRange(positions[axis], p.angles.rows);
    token.angle_rows[axis] = static_cast<uint32_t>(positions[axis]);
  }
  return token;
}

// Sets `token.is_skipped` and any position fault. REQUIRES: the token's cache row has been
// resolved.
KVKEEP_HD void ClassifyToken(bool needs_angles, bool is_padding, TokenLookup& token) {
  const bool lacks_angles = needs_angles && !token.has_angles;
  if (lacks_angles && !is_padding && token.fault == Fault::kNone) token.fault = Fault::kPosition;
  token.is_skipped = lacks_angles || token.fault != Fault::kNone;
}

// In a launch without a cache every slot is -1, and no token counts as padding.
KVKEEP_HD void ResolveCacheRowBySlot(const CacheBounds& cache, int64_t slot, bool needs_angles,
                                     TokenLookup& token) {
  const Fault fault = cache.ResolveSlot(slot, token.location);
  token.is_stored = slot != -1;
  token.fault = token.is_stored ? fault : Fault::kNone;
  ClassifyToken(needs_angles, !token.is_stored && cache.slot_count != 0, token);
}

template <LookupMode kLookup, typename Params>
KVKEEP_HD void ResolveCacheRow(const Params& p, const FetchedToken& fetched, TokenLookup& token) {
  const bool needs_angles = p.angles.rows != 0;
  if (kLookup == LookupMode::kSlots || !p.uses_page_table) {
    return ResolveCacheRowBySlot(p.cache, p.slots.DecodeEntry(fetched.slot), needs_angles, token);
  }
  const SequenceRow& row = token.sequence_row;
  token.is_stored = row.is_stored;
  token.fault = !row.is_stored ? row.fault
                               : p.cache.ResolveCacheIndex(p.batch.page_table, row.sequence,
                                                           p.batch.page_table_stride, row.index,
                                                           token.location);
  ClassifyToken(needs_angles, row.sequence < 0, token);
}

// Stores the write marker. REQUIRES: `token` is the launch's first token and is not skipped.
KVKEEP_HD void StoreMarker(const WriteMarkerParams& marker, const TokenLookup& token) {
  if (marker.address != nullptr && token.is_stored) *marker.address = marker.value;
}

}  // namespace kvkeep::ops
