#include "server/model/model_command.h"

#include <CLI/CLI.hpp>
#include <cstdio>
#include <memory>
#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/base/byte_size.h"
#include "kernels/base/file_reader.h"
#include "kernels/base/status_macros.h"
#include "kernels/device/device.h"
#include "server/model/model_flags.h"
#include "server/model/model_report.h"

namespace kvkeep {
namespace {

struct ModelCommandFlags {
  std::string path;
  std::string pairing;
  ModelOverrides overrides;
  bool json = false;

  // The remaining flags apply only to `model fit`.
  std::string size;
  std::string dtype;
  int32_t length = 0;
  PoolOptions pool;
};

absl::StatusOr<ModelSpec> ReadModelFromFlags(ModelCommandFlags flags) {
  if (!flags.pairing.empty()) {
    KVKEEP_ASSIGN_OR_RETURN(flags.overrides.pairing, ParsePairing(flags.pairing));
  }
  KVKEEP_ASSIGN_OR_RETURN(const std::string text, ReadModelConfig(flags.path));
  return ParseModelConfig(text, flags.overrides);
}

absl::Status RunInspectCommand(const ModelCommandFlags& flags) {
  KVKEEP_ASSIGN_OR_RETURN(const ModelSpec model, ReadModelFromFlags(flags));
  std::fputs((flags.json ? FormatModelAsJson(model) : FormatModelAsText(model)).c_str(), stdout);
  return absl::OkStatus();
}

// Parses the --size flag. A percentage refers to the total memory of cuda:0.
absl::StatusOr<int64_t> ParseSizeFlag(const std::string& size) {
  if (!size.contains('%')) return ParseSize(size, /*total_bytes=*/0);
  const absl::StatusOr<Device*> gpu = Device::Open({DeviceKind::kCuda});
  if (!gpu.ok()) {
    return InvalidArgument(
        "--size %s is a percentage of cuda:0, which is unavailable (%s); specify a size such as "
        "64GiB",
        size, gpu.status().message());
  }
  KVKEEP_ASSIGN_OR_RETURN(const Device::MemoryUsage usage, (*gpu)->GetMemoryUsage());
  return ParseSize(size, usage.total_bytes);
}

absl::Status RunFitCommand(ModelCommandFlags flags) {
  KVKEEP_ASSIGN_OR_RETURN(const ModelSpec model, ReadModelFromFlags(flags));
  KVKEEP_ASSIGN_OR_RETURN(flags.pool.size_bytes, ParseSizeFlag(flags.size));
  if (!flags.dtype.empty()) {
    KVKEEP_ASSIGN_OR_RETURN(flags.pool.dtype, ParseDType(flags.dtype));
  }
  KVKEEP_ASSIGN_OR_RETURN(const PoolSpec pool, MakePoolSpec(model, flags.pool));
  const int32_t max_tokens = pool.cache.max_tokens;
  if (flags.length > max_tokens) {
    return InvalidArgument("--length is %d, which exceeds the pool's --max-tokens %d", flags.length,
                           max_tokens);
  }
  const int32_t length = flags.length > 0 ? flags.length : max_tokens;
  std::fputs((flags.json ? FormatFitAsJson(pool, length) : FormatFitAsText(pool, length)).c_str(),
             stdout);
  return absl::OkStatus();
}

template <typename Value>
CLI::Option* AddValueFlag(CLI::App& command, const ModelFlag& flag, Value& value) {
  return command.add_option(flag.name, value, flag.help)->type_name(flag.value_name);
}

void AddCountFlag(CLI::App& command, const ModelFlag& flag, int32_t& count) {
  AddValueFlag(command, flag, count)->check(CLI::Range(1, 1 << 24).description(""));
}

void AddModelOptions(CLI::App& command, ModelCommandFlags& flags) {
  ModelOverrides& overrides = flags.overrides;
  command.add_option("config", flags.path, "A config.json, or the model's directory")->required();
  command.add_flag("--json", flags.json, "Print JSON");
  AddValueFlag(command, kFamilyFlag, overrides.family);
  AddValueFlag(command, kPairingFlag, flags.pairing);
  AddValueFlag(command, kIgnoreKeyFlag, overrides.ignore_keys)->allow_extra_args(false);
  AddValueFlag(command, kSetKeyFlag, overrides.settings)->allow_extra_args(false);
}

void AddFitOptions(CLI::App& fit, ModelCommandFlags& flags) {
  fit.add_option(absl::StrCat(kPoolSizeFlag.name, ",--memory"), flags.size, kPoolSizeFlag.help)
      ->type_name(kPoolSizeFlag.value_name)
      ->required();
  AddCountFlag(fit, {"--length", "N", "Length of the sequences to count (default: --max-tokens)"},
               flags.length);
  AddValueFlag(fit, kDtypeFlag, flags.dtype);
  AddCountFlag(fit, kPageTokensFlag, flags.pool.page_tokens);
  AddCountFlag(fit, kMaxTokensFlag, flags.pool.max_tokens);
  AddCountFlag(fit, kShardsFlag, flags.pool.shards);
  fit.add_flag(kKeepContextFlag.name, flags.pool.keep_whole_context, kKeepContextFlag.help);
}

}  // namespace

void AddModelCommand(CLI::App& app, absl::Status& result) {
  const auto flags = std::make_shared<ModelCommandFlags>();
  CLI::App& model = *app.add_subcommand("model", "Read model configs; needs no daemon");
  model.require_subcommand(1);

  CLI::App& inspect = *model.add_subcommand("inspect", "Show a model's KV cache geometry");
  inspect.footer("Example:\n  kvkeep model inspect Llama-3.1-8B/config.json");
  AddModelOptions(inspect, *flags);
  inspect.callback([flags, &result] { result = RunInspectCommand(*flags); });

  CLI::App& fit =
      *model.add_subcommand("fit", "Show how many tokens fit in a pool of a given size");
  fit.footer("Example:\n  kvkeep model fit Llama-3.1-8B/ --size 60GiB --dtype fp8 --length 8192");
  AddFitOptions(fit, *flags);
  AddModelOptions(fit, *flags);
  fit.callback([flags, &result] { result = RunFitCommand(*flags); });
}

}  // namespace kvkeep
