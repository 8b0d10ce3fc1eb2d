#include "proto/cpp/conversions.h"

#include <algorithm>
#include <numeric>

#include "kernels/base/page_shortfall.h"

namespace kvkeep {
namespace {

// Returns whether every address derived from `info` is within a shard, and no size overflows.
bool IsValidPoolInfo(const v1::PoolInfo& info) {
  double element_count = 1;
  for (const int32_t size : {info.pages(), info.page_tokens(), info.page_layers(),
                             info.shard_kv_heads(), info.head_dim()}) {
    if (size < 1) return false;
    element_count *= size;
  }
  double table_row_count = 0;
  for (const int32_t variant_row_count : info.table_rows()) {
    if (variant_row_count < 0) return false;
    table_row_count += variant_row_count;
  }
  const auto is_layer_in_range = [&](const v1::LayerInfo& layer) {
    return layer.group() >= 0 && layer.group() < info.groups() && layer.index() >= 0 &&
           layer.index() < info.page_layers() && layer.table() < info.tables();
  };
  return table_row_count <= INT32_MAX && info.tables() >= 0 && info.rotary_dim() >= 0 &&
         element_count + table_row_count * info.tables() * info.rotary_dim() < 0x1p59 &&
         std::ranges::all_of(info.layers(), is_layer_in_range);
}

}  // namespace

std::string TruncateStatusMessage(const absl::Status& status) {
  constexpr size_t kMaxBytes = 2000;
  const absl::string_view text = status.message();
  if (text.size() <= kMaxBytes) return std::string(text);
  size_t end = kMaxBytes;
  while (end > 0 && (text[end] & 0xC0) == 0x80) --end;  // Do not split a UTF-8 sequence.
  return std::string(text.substr(0, end)) + "...";
}

v1::Refusal ToRefusal(const absl::Status& status) {
  v1::Refusal refusal;
  refusal.set_code(static_cast<int>(status.code()));
  refusal.set_message(TruncateStatusMessage(status));
  refusal.set_shortfall_pages(GetPageShortfall(status).value_or(0));
  return refusal;
}

absl::Status ToStatus(const v1::Refusal& refusal) {
  const absl::Status status = ToStatus(refusal.code(), refusal.message());
  return refusal.shortfall_pages() > 0 ? AttachPageShortfall(status, refusal.shortfall_pages())
                                       : status;
}

absl::StatusOr<PoolGeometry> ToPoolGeometry(const v1::PoolInfo& info) {
  if (info.opaque()) {
    if (info.pages() < 1 || info.page_bytes() < 1 || info.page_bytes() > INT32_MAX) {
      return DataLoss("the stored PoolInfo has %d opaque pages of %d bytes", info.pages(),
                      info.page_bytes());
    }
    return PoolGeometry::MakeOpaque(info.pages(), static_cast<int32_t>(info.page_bytes()));
  }
  if (!IsValidPoolInfo(info)) {
    return absl::DataLossError("the stored PoolInfo has a size or layer index out of range");
  }
  KVKEEP_ASSIGN_OR_RETURN(const DType dtype, ParseDType(info.dtype()));
  KVKEEP_ASSIGN_OR_RETURN(const auto layout, FromWire<Layout>(info.layout()));
  KVKEEP_ASSIGN_OR_RETURN(const auto pairing, FromWire<Pairing>(info.pairing()));
  PoolGeometry geometry = {
      .dtype = dtype,
      .layout = layout.value_or(Layout::kPageMajor),
      .page_count = info.pages(),
      .page_tokens = info.page_tokens(),
      .page_layers = info.page_layers(),
      .group_count = info.groups(),
      .kv_heads = info.shard_kv_heads(),
      .head_dim = info.head_dim(),
      .mla = info.mla(),
      .rotary_dim = info.rotary_dim(),
      .pairing = pairing.value_or(Pairing::kHalf),
      .mrope_axes = {info.mrope_axes().begin(), info.mrope_axes().end()},
      .table_count = info.tables(),
      .table_rows = std::accumulate(info.table_rows().begin(), info.table_rows().end(), 0)};
  for (const v1::LayerInfo& layer : info.layers()) {
    geometry.layers.push_back(
        {layer.group(), layer.index(), layer.table(), layer.k_scale(), layer.v_scale()});
  }
  return geometry;
}

}  // namespace kvkeep
