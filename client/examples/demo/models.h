// The demo's two models, their synthetic activations, and a float64 RoPE reference.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"

namespace kvkeep::demo {

struct Model {
  const char* title;
  const char* pool;
  const char* config;  // The values of the published config.json that affect the cache.
  int32_t q_heads;
  int32_t q_dim;  // The size of a query head or, for MLA, of the head's rotated part.
  bool mla;
  std::vector<double> inv_freq;
};

const std::vector<Model>& GetModels();

enum class TensorKind : uint8_t { kQuery, kKey, kValue };

// One token in one layer.
struct Token {
  uint64_t identity;  // Seeds the token's activations, together with its position and layer.
  int32_t position;
  int32_t layer;
};

// Fills `row` with pseudorandom bf16 values that depend only on `token` and `part`.
void GenerateActivations(Token token, TensorKind part, absl::Span<uint16_t> row);

// Returns how many elements of `actual` differ from the token's row after RoPE, beyond bf16
// rounding. Each head has `dim` elements.
int64_t CountMismatches(const Model& model, Token token, TensorKind part, int32_t dim,
                        absl::Span<const uint16_t> actual);

}  // namespace kvkeep::demo
