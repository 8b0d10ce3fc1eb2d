// Applies small random mutations to any protobuf message.
#pragma once

#include <random>
#include <string>
#include <vector>

#include "google/protobuf/message.h"

namespace kvkeep::fuzz {

// Mutates a few fields anywhere in `message`. New submessages are generated, or copied from
// `message` or `donor`. Most strings are drawn from `dictionary`.
void MutateMessage(google::protobuf::Message& message, const google::protobuf::Message& donor,
                   const std::vector<std::string>& dictionary, std::minstd_rand& random);

}  // namespace kvkeep::fuzz
