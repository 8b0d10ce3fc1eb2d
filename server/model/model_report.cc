#include "server/model/model_report.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/base/byte_size.h"

namespace kvkeep {
namespace {

using ReportJson = nlohmann::ordered_json;

ReportJson ToNullableJson(bool applies, ReportJson value) {
  return applies ? std::move(value) : ReportJson();
}

ReportJson ToMlaJson(const MlaSpec& mla) {
  return {{"kv_lora_rank", mla.kv_lora_rank},
          {"q_lora_rank", ToNullableJson(mla.q_lora_rank > 0, mla.q_lora_rank)},
          {"qk_nope_head_dim", mla.qk_nope_head_dim},
          {"qk_rope_head_dim", mla.qk_rope_head_dim},
          {"v_head_dim", mla.v_head_dim}};
}

ReportJson ToTableJson(const RopeSpec& table) {
  ReportJson beyond = ReportJson::array();
  const auto add_example = [&](int64_t length) {
    const RopeFrequencies example = table.GetFrequencies(length);
    beyond.push_back({{"seq_len", length},
                      {"attention_factor", example.attention_factor},
                      {"inv_freq", example.inv_freq}});
  };
  if (table.switch_length > 0) add_example(int64_t{table.switch_length} + 1);
  if (table.type == RopeType::kDynamic) add_example(int64_t{table.switch_length} * 2);
  return {{"rope_type", GetName(table.type)},
          {"attention_factor", table.base.attention_factor},
          {"inv_freq", table.base.inv_freq},
          {"switch_length", ToNullableJson(table.switch_length > 0, table.switch_length)},
          {"beyond", beyond}};
}

// Returns the capacity of `pool` in tokens, assuming that every layer stores every token, which
// holds until a sequence exceeds a window.
int64_t ComputeTokenCapacity(const PoolSpec& pool) {
  return int64_t{pool.cache.capacity_pages} / pool.geometry.group_count * pool.cache.page_tokens;
}

// Returns the peak number of pages that a sequence holds while it decodes up to `length` tokens.
int64_t CountSequencePages(const CacheOptions& cache, int32_t length) {
  const auto count_pages = [&](int64_t tokens) { return (tokens - 1) / cache.page_tokens + 1; };
  int64_t pages = 0;
  for (const GroupOptions& group : cache.groups) {
    // A window may start at any row of a page.
    const int64_t window = int64_t{group.window_tokens} + cache.page_tokens - 1;
    pages += count_pages(
        group.kind == GroupOptions::Kind::kFull ? length : std::min<int64_t>(length, window));
  }
  return pages;
}

int64_t ComputeTableBytes(const PoolSpec& pool) {
  return pool.geometry.table_count * pool.geometry.table_bytes();
}

// Returns a function that appends one labelled line to `text`.
auto MakeLineAppender(std::string& text) {
  return [&text](absl::string_view label, const auto&... parts) {
    absl::StrAppend(&text, absl::StrFormat("%-15s", label), parts..., "\n");
  };
}

}  // namespace

std::string FormatFitAsJson(const PoolSpec& pool, int32_t length) {
  const int64_t sequence_pages = CountSequencePages(pool.cache, length);
  const ReportJson report = {{"tokens", ComputeTokenCapacity(pool)},
                             {"pages", pool.cache.capacity_pages},
                             {"page_tokens", pool.cache.page_tokens},
                             {"page_bytes", pool.geometry.page_bytes()},
                             {"dtype", GetName(pool.geometry.dtype)},
                             {"shards", pool.shards},
                             {"table_bytes", ComputeTableBytes(pool)},
                             {"length", length},
                             {"sequence_pages", sequence_pages},
                             {"sequences", pool.cache.capacity_pages / sequence_pages}};
  return report.dump(2) + "\n";
}

std::string FormatFitAsText(const PoolSpec& pool, int32_t length) {
  std::string text;
  const auto append_line = MakeLineAppender(text);
  const int64_t sequence_pages = CountSequencePages(pool.cache, length);
  const bool windowed = std::ranges::any_of(pool.cache.groups, &GroupOptions::window_tokens);
  append_line("tokens", ComputeTokenCapacity(pool), " in ", GetName(pool.geometry.dtype),
              windowed ? ", and more in sequences that outgrow the window" : "");
  append_line("pages", pool.cache.capacity_pages, " of ", pool.cache.page_tokens, " tokens, ",
              FormatSize(pool.geometry.page_bytes()), " each",
              pool.shards > 1 ? " in every shard" : "");
  append_line("sequences", pool.cache.capacity_pages / sequence_pages, " of ", length, " tokens, ",
              FormatSize(sequence_pages * pool.geometry.page_bytes()), " each");
  append_line("on top", FormatSize(ComputeTableBytes(pool)), " of cos/sin tables");
  return text;
}

std::string FormatModelAsJson(const ModelSpec& model) {
  ReportJson layers = ReportJson::array();
  for (const LayerSpec& layer : model.layers) {
    layers.push_back({{"kind", GetLayerKindName(layer.kind)},
                      {"window", ToNullableJson(layer.window_tokens > 0, layer.window_tokens)},
                      {"table", ToNullableJson(layer.table >= 0, layer.table)}});
  }
  ReportJson tables = ReportJson::array();
  for (const RopeSpec& table : model.tables) tables.push_back(ToTableJson(table));
  const ReportJson report = {
      {"num_layers", model.layers.size()},
      {"num_q_heads", model.num_q_heads},
      {"num_kv_heads", model.num_kv_heads},
      {"head_dim", model.head_dim},
      {"mla", model.mla ? ToMlaJson(*model.mla) : ReportJson()},
      {"rotary_dim", model.rotary_dim},
      {"pairing", ToNullableJson(model.rotary_dim > 0, GetName(model.pairing))},
      {"max_position_embeddings", model.max_position_embeddings},
      {"softmax_scale", model.softmax_scale},
      {"mrope_axes", ToNullableJson(!model.mrope_axes.empty(), model.mrope_axes)},
      {"layers", layers},
      {"tables", tables}};
  return report.dump(2) + "\n";
}

std::string FormatModelAsText(const ModelSpec& model) {
  std::string text;
  const auto append_line = MakeLineAppender(text);
  append_line("family", model.family);
  if (model.mla) {
    append_line("heads", model.num_q_heads, " query; MLA with rows of ", model.mla->kv_lora_rank,
                " + ", model.mla->qk_rope_head_dim);
  } else {
    append_line("heads", model.num_q_heads, " query, ", model.num_kv_heads, " KV, of ",
                model.head_dim);
  }
  std::map<std::tuple<GroupOptions::Kind, int32_t, int32_t>, int> layer_counts;
  for (const LayerSpec& layer : model.layers) {
    ++layer_counts[{layer.kind, layer.window_tokens, layer.table}];
  }
  const char* label = "layers";
  for (const auto& [key, count] : layer_counts) {
    const auto [kind, window, table] = key;
    append_line(std::exchange(label, ""), count, " ", GetLayerKindName(kind),
                window > 0 ? absl::StrCat(" over ", window, " tokens") : "",
                table >= 0 ? absl::StrCat(", table ", table) : ", no RoPE");
  }
  if (model.rotary_dim > 0) {
    append_line("RoPE", model.rotary_dim, " elements, ", GetName(model.pairing), " pairing",
                model.mrope_axes.empty() ? "" : ", M-RoPE");
  }
  for (size_t i = 0; i < model.tables.size(); ++i) {
    const RopeSpec& table = model.tables[i];
    append_line(absl::StrCat("table ", i), GetName(table.type), ", attention factor ",
                table.base.attention_factor,
                table.switch_length > 0
                    ? absl::StrCat(", changes past ", table.switch_length, " tokens")
                    : "");
  }
  append_line("length", model.usable_tokens, " tokens");
  append_line("softmax scale", model.softmax_scale);

  const int64_t layer_elements = int64_t{model.num_kv_heads} * model.head_dim * (model.mla ? 1 : 2);
  const int64_t elements = layer_elements * std::ssize(model.layers);
  append_line("KV a token", 2 * elements, " bytes in fp16 or bf16, ", elements, " in fp8");
  const int64_t full_layer_count = std::ranges::count(model.layers, 0, &LayerSpec::window_tokens);
  if (full_layer_count < std::ssize(model.layers)) {
    append_line("", 2 * layer_elements * full_layer_count, " and ",
                layer_elements * full_layer_count, " past the window");
  }
  return text;
}

}  // namespace kvkeep
