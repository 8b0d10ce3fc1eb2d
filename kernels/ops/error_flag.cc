#include "kernels/ops/error_flag.h"

#include <atomic>

#include "absl/synchronization/mutex.h"
#include "kernels/base/status_macros.h"
#include "kernels/device/device.h"
#include "kernels/ops/internal/indices.h"

namespace kvkeep {
namespace {

// Serializes the allocation of `default_error_flag`, which is read without the mutex.
constinit absl::Mutex default_error_flag_mutex(absl::kConstInit);
std::atomic<int32_t*> default_error_flag = nullptr;

}  // namespace
absl::Status ErrorFlagStatus(int32_t code) {
  using ops::Fault;
  if (code == 0) return absl::OkStatus();
  const uint32_t entry_index = static_cast<uint32_t>(code) >> ops::kFaultBits;
  const std::string entry =
      absl::StrFormat("%d%s", entry_index, entry_index == ops::kLastFaultEntry ? " or later" : "");
  switch (static_cast<Fault>(code & ((1 << ops::kFaultBits) - 1))) {
    case Fault::kPosition:
      return OutOfRange("token %s has a position outside the cos/sin table", entry);
    case Fault::kSlot:
      return OutOfRange("token or move %s has a slot outside the cache", entry);
    case Fault::kSequence:
      return OutOfRange("token %s is in no sequence of query_starts and token_sequences", entry);
    case Fault::kLength:
      return OutOfRange(
          "token or sequence %s has a length that is negative, too large, or less than its new "
          "tokens",
          entry);
    case Fault::kTableWidth:
      return OutOfRange("token %s is past the end of its page table", entry);
    case Fault::kPage:
      return OutOfRange("token or list entry %s has a page outside the cache", entry);
    case Fault::kRows:
      return OutOfRange("list entry %s has a row count outside its page", entry);
    case Fault::kCounts:
      return OutOfRange("the cumulative counts (ends or move_starts) are out of range at entry %s",
                        entry);
    case Fault::kCollision:
      return InvalidArgument("destination %s is listed twice, or is also a source", entry);
    case Fault::kUnwrittenLayer:
      return Aborted(
          "layer %s was not written for all tokens of the step; call an append for every layer, or "
          "attach with external_writes=True if the engine's own kernels write the pages",
          entry);
    case Fault::kOtherRopeMode:
      return Aborted("layer %s was written by a graph that was captured for another rope_mode",
                     entry);
    case Fault::kUnrotatedKeys:
      return FailedPrecondition(
          "append stored the keys of layer %s as given, after a cached prefix whose keys kvkeep "
          "rotated; admit with rope_mode=\"none\", or use rope_append",
          entry);
    case Fault::kNone:
      break;
  }
  return Internal("error_flag is %d, which is not a valid error code", code);
}

absl::Status TakeDefaultErrorFlag() {
  int32_t* const address = default_error_flag;
  if (address == nullptr) return absl::OkStatus();
  const std::atomic_ref flag(*address);
  if (flag.load(std::memory_order_relaxed) == 0) return absl::OkStatus();
  return AnnotateStatus(ErrorFlagStatus(flag.exchange(0)),
                        "an earlier GPU launch skipped an index");
}

absl::StatusOr<int32_t*> ops::GetDefaultErrorFlag(DeviceId device) {
  if (int32_t* const flag = default_error_flag) return flag;
  const absl::MutexLock lock(&default_error_flag_mutex);
  if (default_error_flag == nullptr) {
    KVKEEP_ASSIGN_OR_RETURN(Device* const gpu, Device::Open(device));
    KVKEEP_ASSIGN_OR_RETURN(DeviceResource allocation, gpu->AllocatePinnedMemory(sizeof(int32_t)));
    // The memory is never freed, because captured graphs keep its address.
    static const auto* const memory = new DeviceResource(std::move(allocation));
    default_error_flag = memory->as<int32_t>();
  }
  return default_error_flag.load();
}

}  // namespace kvkeep
