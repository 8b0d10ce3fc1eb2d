// libFuzzer's entry points. KVKEEP_FUZZ names the target. With KVKEEP_FUZZ_SHOW set, each input is
// printed before it runs.
#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "google/protobuf/stubs/logging.h"
#include "tests/fuzz/targets.h"

namespace kvkeep::fuzz {
namespace {

const Target& GetSelectedTarget() {
  static const Target& target = *new Target([] {
    const char* const name = std::getenv("KVKEEP_FUZZ");
    if (name == nullptr || !std::ranges::contains(kTargetNames, std::string(name))) {
      std::cerr << "KVKEEP_FUZZ must be config, launch, requests or recovery\n";
      std::_Exit(2);
    }
    google::protobuf::SetLogHandler(nullptr);  // Protobuf logs each invalid UTF-8 string.
    return CreateTarget(name);
  }());
  return target;
}

Input ParseInput(const uint8_t* data, size_t size) {
  Input input(GetSelectedTarget().seeds[0]->New());
  if (!input->ParseFromArray(data, size)) input->Clear();
  return input;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const Input input = ParseInput(data, size);
  if (std::getenv("KVKEEP_FUZZ_SHOW") != nullptr) std::cerr << input->ShortDebugString() << "\n";
  std::vector<std::string> rejections;
  if (const absl::Status status = GetSelectedTarget().run(*input, rejections); !status.ok()) {
    std::cerr << "invariant violated: " << status << "\n";
    std::abort();
  }
  return 0;
}

// The first calls return the seeds, so that the corpus needs no seed files.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  std::minstd_rand random(seed);
  const Input input = ParseInput(data, size);
  static size_t call_count = 0;
  const auto& seeds = GetSelectedTarget().seeds;
  if (call_count < seeds.size()) {
    input->CopyFrom(*seeds[call_count++]);
  } else {
    if (random() % 16 == 0) input->CopyFrom(*seeds[random() % seeds.size()]);
    GetSelectedTarget().MutateInput(*input, random);
  }
  return input->SerializeToArray(data, max_size) ? input->ByteSizeLong() : size;
}

}  // namespace kvkeep::fuzz
