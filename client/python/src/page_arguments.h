// Converts the arguments of the page lease operations. All functions require the GIL, and raise on
// failure.
#pragma once

#include <cstdint>
#include <vector>

#include "client/python/src/errors.h"
#include "kvkeep/v1/orders.pb.h"

namespace kvkeep {

// `keys` is an iterable of bytes-like objects. `tokens` and `media` may be None.
v1::Prompt ToKeyList(nb::handle scope, nb::handle keys, nb::handle tokens, nb::handle media);
// Like ToPrompt, but the keyword `keys` makes a key list, for which `tokens` may be None.
v1::Prompt ToPromptOrKeyList(nb::handle tokens, nb::handle scope, const nb::kwargs& keywords);
// Converts an iterable of (key, parent_key, page[, tokens[, media]]).
std::vector<v1::PublishedPage> ToPublishedPages(nb::handle entries);
uint64_t ToFence(nb::handle fence);
std::vector<uint64_t> ToWorkerIds(nb::handle workers);

}  // namespace kvkeep
