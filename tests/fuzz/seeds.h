// The fuzzers' initial inputs and string dictionaries. No request in a seed is rejected.
#pragma once

#include <string>
#include <vector>

#include "tests/fuzz/inputs.pb.h"

namespace kvkeep::fuzz {

std::vector<ConfigInput> CreateConfigSeeds();
std::vector<std::string> CreateConfigDictionary();

std::vector<LaunchInput> CreateLaunchSeeds();
std::vector<Script> CreateRequestSeeds();
std::vector<Script> CreateRecoverySeeds();
std::vector<std::string> CreateRequestDictionary();

}  // namespace kvkeep::fuzz
