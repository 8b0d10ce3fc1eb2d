// `kvkeep pool resize`, which sets an elastic pool's capacity and waits for the resize to finish.
#include "absl/time/clock.h"
#include "client/cli/command_support.h"

namespace kvkeep::cli {
namespace {

absl::Status ConfirmEviction(const Client& daemon, const client::Pool& pool,
                             const std::string& size, int64_t pages) {
  if (!size.empty()) {
    KVKEEP_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, daemon.Status());
    KVKEEP_ASSIGN_OR_RETURN(const int64_t bytes, ParseSize(size, status.devices(0).total_bytes()));
    pages = bytes / pool.info().page_bytes() - 1;
  }
  KVKEEP_ASSIGN_OR_RETURN(const v1::PoolStatus pool_status, pool.Describe());
  const v1::PoolStats& stats = pool_status.stats();
  const int64_t evicted_page_count =
      std::min(stats.cached(), stats.capacity() - stats.free() - pages);
  return ConfirmAction(
      evicted_page_count <= 0 || !pool.info().elastic(),
      StrFormat("evict %s from pool %s", FormatCount(evicted_page_count, "cached page"),
                pool.info().name()));
}

absl::Status ResizePool(const Arguments& arguments) {
  const std::string name = arguments.GetText("pool");
  const std::string size = arguments.GetText("--size");
  KVKEEP_ASSIGN_OR_RETURN(const int64_t pages, arguments.GetInteger("--pages", 0, 1, INT32_MAX));
  KVKEEP_ASSIGN_OR_RETURN(const absl::Duration timeout,
                          arguments.GetDuration("--timeout", absl::Minutes(5)));
  if (size.empty() == (pages == 0))
    return InvalidArgument("specify exactly one of --size and --pages");
  KVKEEP_ASSIGN_OR_RETURN(const Client daemon, ConnectToDaemon(arguments));
  KVKEEP_ASSIGN_OR_RETURN(const client::Pool pool, daemon.OpenPool(name));
  if (!arguments.HasOption("--yes")) {
    KVKEEP_RETURN_IF_ERROR(ConfirmEviction(daemon, pool, size, pages));
  }

  v1::PoolStatus status;
  const auto describe_progress = [&] {
    return StrFormat("has %d pages with a target of %d, and waits for %s",
                     status.stats().capacity(), status.resize().target_pages(),
                     DescribePendingResize(status.resize()));
  };
  {
    ProgressIndicator progress("Resizing pool " + name);
    KVKEEP_ASSIGN_OR_RETURN(status, pool.Resize(size, pages));
    const int64_t target = status.resize().target_pages();
    for (const absl::Time start = absl::Now();
         status.resize().pending() && !arguments.HasOption("--no-wait");) {
      const absl::Duration elapsed = absl::Now() - start;
      if (elapsed >= timeout) {
        return DeadlineExceeded("pool %s %s; the resize continues", name, describe_progress());
      }
      progress.SetMessage(StrCat("Pool ", name, " ", describe_progress()));
      absl::SleepFor(std::clamp(elapsed / 8, absl::Milliseconds(1), absl::Milliseconds(100)));
      KVKEEP_ASSIGN_OR_RETURN(status, pool.Describe());
      if (status.resize().target_pages() != target) {
        return Aborted("another client has resized pool %s to %d pages", name,
                       status.resize().target_pages());
      }
    }
  }
  return PrintResult(arguments, MakePoolJson(status),
                     status.resize().pending()
                         ? StrFormat("Pool %s %s.", name, describe_progress())
                         : StrFormat("Resized pool %s: %d pages, %s.", name,
                                     status.stats().capacity(), FormatPoolSize(status)));
}

}  // namespace

Command MakeResizePoolCommand() {
  return {
      "resize",
      "Grow or shrink a pool that was created with --max-size",
      "kvkeep pool resize llama --size 20GiB\n"
      "kvkeep pool resize llama --size 10% --no-wait",
      {kPoolOperand,
       {"--size", "SIZE", "New page memory of each shard, as in `pool create`"},
       {"--pages", "N", "New number of pages, instead of --size"},
       {"--timeout", "TIME", "Maximum time to wait (default: 5m). The resize continues afterwards"},
       {"--no-wait", "", "Start the resize, and do not wait for it"},
       kYesFlag},
      ResizePool};
}

}  // namespace kvkeep::cli
