#include "server/keeper/state_format.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "absl/time/clock.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"
#include "kvkeep/v1/stored.pb.h"

namespace kvkeep {
namespace {

// Returns whether the child has exited within `timeout`.
bool WaitForChildExit(pid_t pid, absl::Duration timeout, int& status) {
  for (const absl::Time deadline = absl::Now() + timeout; waitpid(pid, &status, WNOHANG) == 0;) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(1));
  }
  return true;
}

absl::StatusOr<v1::StoredFormat> ParseStateFormat(const StoreEntries& entries) {
  v1::StoredFormat format;
  format.set_version(kStateFormat);
  const auto entry = entries.find(kFormatEntry);
  if (entry != entries.end() && !format.ParseFromString(entry->second.value)) {
    return absl::DataLossError(absl::StrFormat(
        "the keeper's entry \"format\" is corrupt: its %d bytes are not a StoredFormat",
        entry->second.value.size()));
  }
  if (SupportsStateFormat(format.version())) return format;
  return FailedPrecondition(
      "the keeper holds state of format %d, and this kvkeepd reads up to %d; run a newer kvkeepd, "
      "or stop the keeper to discard the state",
      format.version(), kStateFormat);
}

}  // namespace

absl::Status CheckBinarySupportsFormat(const std::string& binary, int version) {
  const std::string name = EscapePath(binary);
  std::array<std::string, 3> arguments = {binary, kReadsFormatFlag, std::to_string(version)};
  const std::array<char*, 4> argv = {arguments[0].data(), arguments[1].data(), arguments[2].data()};
  pid_t pid = 0;
  errno = posix_spawn(&pid, argv[0], nullptr, nullptr, argv.data(), environ);
  if (errno != 0) {
    return FailedPrecondition("%s", MakeErrnoError("cannot run " + name).message());
  }
  int status = 0;
  if (!WaitForChildExit(pid, absl::Seconds(10), status)) {
    kill(pid, SIGKILL);
    WaitForChildExit(pid, absl::Seconds(1), status);
  }
  if (WIFEXITED(status) && WEXITSTATUS(status) == kReadsFormatExit) return absl::OkStatus();
  return FailedPrecondition("%s does not read state format %d, so the current server keeps running",
                            name, version);
}

absl::Status CheckStateFormat(const StoreEntries& entries) {
  return ParseStateFormat(entries).status();
}

absl::StatusOr<int32_t> AdoptStateFormat(StoreEntries& entries, Store& store) {
  KVKEEP_ASSIGN_OR_RETURN(v1::StoredFormat format, ParseStateFormat(entries));
  entries.erase(kFormatEntry);
  format.set_starts(format.starts() + 1);
  KVKEEP_RETURN_IF_ERROR(store.PutEntry(kFormatEntry, format.SerializeAsString(), {}));
  return format.starts() - 1;
}

std::string EncodeStateFormat(int32_t start_count) {
  v1::StoredFormat format;
  format.set_version(kStateFormat);
  format.set_starts(start_count);
  return format.SerializeAsString();
}

}  // namespace kvkeep
