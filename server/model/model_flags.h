// The command-line flags that `kvkeep model` and `kvkeep pool create` share.
#pragma once

namespace kvkeep {

struct ModelFlag {
  const char* name;
  const char* value_name;  // Empty for a flag that takes no value. Choices are separated by '|'.
  const char* help;
};

// Overrides of a model's config.json.
inline constexpr ModelFlag kFamilyFlag = {"--family", "NAME", "Read the config as this model_type"};
inline constexpr ModelFlag kPairingFlag = {"--pairing", "half|interleaved",
                                           "RoPE pairing: half (NeoX) or interleaved (GPT-J)"};
inline constexpr ModelFlag kIgnoreKeyFlag = {"--ignore-key", "KEY", "Ignore this config key"};
inline constexpr ModelFlag kSetKeyFlag = {"--set", "KEY=VALUE",
                                          "Override a config key with a JSON value"};

// Parameters of a pool.
inline constexpr ModelFlag kPoolSizeFlag = {
    "--size", "SIZE", "Page memory of each shard: 8GiB, 500MB, or 80% of the device"};
inline constexpr ModelFlag kDtypeFlag = {"--dtype", "fp16|bf16|fp32|fp8",
                                         "Element type of the cache (default: the model's)"};
inline constexpr ModelFlag kPageTokensFlag = {"--page-tokens", "N",
                                              "Tokens per page (default: 16, or 64 for MLA)"};
inline constexpr ModelFlag kMaxTokensFlag = {"--max-tokens", "N", "Maximum sequence length"};
inline constexpr ModelFlag kShardsFlag = {"--shards", "N", "Number of tensor-parallel ranks"};
inline constexpr ModelFlag kKeepContextFlag = {"--keep-context", "",
                                               "Keep the whole context in sliding-window layers"};

}  // namespace kvkeep
