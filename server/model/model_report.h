// Formats the output of `kvkeep model inspect` and `kvkeep model fit`. Every result ends in a
// newline.
#pragma once

#include <string>

#include "server/model/pool_spec.h"

namespace kvkeep {

// Returns one JSON object. Every key is always present, with null for a value that does not apply.
std::string FormatModelAsJson(const ModelSpec& model);

// Returns a human-readable summary.
std::string FormatModelAsText(const ModelSpec& model);

// FormatFitAsJson and FormatFitAsText report the capacity of `pool` in tokens, and in sequences of
// `length` tokens that share no pages.
std::string FormatFitAsJson(const PoolSpec& pool, int32_t length);
std::string FormatFitAsText(const PoolSpec& pool, int32_t length);

}  // namespace kvkeep
