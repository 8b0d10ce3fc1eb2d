#include "tests/fuzz/seeds.h"

#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "google/protobuf/text_format.h"
#include "google/protobuf/util/json_util.h"
#include "kernels/ops/named_arguments.h"
#include "server/model/families.h"

namespace kvkeep::fuzz {
namespace {

using absl::StrCat;

template <typename Message>
Message ParseTextProto(const std::string& text) {
  Message message;
  if (!google::protobuf::TextFormat::ParseFromString(text, &message)) std::abort();
  return message;
}

// Returns a tensor argument in buffer 1, which starts with indices and continues with floats.
std::string FormatTensorArgument(const char* name, const char* dtype, int offset,
                                 std::initializer_list<int> shape) {
  return StrCat("arguments { name: '", name, "' tensors { buffer: 1 dtype: '", dtype,
                "' offset: ", offset, " shape: [", absl::StrJoin(shape, ","), "] } }");
}

std::string FormatLaunch(const char* kernel, const std::string& arguments, const char* step = "") {
  return StrCat("words: [0, 1, 2, 3, 4, 5, 6, 7] request { client: 1 ", step,
                " operations { kernel: KERNEL_", kernel, " ", arguments, " } }");
}

std::string FormatQkvArguments() {
  return FormatTensorArgument("q", "fp16", 1024, {2, 4, 8}) +
         FormatTensorArgument("k", "fp16", 2048, {2, 2, 8}) +
         FormatTensorArgument("v", "fp16", 3072, {2, 2, 8});
}

std::string FormatMlaArguments() {
  return FormatTensorArgument("q", "fp16", 1024, {2, 2, 8}) +
         FormatTensorArgument("latent", "fp16", 2048, {2, 16});
}

std::string FormatAction(const std::string& action) { return StrCat("actions { ", action, " } "); }

std::string FormatScheduleAction(std::initializer_list<std::string> orders, int number = 0,
                                 int client = 1) {
  return FormatAction(StrCat("schedule { client: ", client, " number: ", number, " orders { ",
                             absl::StrJoin(orders, " } orders { "), " } }"));
}

std::string FormatPrompt(const char* extra_fields = "") {
  return StrCat("prompt { scope: 's' tokens: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10] ", extra_fields, " }");
}

// Steps 1 and 2 fill sequence 1, and step 3 runs `launch` in the daemon.
std::string BuildPrologue(const std::string& launch, const char* prompt = "") {
  return FormatAction("attach { client: 1 worker { launch: LAUNCH_DAEMON } }") +
         FormatScheduleAction(
             {"admit { sequence: 1 " + FormatPrompt(prompt) + " }",
              "step { sequences: 1 counts: 6 extensions { clip_to_prompt: true } }",
              "commit { step: 1 }", "step { sequences: 1 counts: 4 workers: 0 }",
              "commit { step: 2 settle: true }"},
             1) +
         FormatAction("advance {}") + FormatScheduleAction({"step { sequences: 1 counts: 2 }"}, 2) +
         FormatAction("advance { leave_last_running: true }") +
         FormatAction("launch { " + launch + " }");
}

std::string BuildStep3Completion() {
  return FormatAction("advance {}") + FormatScheduleAction({"commit { step: 3 ids: [11, 12] }"}) +
         FormatAction("read { client: 1 sequence: 1 }");
}

std::string BuildForkScenario() {
  return BuildStep3Completion() +
         FormatScheduleAction(
             {"fork { parent: 1 child: 2 at: 11 }", "admit { sequence: 3 " + FormatPrompt() + " }",
              ("step { sequences: [1, 2, 3] counts: [3, 1, 2]"
               "       extensions { parents: [-1, 0, 0] } extensions { index: 1 lookahead: 4 } }"),
              "commit { step: 4 sequences: 2 counts: 1 ids: 7 }",
              "accept { sequence: 1 leaf: 2 ids: [5, 6] }", "step { sequences: [1, 2] }"},
             3) +
         FormatAction("advance { leave_last_running: true }") + FormatAction("restart {}") +
         FormatScheduleAction({"abort { step: 5 }", "truncate { sequence: 2 pop: 1 }",
                               "release { sequence: 3 preempt: true }", "describe { sequence: 1 }"},
                              4) +
         FormatAction("advance {}") +
         FormatAction("write { header { client: 1 sequence: 2 tokens: 3 ids: [1, 2, 3] } }");
}

std::string BuildSlidingWindowScenario() {
  return BuildStep3Completion() +
         FormatScheduleAction({"set_window { sequence: 1 window { tokens: 12 sink_tokens: 2 } }",
                               "step { sequences: 1 counts: 7 }", "commit { step: 4 }",
                               "step { sequences: 1 counts: 3 }", "commit { step: 5 }",
                               "step { sequences: 1 }"}) +
         FormatAction("advance { leave_last_running: true }") + FormatAction("retire {}");
}

std::string BuildPinAndDropScenario() {
  return BuildStep3Completion() +
         FormatScheduleAction(
             {"match { " + FormatPrompt() + " }", "pin { seconds: 99 " + FormatPrompt() + " }",
              "prioritize { priority: 1 " + FormatPrompt() + " }",
              "step { sequences: 1 counts: 5 }"},
             3) +
         FormatAction("advance { fail: true }") +
         FormatScheduleAction(
             {"truncate { sequence: 1 length: 11 }", "drop_scope { scope: 's' }", "clear {}"}) +
         FormatAction("drop_client: 1");
}

// Two long sequences need more pages than are free, which evicts a cached page of sequence 1.
std::string BuildEvictionScenario() {
  return BuildStep3Completion() +
         FormatScheduleAction(
             {"release { sequence: 1 }", "admit { sequence: 2 prompt { scope: 't' } }",
              "admit { sequence: 3 prompt { scope: 't' } }",
              "step { sequences: [2, 3] counts: [44, 44] }", "commit { step: 4 }"}) +
         FormatAction("advance {}");
}

// A shrink evicts the first prompt, which is then loaded from the host tier.
std::string BuildTierLoadScenario() {
  return BuildStep3Completion() + FormatScheduleAction({"sync {}", "release { sequence: 1 }"}) +
         FormatAction("resize: 1") + FormatAction("advance {}") + FormatAction("resize: 8") +
         FormatScheduleAction(
             {"prefetch { " + FormatPrompt() + " }", "admit { sequence: 2 " + FormatPrompt() + " }",
              "pin { seconds: 99 " + FormatPrompt() + " }"},
             3) +
         FormatAction("resize: 40") + FormatAction("restart {}") + FormatAction("advance {}") +
         FormatAction("resize: 2") + FormatAction("read { client: 1 sequence: 2 }") +
         FormatScheduleAction({"drop_scope { scope: 's' }"});
}

std::string FormatKeyList(const char* extra_fields = "") {
  return StrCat("prompt { scope: 's' keys: ['k1', 'k3', 'k2'] ", extra_fields, " }");
}

// Client 1 leases pages 1 to 4, and binds worker 0 of client 3. Page 1 is indexed, and the
// publication of page 2 and the release of pages 2 and 3 wait for fences 1 and 2.
std::string BuildLeasePrologue() {
  return FormatAction("attach { client: 3 }") +
         FormatScheduleAction(
             {"bind_workers { workers: 0 }", "reserve_pages { min_pages: 6 }",
              "allocate_pages { count: 4 }",
              "publish_pages { scope: 's' pages { key: 'k1' page: 1 } }",
              ("publish_pages { scope: 's' fence: 1 pages { key: 'k2' parent_key: 'k1' page: 2"
               "  tokens: [5, 6, 7, 8] media { begin: -1 length: 3 digest: 'd' } } }"),
              "release_pages { pages: [3, 2] fence: 2 preempt: true }"},
             1);
}

// Client 2 shares the pages of client 1, fills the pool, and is dropped with its references.
std::string BuildLeaseSharingScenario() {
  return FormatAction("advance { fence: 1 }") +
         FormatScheduleAction(
             {"acquire_pages { " + FormatKeyList("tokens: [1, 2, 3, 4, 0, 0, 0, 0, 5, 6, 7, 8]") +
                  " }",
              "allocate_pages { count: 30 }", "match { " + FormatKeyList() + " }",
              "prioritize { priority: 1 " + FormatKeyList() + " }",
              "release_pages { pages: [2] evict_first: true }"},
             0, /*client=*/2) +
         FormatAction("restart {}") + FormatAction("advance { fence: 2 }") +
         FormatAction("drop_client: 2") + FormatAction("drop_client: 1") +
         FormatAction("retire { is_detached: true }");
}

// The scope is dropped, and then the worker exits, while publications are waiting for a fence.
std::string BuildLeaseDropScenario() {
  return FormatScheduleAction(
             {"pin { seconds: 99 " + FormatKeyList() + " }", "drop_scope { scope: 's' }",
              "publish_pages { scope: 't' fence: 3 pages { key: 'k3' parent_key: 'k2' page: 4 } }"},
             2) +
         FormatAction("advance { fence: 2 }") + FormatAction("retire {}") +
         FormatAction("restart {}") + FormatAction("retire { process_exited: true }") +
         FormatScheduleAction({"release_pages { pages: [1, 4] }", "clear {}"});
}

// A shrink evicts or moves the published pages, which are then loaded from the host tier.
std::string BuildLeaseTierScenario() {
  return FormatAction("advance { fence: 2 }") +
         FormatScheduleAction(
             {"sync {}", "release_pages { pages: [1] }", "reserve_pages { min_pages: 0 }"}) +
         FormatAction("resize: 1") + FormatAction("advance {}") + FormatAction("resize: 8") +
         FormatAction("advance {}") +
         FormatScheduleAction(
             {"prefetch { " + FormatKeyList() + " }", "acquire_pages { " + FormatKeyList() + " }"},
             2);
}

constexpr char kInStep3[] = "step { step: 3 number: 1 }";

std::string FormatSpec(const char* model, const char* extra_fields = "") {
  return StrCat("spec { pages: 24 page_tokens: 4 max_tokens: 64 pairing: PAIRING_HALF ", model, " ",
                extra_fields, " } ");
}

constexpr char kGqa[] = "shape { layers: 2 kv_heads: 2 q_heads: 4 head_dim: 8 rotary_dim: 8 }";
constexpr char kOpaqueSpec[] = "spec { page_bytes: 80 page_tokens: 4 pages: 24 ";
constexpr char kMla[] = "shape { layers: 1 q_heads: 2 mla_rank: 8 rotary_dim: 8 }";
constexpr char kHybrid[] = R"(config: '{"model_type": "gemma3_text", "num_hidden_layers": 2,'
    '"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 6,'
    '"sliding_window_pattern": 2}')";
constexpr char kChunked[] = R"(config: '{"model_type": "llama4_text", "num_hidden_layers": 4,'
    '"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "attention_chunk_size": 8}')";
constexpr char kMRope[] = R"(config: '{"model_type": "qwen2_vl", "num_hidden_layers": 1,'
    '"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 32,'
    '"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}')";

// Returns each script in two parts, which are split after the launch in step 3.
std::vector<std::pair<std::string, std::string>> BuildScriptParts() {
  const std::string launch = FormatLaunch("ROPE_APPEND", FormatQkvArguments(), kInStep3);
  const std::string prologue = BuildPrologue(launch);
  return {
      {FormatSpec(kGqa) + prologue, BuildForkScenario()},
      {FormatSpec(kGqa, "dtype: 'fp8' k_scales: 2 layout: LAYOUT_LAYER_MAJOR") + prologue,
       BuildPinAndDropScenario()},
      {FormatSpec(kGqa, "rope_mode: ROPE_MODE_INLINE eviction: EVICTION_LRU") + prologue,
       BuildSlidingWindowScenario()},
      {FormatSpec(kMla) +
           BuildPrologue(FormatLaunch("MLA_ROPE_APPEND", FormatMlaArguments(), kInStep3)),
       BuildPinAndDropScenario()},
      {FormatSpec(kHybrid) + prologue, BuildForkScenario()},
      {FormatSpec(kHybrid) + "short_segments: true " + prologue, BuildPinAndDropScenario()},
      {FormatSpec(kGqa) + prologue, BuildEvictionScenario()},
      {FormatSpec(kGqa, "max_pages: 48 host_size: '16KiB'") + prologue, BuildTierLoadScenario()},
      {StrCat(kOpaqueSpec, "} ", BuildLeasePrologue()), BuildLeaseSharingScenario()},
      {StrCat(kOpaqueSpec, "} short_segments: true ", BuildLeasePrologue()),
       BuildLeaseDropScenario()},
      {StrCat(kOpaqueSpec, "max_pages: 48 host_size: '16KiB' } ", BuildLeasePrologue()),
       BuildLeaseTierScenario()},
      {FormatSpec(kGqa) + BuildLeasePrologue(), BuildLeaseSharingScenario()},
      {FormatSpec(kChunked) + prologue, BuildStep3Completion()},
      {FormatSpec(kMRope) + BuildPrologue(launch, "media { begin: 1 length: 4 digest: 'd' }"),
       BuildStep3Completion()},
      {FormatSpec(kGqa, "shards: 2") + FormatAction("attach { client: 1 }") +
           FormatAction(
               "attach { client: 1 worker { shard: 1 max_sequences: 2 max_table_pages: 8 } }") +
           FormatScheduleAction({"admit { sequence: 1 " + FormatPrompt() + " }",
                                 "step { sequences: 1 counts: 10 }", "commit { step: 1 }"}) +
           FormatAction("advance {}"),
       FormatAction("advance { worker: 1 ring_patches { offset: 500 } }") +
           FormatAction("write { header { client: 1 sequence: 1 tokens: 2 dtype: 'fp8' } }") +
           FormatAction("read { client: 1 sequence: 1 layer: 1 begin: 1 end: 12 dtype: 'fp32' }")},
  };
}

template <typename Args>
void AddArgumentNames(std::vector<std::string>& dictionary) {
  for (const Argument<Args>& argument : GetArguments<Args>())
    dictionary.emplace_back(argument.name);
}

}  // namespace

std::vector<LaunchInput> CreateLaunchSeeds() {
  const std::string table = FormatTensorArgument("cos_sin", "fp32", 512, {8, 8});
  const std::string caches = FormatTensorArgument("key_cache", "fp16", 4096, {4, 4, 2, 8}) +
                             FormatTensorArgument("value_cache", "fp8", 8192, {4, 4, 2, 8});
  const std::string slots = FormatTensorArgument("positions", "int32", 0, {2}) +
                            FormatTensorArgument("slots", "int32", 8, {2});
  const std::string paged = FormatTensorArgument("page_table", "int32", 0, {2, 2}) +
                            FormatTensorArgument("lengths", "int32", 8, {2});
  const std::string lists = FormatTensorArgument("sources", "int32", 0, {2}) +
                            FormatTensorArgument("destinations", "int32", 8, {2});
  const std::string mla =
      FormatMlaArguments() + table + FormatTensorArgument("cache", "fp8", 4096, {4, 4, 16});
  const std::string texts[] = {
      FormatLaunch("ROPE_APPEND", FormatQkvArguments() + table + caches + slots),
      FormatLaunch("ROPE_APPEND", FormatQkvArguments() + table + caches + paged +
                                      FormatTensorArgument("query_starts", "int32", 0, {3}) +
                                      FormatTensorArgument("q_norm_weight", "fp16", 256, {8}) +
                                      FormatTensorArgument("q_out", "fp8", 9216, {2, 32}) +
                                      "arguments { name: 'q_scale' number: 2 }"),
      FormatLaunch("ROPE_APPEND", FormatTensorArgument("qkv", "fp32", 1024, {2, 64}) + caches +
                                      paged + FormatTensorArgument("cos", "fp32", 256, {2, 8}) +
                                      FormatTensorArgument("sin", "fp32", 512, {2, 8}) +
                                      FormatTensorArgument("token_sequences", "int32", 0, {2}) +
                                      FormatTensorArgument("query_starts", "int32", 0, {3})),
      FormatLaunch("ROPE_APPEND", FormatQkvArguments() + table +
                                      FormatTensorArgument("positions", "int32", 0, {3, 2}) +
                                      FormatTensorArgument("v_out", "bf16", 4096, {2, 16}) +
                                      "arguments { name: 'mrope_axes' integers: [0, 1, 2, 0] }"
                                      "arguments { name: 'pairing' pairing: PAIRING_INTERLEAVED }"),
      FormatLaunch("MLA_ROPE_APPEND",
                   mla + slots + FormatTensorArgument("k_out", "fp16", 9216, {2, 2, 12})),
      FormatLaunch("MLA_ROPE_APPEND",
                   mla + paged + FormatTensorArgument("fused_q", "fp16", 8192, {2, 2, 16}) +
                       FormatTensorArgument("quantized_q", "fp8", 9216, {2, 2, 16}) +
                       FormatTensorArgument("cu_q_seqlens", "int32", 128, {3}) +
                       FormatTensorArgument("cu_kv_seqlens", "int32", 160, {3}) +
                       FormatTensorArgument("bmm1_scale", "fp32", 192, {2}) +
                       FormatTensorArgument("inactive", "int32", 0, {2})),
      FormatLaunch("COPY_BLOCKS", FormatTensorArgument("pool", "fp16", 4096, {4, 2, 2, 4, 2, 8}) +
                                      lists + FormatTensorArgument("ends", "int32", 4, {2}) +
                                      FormatTensorArgument("rows", "int32", 4, {2})),
      FormatLaunch("COPY_BLOCKS", lists +
                                      "arguments { name: 'caches' tensors { buffer: 1 offset: 1024"
                                      " dtype: 'bf16' shape: [4, 4, 8] strides: [64, 16, 1] } }"),
  };
  std::vector<LaunchInput> seeds;
  for (const std::string& text : texts) seeds.push_back(ParseTextProto<LaunchInput>(text));
  return seeds;
}

std::vector<Script> CreateRequestSeeds() {
  std::vector<Script> seeds;
  for (const auto& [prefix, suffix] : BuildScriptParts())
    seeds.push_back(ParseTextProto<Script>(prefix + suffix));
  return seeds;
}

std::vector<Script> CreateRecoverySeeds() {
  // These corruptions change nothing until they are mutated: each patches a byte that is already 0.
  const std::string sequence_records = StrCat(
      "records { client: 2 request_number: 1 begin_request: true }"
      "records { client: 2 request_number: 1 order { admit { sequence: 1 ",
      FormatPrompt(),
      " } } }"
      "records { client: 2 request_number: 1 end_request {} }"
      "records { client: 2 begin_read { sequence: 1 } }");
  const std::string lease_records =
      "records { client: 4 order { allocate_pages { count: 1 } } }"
      "records { client: 1 complete_fence: 1 }";
  std::vector<Script> seeds;
  for (const auto& [prefix, suffix] : BuildScriptParts()) {
    const std::string& records = prefix.contains("bind_workers") ? lease_records : sequence_records;
    for (const std::string& corruption : {std::string("snapshot { offset: 7 }"), records,
                                          std::string("entry: 1 memory { offset: 7 }")}) {
      seeds.push_back(ParseTextProto<Script>(
          StrCat(prefix, FormatAction("restart { " + corruption + " }"), suffix)));
    }
  }
  const std::string launch = FormatLaunch("ROPE_APPEND", FormatQkvArguments(), kInStep3);
  seeds.push_back(
      ParseTextProto<Script>(FormatSpec(kGqa) + BuildPrologue(launch) + FormatAction(R"(restart {
      records { begin_launch { step: 3 } } records { end_launch { step: 3 launched: true } }
      records { client: 1 order { commit { step: 3 } } } records { complete_assignment { step: 3 } }
      records { client: 1 begin_write { sequence: 1 tokens: 2 } } records { retire_worker: 0 } })")));
  return seeds;
}

std::vector<std::string> CreateRequestDictionary() {
  std::vector<std::string> dictionary =
      absl::StrSplit(" s t k1 k2 k3 fp16 bf16 fp32 fp8 int32 int64 uint8 64KiB 50% \x1b é", ' ');
  for (size_t i = 0, count = dictionary.size(); i < 4 * count; ++i)
    dictionary.push_back(dictionary[i]);
  AddArgumentNames<RopeAppendArgs>(dictionary);
  AddArgumentNames<MlaRopeAppendArgs>(dictionary);
  AddArgumentNames<CopyBlocksArgs>(dictionary);
  return dictionary;
}

std::vector<ConfigInput> CreateConfigSeeds() {
  const std::string spec = "spec { size: '1 GiB' max_tokens: 32 ";
  std::vector<ConfigInput> seeds;
  const auto add = [&](const std::string& members) {
    const std::string json = "{" + members + "}";
    ConfigInput& seed = seeds.emplace_back(ParseTextProto<ConfigInput>(spec + "}"));
    if (!google::protobuf::util::JsonStringToMessage(json, seed.mutable_json()).ok()) std::abort();
    seed.mutable_spec()->set_config(json);
  };
  const std::string sizes = R"("num_hidden_layers": 4, "hidden_size": 32, "num_attention_heads": 4,
      "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 64,
      "torch_dtype": "float16", "rope_theta": 1e4, )";
  for (const char* scaling : {
           R"("rope_type": "linear")",
           R"("type": "dynamic")",
           R"("type": "yarn", "beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1,
              "original_max_position_embeddings": 16)",
           R"("type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4,
              "original_max_position_embeddings": 16)",
           R"("type": "longrope", "short_factor": [1, 1, 1, 1], "long_factor": [1, 2, 4, 8],
              "attention_factor": 1.5, "original_max_position_embeddings": 16)",
       }) {
    add(StrCat(sizes, R"("model_type": "llama", "rope_scaling": {"factor": 4, )", scaling, "}"));
  }
  add(sizes + R"("model_type": "gpt_oss", "sliding_window": 8, "layer_types": ["full_attention",
      "sliding_attention", "full_attention", "sliding_attention"])");
  add(sizes + R"("model_type": "smollm3", "no_rope_layers": [1, 0, 1, 1])");
  add(sizes + R"("model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 2)");
  add(sizes + R"("model_type": "phi", "partial_rotary_factor": 0.5)");
  add(R"("model_type": "llava", "text_config": {)" + sizes + R"("model_type": "llama"})");
  add(R"("model_type": "deepseek_v3", "kv_lora_rank": 16, "qk_rope_head_dim": 8)");
  add(R"("model_type": "falcon", "new_decoder_architecture": true, "num_kv_heads": 1)");
  add(R"("model_type": "gemma3_text", "rope_parameters": {"full_attention": {"rope_theta": 1e6},
      "sliding_attention": {"rope_theta": 1e4}})");
  add(R"("model_type": "qwen3_vl", "rope_scaling": {"mrope_section": [24, 20, 20]})");
  for (const char* model : {kGqa, kMla, kHybrid, kChunked, kMRope}) {
    seeds.push_back(ParseTextProto<ConfigInput>(FormatSpec(model)));
  }
  seeds.push_back(ParseTextProto<ConfigInput>(StrCat(kOpaqueSpec, "shards: 2 }")));
  seeds.push_back(ParseTextProto<ConfigInput>(
      FormatSpec(kHybrid,
                 "settings: ['rope_theta=5', 'rope_scaling.factor=2', 'rope_scaling.type=linear']"
                 " ignore_keys: 'alibi' shards: 4 first_layer: 1 dtype: 'fp8' v_scales: 2")));
  seeds.push_back(ParseTextProto<ConfigInput>(FormatSpec(
      "shape { layers: 1 kv_heads: 1 head_dim: 4 rotary_dim: 4 inv_freq: [1, 0.1] window: 8"
      " attention_factor: 2 extension_factors: [2, 2, 1, 1] switch_length: 16 }")));
  return seeds;
}

std::vector<std::string> CreateConfigDictionary() {
  std::vector<std::string> dictionary = absl::StrSplit(
      R"(alibi attention_chunk_size attention_factor attention_multiplier attn_factor beta_fast
      beta_slow chunked_attention default dtype dynamic extrapolation_factor factor full_attention
      head_dim hidden_size high_freq_factor kv_lora_rank layer_types linear llama3 llm_config
      long_factor long_mscale longrope low_freq_factor max_position_embeddings max_window_layers
      model_type mrope mrope_interleaved mrope_section mscale mscale_all_dim multi_query
      no_rope_layer_interval no_rope_layers num_attention_heads num_hidden_layers
      num_key_value_heads original_max_position_embeddings partial_rotary_factor
      position_embedding_type q_lora_rank qk_nope_head_dim qk_rope_head_dim query_pre_attn_scalar
      rope_interleave rope_local_base_freq rope_parameters rope_scaling rope_theta rope_type
      rotary_dim rotary_pct short_factor short_mscale sliding_attention sliding_window
      sliding_window_pattern text_config truncate type use_sliding_window v_head_dim yarn
      fp8 fp32 99% 1e9 - . = , : " [ ] { } null 1e999 9223372036854775808 NaN \ud800 é)",
      absl::ByAnyChar(" \n"), absl::SkipEmpty());
  for (const Family& family : GetFamilies()) dictionary.push_back(GetName(family));
  return dictionary;
}

}  // namespace kvkeep::fuzz
