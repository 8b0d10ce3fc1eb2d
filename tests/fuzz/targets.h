// The fuzz targets, which both libFuzzer and fuzz_test.cc run.
#pragma once

#include <memory>
#include <random>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "google/protobuf/message.h"

namespace kvkeep::fuzz {

using Input = std::unique_ptr<google::protobuf::Message>;

struct Target {
  // Mutates `input` in place.
  void MutateInput(google::protobuf::Message& input, std::minstd_rand& random) const;

  std::vector<Input> seeds;
  std::vector<std::string> dictionary;
  // Returns an error if an invariant is violated. A rejected request is not an error; its message
  // is appended to `rejections`.
  absl::Status (*run)(const google::protobuf::Message& input, std::vector<std::string>& rejections);
  bool corrupts_state = false;  // If set, most mutations change Action.Corruption.
};

inline constexpr const char* kTargetNames[] = {"config", "launch", "requests", "recovery"};

// `name` must be in kTargetNames.
Target CreateTarget(const std::string& name);

}  // namespace kvkeep::fuzz
