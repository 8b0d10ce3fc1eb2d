// `kvkeep pool create`. Each flag sets the PoolSpec or ModelShape field of the same name.
#include <filesystem>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "client/cli/command_support.h"
#include "kernels/base/file_reader.h"
#include "proto/cpp/fields.h"
#include "server/model/model_flags.h"

namespace kvkeep::cli {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

Options SetOptionGroup(const char* group, Options options) {
  for (Option& option : options) option.group = group;
  return options;
}

Option ToOption(const ModelFlag& flag, Option::Count count = Option::kOptional) {
  return {flag.name, flag.value_name, flag.help, count};
}

Options GetPoolSpecOptions() {
  return Options{
             {"--config", "FILE", "A model's config.json, or its directory"},
             {"--page-bytes", "SIZE",
              "Size of an opaque page, for an engine that leases pages; instead of --config"},
             ToOption(kPoolSizeFlag),
             {"--pages", "N", "Number of usable pages, instead of --size"},
             {"--max-size", "SIZE", "Maximum size for `pool resize`"},
             {"--max-pages", "N", "Maximum number of pages, instead of --max-size"},
             ToOption(kPageTokensFlag),
             ToOption(kDtypeFlag),
             {"--layout", "page-major|page-major-hnd|layer-major",
              "Memory layout (default: page-major)"},
             ToOption(kMaxTokensFlag),
             ToOption(kShardsFlag),
             {"--devices", "DEVICE,...", "Device of each shard (default: round-robin)",
              Option::kMany},
             {"--first-layer", "N", "First layer of a pipeline stage"},
             {"--num-layers", "N", "Number of layers of a pipeline stage"},
             {"--rope-mode", "normal|none|inline", "RoPE mode of sequences (default: normal)"},
             {"--k-scales", "X,...", "fp8 scales of keys: one, or one per layer", Option::kMany},
             {"--v-scales", "X,...", "fp8 scales of values: one, or one per layer", Option::kMany},
             {"--eviction", "default|lru", "Eviction policy"},
             ToOption(kKeepContextFlag)} +
         SetOptionGroup(
             "Tiers and events",
             {{"--host-size", "SIZE", "Size of the host tier: 64GiB, or 50% of host memory"},
              {"--disk-dir", "FILE", "Directory of the disk tier"},
              {"--disk-size", "SIZE", "Size of the disk tier: 500GB, or 80% of its file system"},
              {"--events", "KEY=VALUE,...",
               "Publish KV events: endpoint, scope, engine, model, and optionally replay_endpoint, "
               "data_parallel_rank, lora_name",
               Option::kMany}}) +
         SetOptionGroup("Config overrides", {ToOption(kFamilyFlag), ToOption(kPairingFlag),
                                             ToOption(kIgnoreKeyFlag, Option::kMany),
                                             ToOption(kSetKeyFlag, Option::kMany)}) +
         SetOptionGroup(
             "Model shape, instead of --config",
             {{"--layers", "N", "Number of attention layers"},
              {"--kv-heads", "N", "Number of KV heads over all shards"},
              {"--head-dim", "N", "Elements per head"},
              {"--q-heads", "N", "Number of query heads (default: --kv-heads)"},
              {"--rotary-dim", "N", "Elements per head that RoPE rotates; requires --pairing"},
              {"--theta", "X", "RoPE base (default: 10000)"},
              {"--mla-rank", "N", "Latent rank of an MLA model"},
              {"--window", "N", "Sliding window of every layer, in tokens"}});
}

const FieldDescriptor* FindField(const Message& message, absl::string_view name) {
  return message.GetDescriptor()->FindFieldByName(
      absl::StrReplaceAll(NormalizeName(name), {{"-", "_"}}));
}

absl::Status ParseEventsSpec(const std::string& text, v1::EventsSpec& events) {
  for (const absl::string_view item : absl::StrSplit(text, ',')) {
    const std::pair<std::string, std::string> pair = absl::StrSplit(item, absl::MaxSplits('=', 1));
    const FieldDescriptor* const field = FindField(events, pair.first);
    if (field == nullptr) {
      return InvalidArgument("--events has no key \"%s\"; see --help", pair.first);
    }
    KVKEEP_RETURN_IF_ERROR(SetFieldFromText(events, *field, pair.second));
  }
  return absl::OkStatus();
}

absl::Status ApplyPoolFlag(const std::string& flag, const std::string& text, v1::PoolSpec& spec) {
  if (flag == "--events") return ParseEventsSpec(text, *spec.add_events());
  const std::string name = flag == "--set"          ? "settings"
                           : flag == "--ignore-key" ? "ignore_keys"
                                                    : flag.substr(2);
  const FieldDescriptor* const field = FindField(spec, name);
  if (field == nullptr) {
    KVKEEP_RETURN_IF_ERROR(CheckOneofConflict(spec, *FindField(spec, "shape")));
    return SetFieldFromText(*spec.mutable_shape(), *FindField(spec.shape(), name), text);
  }
  if (flag == "--config") {
    KVKEEP_ASSIGN_OR_RETURN(*spec.mutable_config(), ReadModelConfig(text));
    return absl::OkStatus();
  }
  if (flag == "--disk-dir") {
    std::error_code ignored;
    return SetFieldFromText(spec, *field, std::filesystem::absolute(text, ignored));
  }
  if (field->type() == FieldDescriptor::TYPE_BOOL) return SetFieldFromText(spec, *field, "true");
  const bool is_list = field->type() == FieldDescriptor::TYPE_FLOAT || flag == "--devices";
  if (!is_list) return SetFieldFromText(spec, *field, text);
  for (const absl::string_view item : absl::StrSplit(text, ',')) {
    KVKEEP_RETURN_IF_ERROR(SetFieldFromText(spec, *field, std::string(item)));
  }
  return absl::OkStatus();
}

absl::Status CreatePool(const Arguments& arguments) {
  v1::PoolSpec spec;
  for (const Option& option : GetPoolSpecOptions()) {
    if (!arguments.HasOption(option.name)) continue;
    for (const std::string& text : arguments.values.at(option.name)) {
      KVKEEP_RETURN_IF_ERROR(ApplyPoolFlag(option.name, text, spec));
    }
  }
  const std::string name = arguments.GetText("name");
  KVKEEP_ASSIGN_OR_RETURN(const Client daemon, ConnectToDaemon(arguments));
  KVKEEP_ASSIGN_OR_RETURN(const client::Pool pool, (ProgressIndicator("Creating pool " + name),
                                                    daemon.CreatePool(name, std::move(spec))));
  KVKEEP_ASSIGN_OR_RETURN(const v1::PoolStatus status, pool.Describe());
  const v1::PoolInfo& info = status.info();
  const std::string pages =
      info.opaque() ? StrFormat("opaque pages of %d bytes", info.page_bytes())
                    : StrFormat("pages of %d tokens in %s", info.page_tokens(), info.dtype());
  std::string line = StrFormat("Created pool %s: %d %s, %s on %s", name, status.stats().capacity(),
                               pages, FormatPoolSize(status), info.devices(0));
  for (const v1::TierStatus& tier : status.tiers()) {
    line += StrFormat(", with a %s tier of %s", tier.name(),
                      FormatSize(tier.capacity() * tier.page_bytes()));
    if (!tier.problem().empty()) line += StrFormat(" (%s)", tier.problem());
  }
  return PrintResult(arguments, MakePoolJson(status), line + ".");
}

}  // namespace

Command MakeCreatePoolCommand() {
  return {"create", "Create a pool for one model, or a pool of opaque pages",
          "kvkeep pool create llama --config Llama-3.1-8B/config.json --size 8GiB\n"
          "kvkeep pool create llama --config Llama-3.1-8B/ --size 40% --max-size 80% \\\n"
          "    --host-size 64GiB --disk-dir /var/lib/kvkeep/llama --disk-size 500GB\n"
          "kvkeep pool create tiny --layers 2 --kv-heads 4 --head-dim 64 --pages 100\n"
          "kvkeep pool create raw --page-bytes 64KiB --size 1GiB",
          Options{{"name", "NAME", "Letters, digits, '.', '_' and '-'", Option::kRequired}} +
              GetPoolSpecOptions(),
          CreatePool};
}

}  // namespace kvkeep::cli
