#include "client/cli/command_support.h"

#include "absl/strings/str_join.h"

namespace kvkeep::cli {

absl::StatusOr<Client> ConnectToDaemon(const Arguments& arguments) {
  return Client::Connect({.address = arguments.GetText("--address"),
                          .token_file = arguments.GetText("--token-file"),
                          .cert = arguments.GetText("--cert"),
                          .key = arguments.GetText("--key"),
                          .ca = arguments.GetText("--ca")});
}

absl::StatusOr<client::Pool> OpenPool(const Arguments& arguments) {
  KVKEEP_ASSIGN_OR_RETURN(const Client daemon, ConnectToDaemon(arguments));
  return daemon.OpenPool(arguments.GetText("pool"));
}

absl::StatusOr<int64_t> GetListLimit(const Arguments& arguments) {
  return arguments.GetInteger(kLimitFlag.name, 1000, 0, INT32_MAX);
}

absl::Status PrintResult(const Arguments& arguments, const JsonObject& json,
                         const std::string& line) {
  arguments.json() ? json.PrintIndentedJson() : PrintTable({{line}});
  return absl::OkStatus();
}

JsonObject MakePoolJson(const v1::PoolStatus& pool) {
  return JsonObject(pool).FlattenField("info");
}

std::string FormatPoolSize(const v1::PoolStatus& pool) {
  const std::string size = FormatSize((pool.stats().capacity() + 1) * pool.info().page_bytes());
  const int shard_count = pool.info().devices_size();
  return shard_count == 1 ? size : StrCat(shard_count, " x ", size);
}

std::string DescribePendingResize(const v1::ResizeStatus& resize) {
  std::vector<std::string> reasons;
  if (resize.pending_pages() > 0) {
    reasons.push_back(
        FormatCount(resize.pending_pages(), "page") +
        " in use beyond the new size, until their sequences, steps, leases or pins end");
  }
  if (resize.pending_workers() > 0) {
    reasons.push_back(FormatCount(resize.pending_workers(), "worker") + " to map or unmap memory");
  }
  if (!resize.problem().empty()) reasons.push_back("a retry, because " + resize.problem());
  return reasons.empty() ? "the daemon to move pages and memory" : absl::StrJoin(reasons, ", and ");
}

}  // namespace kvkeep::cli
