// Small model configs and helpers that parse them.
#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/model/model_spec.h"
#include "server/model/pool_spec.h"
#include "tests/support/status_testing.h"

namespace kvkeep {

// Returns a config with 4 layers, 4 heads of size 8 and 64 positions. `extra` holds additional JSON
// members, which override those defaults.
inline std::string MakeTinyConfig(const std::string& model_type, const std::string& extra = "") {
  return absl::StrCat(R"({"model_type": ")", model_type, R"(", "num_hidden_layers": 4,
      "hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 4,
      "max_position_embeddings": 64)",
                      extra.empty() ? "" : ", ", extra, "}");
}

inline absl::StatusOr<ModelSpec> ParseTinyConfig(const std::string& model_type,
                                                 const std::string& extra = "",
                                                 const ModelOverrides& overrides = {}) {
  return ParseModelConfig(MakeTinyConfig(model_type, extra), overrides);
}

template <typename Result>
testing::AssertionResult HasInvalidArgumentError(const Result& result, const std::string& text) {
  return HasError(result, absl::StatusCode::kInvalidArgument, text);
}

inline std::vector<float> BuildRopeTable(const PoolSpec& pool, int table) {
  std::vector<float> values(pool.geometry.table_bytes() / sizeof(float), std::nanf(""));
  EXPECT_OK(FillPoolRopeTable(pool, table, absl::MakeSpan(values)));
  return values;
}

}  // namespace kvkeep
