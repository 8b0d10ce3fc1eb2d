#include "server/model/rope_config.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>

#include "absl/strings/str_format.h"

namespace kvkeep {
namespace {

constexpr double kTwoPi = 2 * std::numbers::pi;
constexpr char kThetaKey[] = "rope_theta";
constexpr char kFractionKey[] = "partial_rotary_factor";
constexpr char kOriginalLengthKey[] = "original_max_position_embeddings";

std::optional<double> ReadTheta(const ConfigObject& object, absl::string_view key = kThetaKey) {
  return object.ReadNumber(key, kMinRopeTheta, kMaxRopeTheta);
}

// Reads one RopeSpec from `rope`, a rope_scaling or rope_parameters object within `config`.
class RopeTableReader {
 public:
  RopeTableReader(const ConfigObject& config, const ConfigObject& rope, const Family& family,
                  const ModelSpec& model, RopeConfig& rope_config)
      : config_(config), rope_(rope), family_(family), model_(model), rope_config_(rope_config) {}

  RopeSpec ReadTable(double theta) {
    rope_config_.sources.push_back(rope_);
    table_.base.inv_freq = ComputeBaseInvFreq(theta, rope_config_.rotary_dim);
    table_.type = ReadRopeType();
    switch (table_.type) {
      case RopeType::kDefault:
        break;
      case RopeType::kLinear:
        InterpolateFrequencies(ReadRequiredFactor("factor"), [](int, double) { return 1.0; });
        break;
      case RopeType::kDynamic:
        table_.dynamic_factor = ReadRequiredFactor("factor");
        table_.switch_length = model_.max_position_embeddings;
        ExtendUsableTokens(table_.dynamic_factor * model_.max_position_embeddings);
        break;
      case RopeType::kYarn:
        ApplyYarnScaling(theta);
        break;
      case RopeType::kLongRope:
        ApplyLongRopeScaling();
        break;
      case RopeType::kLlama3:
        ApplyLlama3Scaling();
        break;
    }
    // llama_4_scaling_beta scales only queries, and finetuned only records how the model was
    // trained.
    rope_.SkipKeys({"type", kOriginalLengthKey, "max_position_embeddings", "llama_4_scaling_beta",
                    "finetuned"});
    return table_;
  }

 private:
  RopeType ReadRopeType() const {
    const char* key = rope_.HasKey("rope_type") ? "rope_type" : "type";
    if (!rope_.HasKey(key) && rope_.HasKey("factor")) rope_.RequireKey("rope_type");
    const std::string name = rope_.ReadString(key).value_or("default");
    if (name == "su" || (name == "yarn" && family_.original_positions != 0)) {
      return RopeType::kLongRope;
    }
    if (name == "mrope" && family_.mrope != Family::MRope::kNone) return RopeType::kDefault;
    for (int i = 0; i <= static_cast<int>(RopeType::kLlama3); ++i) {
      if (name == GetName(static_cast<RopeType>(i))) return static_cast<RopeType>(i);
    }
    rope_.ReportError(absl::StrFormat(
        "%s is not a RoPE type of the %s family, which has default, linear, dynamic, yarn, "
        "longrope and llama3",
        rope_.DescribeKey(key), GetName(family_)));
    return RopeType::kDefault;
  }

  std::optional<double> ReadFactor(absl::string_view key) const {
    return rope_.ReadNumber(key, kMinRopeFactor, kMaxRopeFactor);
  }

  double ReadRequiredFactor(absl::string_view key) const {
    rope_.RequireKey(key);
    return ReadFactor(key).value_or(1);
  }

  // Returns the factor at `key`, or `fallback` if the key is absent or its value is 0.
  double ReadFactorOrDefault(absl::string_view key, double fallback) const {
    return rope_.IsTruthy(key) ? ReadFactor(key).value_or(fallback) : fallback;
  }

  // Returns the model's maximum length before scaling. The top-level value of kOriginalLengthKey
  // overrides the value in `rope_`.
  int32_t ReadOriginalLength() const {
    const bool uses_top_level_key = family_.window_theta == 0 && config_.HasKey(kOriginalLengthKey);
    if (!uses_top_level_key && family_.original_positions != 0) return family_.original_positions;
    return (uses_top_level_key ? config_ : rope_)
        .ReadInt(kOriginalLengthKey, 2, kMaxModelTokens)
        .value_or(std::max(model_.max_position_embeddings, 2));
  }

  double ReadFactorOrLengthRatio() const {
    return ReadFactor("factor").value_or(1.0 * model_.max_position_embeddings /
                                         ReadOriginalLength());
  }

  void ExtendUsableTokens(double tokens) {
    rope_config_.usable_tokens = static_cast<int32_t>(
        std::clamp<double>(tokens, rope_config_.usable_tokens, kMaxModelTokens));
  }

  // Interpolates between each frequency and frequency / `factor`. `get_weight(pair, frequency)`
  // returns the weight of frequency / `factor`, from 0 to 1.
  template <typename WeightFunction>
  void InterpolateFrequencies(double factor, WeightFunction get_weight) {
    int pair = 0;
    for (double& frequency : table_.base.inv_freq) {
      const double weight = get_weight(pair++, frequency);
      frequency *= weight / factor + (1 - weight);
    }
  }

  void ApplyYarnScaling(double theta) {
    const int32_t original_length = ReadOriginalLength();
    const double factor = ReadFactorOrLengthRatio();
    const auto find_correction_pair = [&](double rotation_count) {
      return rope_config_.rotary_dim * std::log(original_length / (rotation_count * kTwoPi)) /
             (2 * std::log(theta));
    };
    double low = find_correction_pair(ReadFactorOrDefault("beta_fast", 32));
    double high = find_correction_pair(ReadFactorOrDefault("beta_slow", 1));
    if (rope_.ReadBool("truncate").value_or(true)) {
      low = std::floor(low);
      high = std::ceil(high);
    }
    low = std::max(low, 0.0);
    high = std::min(high, rope_config_.rotary_dim - 1.0);
    const double width = high == low ? 0.001 : high - low;
    InterpolateFrequencies(factor,
                           [&](int i, double) { return std::clamp((i - low) / width, 0.0, 1.0); });

    const auto compute_mscale = [&](double m) {
      return factor <= 1 ? 1 : 0.1 * m * std::log(factor) + 1;
    };
    const double mscale = ReadFactorOrDefault("mscale", 0);
    const double all_dim = ReadFactorOrDefault("mscale_all_dim", 0);
    table_.base.attention_factor =
        ReadFactor("attention_factor")
            .value_or(mscale != 0 && all_dim != 0 ? compute_mscale(mscale) / compute_mscale(all_dim)
                                                  : compute_mscale(1));
    rope_config_.mla_scale = compute_mscale(all_dim) * compute_mscale(all_dim);
    ExtendUsableTokens(factor * original_length);
  }

  std::vector<double> ReadPairFactors(absl::string_view key) const {
    rope_.RequireKey(key);
    std::vector<double> factors = rope_.ReadNumbers(key, kMinRopeFactor, kMaxRopeFactor);
    const size_t pairs = table_.base.inv_freq.size();
    if (factors.size() != pairs) {
      rope_.ReportError(absl::StrFormat("%s has %d factors, but a head has %d rotary pairs",
                                        rope_.GetKeyPath(key), factors.size(), pairs));
      factors.assign(pairs, 1);
    }
    return factors;
  }

  void ApplyLongRopeScaling() {
    const int32_t original_length = ReadOriginalLength();
    const double factor = ReadFactorOrLengthRatio();
    table_.base.attention_factor =
        ReadFactor("attention_factor")
            .value_or(factor <= 1 ? 1
                                  : std::sqrt(1 + std::log(factor) / std::log(original_length)));
    const std::vector<double> short_factors = ReadPairFactors("short_factor");
    table_.ApplyLongRope(short_factors, ReadPairFactors("long_factor"), original_length);
    if (family_.longrope_mscales) {
      table_.base.attention_factor = ReadRequiredFactor("short_mscale");
      table_.beyond.attention_factor = ReadRequiredFactor("long_mscale");
    }
  }

  void ApplyLlama3Scaling() {
    const double factor = ReadRequiredFactor("factor");
    const double low = ReadRequiredFactor("low_freq_factor");
    const double high = ReadRequiredFactor("high_freq_factor");
    const int32_t original_length = ReadOriginalLength();
    InterpolateFrequencies(factor, [&](int, double frequency) {
      const double rotation_count = original_length * frequency / kTwoPi;
      return rotation_count < low     ? 1
             : rotation_count >= high ? 0
                                      : (high - rotation_count) / (high - low);
    });
  }

  const ConfigObject& config_;
  const ConfigObject& rope_;
  const Family& family_;
  const ModelSpec& model_;
  RopeConfig& rope_config_;
  RopeSpec table_;
};

int32_t ReadRotaryDim(const ConfigObject& config, const ConfigObject& rope, const Family& family,
                      const ModelSpec& model) {
  if (model.mla) return model.mla->qk_rope_head_dim;
  if (config.WasSet("rotary_dim") || family.fixed_rotary_dim != 0) {
    if (!config.HasKey("rotary_dim") && !config.IsNull("rotary_dim")) {
      return family.fixed_rotary_dim;
    }
    return config.ReadInt("rotary_dim", 0, kMaxModelHeadDim).value_or(model.head_dim);
  }
  if (family.rotary_fraction == 0) return model.head_dim;
  config.SkipKeys({family.fraction_key});
  const std::optional<double> fraction = rope.HasKey(kFractionKey)
                                             ? rope.ReadNumber(kFractionKey, 0, 1)
                                             : config.ReadNumber(family.fraction_key, 0, 1);
  if (!fraction && family.reads_rotary_dim) {
    if (const auto dim = config.ReadInt("rotary_dim", 0, kMaxModelHeadDim)) return *dim;
  }
  return static_cast<int32_t>(model.head_dim * fraction.value_or(family.rotary_fraction));
}

std::vector<int32_t> ReadMRopeAxes(const ConfigObject& rope, const Family& family, int32_t pairs) {
  std::vector<int32_t> section(family.mrope_section, family.mrope_section + 3);
  if (rope.HasKey("mrope_section")) section = rope.ReadInts("mrope_section", 0, kMaxModelHeadDim);
  const bool interleaved = family.mrope == Family::MRope::kInterleaved;
  if (section.size() != 3 || (!interleaved && section[0] + section[1] + section[2] != pairs)) {
    rope.ReportError(absl::StrFormat(
        "%s: expected three sections that sum to the %d rotary pairs; give them with --set "
        "%s=[T,H,W]",
        rope.DescribeKey("mrope_section"), pairs, rope.GetKeyPath("mrope_section")));
    return {};
  }
  std::vector<int32_t> axes(pairs);
  for (int32_t i = 0; i < pairs; ++i) {
    if (interleaved) {
      axes[i] = i < 3 * section[i % 3] ? i % 3 : 0;
    } else {
      axes[i] = (i >= section[0]) + (i >= section[0] + section[1]);
    }
  }
  return axes;
}

double ReadWindowTheta(const ConfigObject& config, const ConfigObject& rope, const Family& family) {
  if (family.window_theta_key != nullptr) config.SkipKeys({family.window_theta_key});
  if (rope.HasKey(kThetaKey)) return ReadTheta(rope).value_or(family.window_theta);
  if (family.window_theta_key != nullptr) {
    return ReadTheta(config, family.window_theta_key).value_or(family.window_theta);
  }
  // transformers 5 uses the family's default theta for windowed layers, regardless of rope_theta.
  if (config.HasKey(kThetaKey) && !config.HasValue(kThetaKey, family.window_theta)) {
    config.ReportError(
        absl::StrFormat("%s is ambiguous for windowed layers; specify their theta with --set %s=N",
                        config.DescribeKey(kThetaKey), rope.GetKeyPath(kThetaKey)));
  }
  return family.window_theta;
}

}  // namespace

RopeConfig ReadRopeConfig(const ConfigObject& config, const Family& family,
                          const ModelSpec& model) {
  RopeConfig rope_config;
  rope_config.usable_tokens = model.max_position_embeddings;
  if (family.fixed_rotary_dim != 0) {
    rope_config.rotary_dim = ReadRotaryDim(config, config, family, model);
    rope_config.theta = family.theta;
    rope_config.table.base.inv_freq = ComputeBaseInvFreq(rope_config.theta, rope_config.rotary_dim);
    return rope_config;
  }

  const bool two_tables = family.window_theta != 0;
  const ConfigObject parameters = config.ReadObject("rope_parameters");
  const ConfigObject v5_rope = two_tables ? parameters.ReadObject("full_attention") : parameters;
  const ConfigObject v4_rope = config.ReadObject("rope_scaling");
  const ConfigObject& rope = v4_rope.empty() ? v5_rope : v4_rope;
  rope_config.rotary_dim = ReadRotaryDim(config, rope, family, model);

  config.SkipKeys({family.theta_key, kOriginalLengthKey});
  const ConfigObject& theta_source = two_tables && !rope.HasKey(kThetaKey) ? v5_rope : rope;
  rope_config.theta = (theta_source.HasKey(kThetaKey) ? ReadTheta(theta_source)
                                                      : ReadTheta(config, family.theta_key))
                          .value_or(family.theta);
  // In transformers 5, adding rope_scaling to a config that has rope_parameters silently discards
  // the theta and rotary fraction in rope_parameters, and 5.27 saves the fraction nowhere else.
  const auto report_conflict = [&](absl::string_view effect, const char* key) {
    config.ReportError(
        absl::StrFormat("rope_scaling, with %s, contradicts %s; if the engine uses the latter, "
                        "repeat it with --set rope_scaling.%s=N",
                        effect, v5_rope.DescribeKey(key), key));
  };
  if (v5_rope.HasKey(kThetaKey) && !v5_rope.HasValue(kThetaKey, rope_config.theta)) {
    report_conflict(absl::StrFormat("theta %g", rope_config.theta), kThetaKey);
  }
  if (!v4_rope.empty() && v5_rope.HasKey(kFractionKey) && !config.WasSet("rotary_dim") &&
      ReadRotaryDim(config, v5_rope, family, model) != rope_config.rotary_dim) {
    report_conflict(
        absl::StrFormat("which %d elements of a head are rotated", rope_config.rotary_dim),
        kFractionKey);
  }
  rope_config.table =
      RopeTableReader(config, rope, family, model, rope_config).ReadTable(rope_config.theta);

  if (two_tables) {
    const ConfigObject window = parameters.ReadObject("sliding_attention");
    rope_config.window_table = RopeTableReader(config, window, family, model, rope_config)
                                   .ReadTable(ReadWindowTheta(config, window, family));
    rope_config.sources.push_back(parameters);
  }
  if (family.mrope != Family::MRope::kNone && rope_config.rotary_dim > 0) {
    rope_config.mrope_axes = ReadMRopeAxes(rope, family, rope_config.rotary_dim / 2);
  }
  return rope_config;
}

}  // namespace kvkeep
