// `kvkeep top`. Each frame shows the difference between two samples of the daemon's counters.
#include <poll.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include <numeric>

#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "client/cli/command_support.h"

namespace kvkeep::cli {
namespace {

constexpr int kMaxListedClients = 20;

struct Sample {
  v1::GetStatusResponse status;
  v1::GetActivityResponse activity;
  v1::ListClientsResponse clients;
  absl::Time time;
};

absl::StatusOr<Sample> TakeSample(const Client& daemon) {
  Sample sample;
  v1::ListClientsRequest request;
  request.set_limit(kMaxListedClients);
  KVKEEP_ASSIGN_OR_RETURN(sample.status, daemon.Status());
  KVKEEP_ASSIGN_OR_RETURN(sample.clients, daemon.ListClients(request));
  KVKEEP_ASSIGN_OR_RETURN(sample.activity, daemon.GetActivity());
  sample.time = absl::Now();
  return sample;
}

// The change in one pool's counters between two samples.
class PoolDelta {
 public:
  PoolDelta(const v1::PoolActivity& pool, const Sample& before, const Sample& now)
      : now_(pool),
        bounds_(now.activity.step_bounds_seconds()),
        seconds_(absl::ToDoubleSeconds(now.time - before.time)),
        counts_(pool.step_counts().begin(), pool.step_counts().end()) {
    for (const v1::PoolActivity& old : before.activity.pools()) {
      if (old.pool().info().id() != pool.pool().info().id()) continue;
      before_ = old.pool().stats();
      // The rejection and step counters are reset when the server restarts.
      if (before.status.restarts() != now.status.restarts()) break;
      previous_rejection_count_ = old.refusals();
      for (int i = 0; i < std::min(old.step_counts_size(), pool.step_counts_size()); ++i) {
        counts_[i] -= old.step_counts(i);
      }
    }
  }

  using Counter = int64_t (v1::PoolStats::*)() const;
  double GetIncrease(Counter counter) const {
    return (now_.pool().stats().*counter)() - (before_.*counter)();
  }
  double GetRate(Counter counter) const { return DivideByInterval(GetIncrease(counter)); }
  double GetRejectionRate() const {
    return DivideByInterval(now_.refusals() - previous_rejection_count_);
  }

  // Interpolates within a histogram bucket, as Prometheus does. Returns nullopt if no step ran.
  std::optional<double> GetStepLatencyQuantile(double quantile) const {
    double rank = quantile * std::accumulate(counts_.begin(), counts_.end(), 0.0);
    if (rank <= 0) return std::nullopt;
    double low = 0;
    for (int i = 0; i < bounds_.size(); rank -= counts_[i], low = bounds_[i++]) {
      if (rank <= counts_[i]) return low + (bounds_[i] - low) * rank / counts_[i];
    }
    return low;
  }

 private:
  double DivideByInterval(double count) const { return seconds_ > 0 ? count / seconds_ : 0; }

  const v1::PoolActivity& now_;
  const google::protobuf::RepeatedField<double>& bounds_;
  double seconds_;
  std::vector<int64_t> counts_;
  v1::PoolStats before_;
  int64_t previous_rejection_count_ = 0;
};

using Stats = v1::PoolStats;

std::string FormatJsonFrame(const Sample& before, const Sample& now) {
  std::vector<JsonObject> pools;
  for (const v1::PoolActivity& pool : now.activity.pools()) {
    const PoolDelta delta(pool, before, now);
    const double queried = delta.GetIncrease(&Stats::queried_tokens);
    pools.push_back(
        JsonObject(pool.pool().stats())
            .SetField("name", pool.pool().info().name())
            .SetField("workers", pool.pool().workers_size())
            .SetField("hit_rate",
                      queried > 0 ? std::optional(delta.GetIncrease(&Stats::hit_tokens) / queried)
                                  : std::nullopt)
            .SetField("steps_per_second", delta.GetRate(&Stats::steps))
            .SetField("step_p50_seconds", delta.GetStepLatencyQuantile(0.5))
            .SetField("step_p99_seconds", delta.GetStepLatencyQuantile(0.99))
            .SetField("evicted_pages_per_second", delta.GetRate(&Stats::evicted_pages))
            .SetField("refusals_per_second", delta.GetRejectionRate()));
  }
  const std::vector<JsonObject> clients(now.clients.clients().begin(), now.clients.clients().end());
  return JsonObject()
             .SetField("time", absl::FormatTime(now.time, absl::UTCTimeZone()))
             .SetField("seconds", absl::ToDoubleSeconds(now.time - before.time))
             .SetField("pools", pools)
             .SetField("clients", clients)
             .ToJsonLine() +
         "\n";
}

// Returns the size of the terminal on standard output, or zeros if there is none.
winsize GetTerminalSize() {
  winsize size = {};
  ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
  return size;
}

std::string FormatTextFrame(const Sample& before, const Sample& now) {
  const v1::GetStatusResponse& status = now.status;
  Table header = {{StrFormat("kvkeepd %s at %s, up %s, %s, %s", status.version(),
                             absl::FormatTime("%H:%M:%S", now.time, absl::LocalTimeZone()),
                             FormatShortDuration(absl::Seconds(status.uptime_seconds())),
                             FormatCount(status.restarts(), "restart"),
                             FormatCount(now.clients.total(), "client"))}};
  for (const v1::DeviceStatus& device : status.devices()) {
    header.push_back(
        {StrFormat("%s has %s free of %s", device.name(), FormatSize(device.free_bytes()),
                   FormatSize(device.total_bytes()))});
  }
  Table pools = {{"POOL", "SIZE", "HELD", "CACHED", "SEQS", "LEASED", "HIT", "HIT-EVER", "STEPS/S",
                  "P50", "P99", "EVICT/S", "REFUSE/S"}};
  Table tiers = {{"POOL", "TIER", "SIZE", "USED", "BACKLOG"}};
  for (const v1::PoolActivity& pool : now.activity.pools()) {
    const PoolDelta delta(pool, before, now);
    const Stats& stats = pool.pool().stats();
    const std::string& name = pool.pool().info().name();
    const auto format_latency = [&](double quantile) {
      const std::optional<double> seconds = delta.GetStepLatencyQuantile(quantile);
      return seconds ? FormatShortDuration(absl::Seconds(*seconds)) : "-";
    };
    pools.push_back({name, FormatPoolSize(pool.pool()),
                     FormatPercent(stats.held() + stats.quarantined(), stats.capacity()),
                     FormatPercent(stats.cached(), stats.capacity()), StrCat(stats.sequences()),
                     StrCat(stats.leased_pages()),
                     FormatPercent(delta.GetIncrease(&Stats::hit_tokens),
                                   delta.GetIncrease(&Stats::queried_tokens)),
                     FormatPercent(stats.hit_tokens(), stats.queried_tokens()),
                     StrFormat("%.0f", delta.GetRate(&Stats::steps)), format_latency(0.5),
                     format_latency(0.99), StrFormat("%.0f", delta.GetRate(&Stats::evicted_pages)),
                     StrFormat("%.0f", delta.GetRejectionRate())});
    for (const v1::TierStatus& tier : pool.pool().tiers()) {
      tiers.push_back({name, tier.name(), FormatSize(tier.capacity() * tier.page_bytes()),
                       FormatPercent(tier.stored(), tier.capacity()), StrCat(tier.backlog())});
    }
  }
  const size_t columns = GetTerminalSize().ws_col;
  const auto format = [&](const Table& table) {
    return columns == 0 ? FormatTable(table) : FormatTableToWidth(table, columns);
  };
  return StrCat(format(header), "\n", format(pools), tiers.size() > 1 ? "\n" + format(tiers) : "",
                "\n", format(MakeClientTable(now.clients)));
}

// Switches the terminal to the alternate screen, and restores the terminal's state on destruction.
class AlternateScreen {
 public:
  AlternateScreen() : has_keyboard_(tcgetattr(STDIN_FILENO, &saved_attributes_) == 0) {
    termios raw = saved_attributes_;
    raw.c_lflag &= ~(ICANON | ECHO);
    if (has_keyboard_) tcsetattr(STDIN_FILENO, TCSANOW, &raw);
    std::fputs("\033[?1049h\033[?7l", stdout);  // Uses the alternate screen, without wrapping.
  }
  AlternateScreen(const AlternateScreen&) = delete;
  ~AlternateScreen() {
    std::fputs("\033[?7h\033[?1049l", stdout);
    if (has_keyboard_) tcsetattr(STDIN_FILENO, TCSANOW, &saved_attributes_);
  }

  int keyboard_fd() const { return has_keyboard_ ? STDIN_FILENO : -1; }

  static void DrawFrame(const std::string& frame) {
    const winsize size = GetTerminalSize();
    int rows = size.ws_row > 1 ? size.ws_row : 50;
    std::string text = "\033[H";
    for (const absl::string_view line : absl::StrSplit(frame, '\n')) {
      if (--rows > 0) absl::StrAppend(&text, "\033[K", line, "\n");
    }
    absl::PrintF("%s\033[Jq quits", text);
  }

 private:
  termios saved_attributes_ = {};
  bool has_keyboard_;
};

// Returns false if the user quits before `until`. Polls IsInterrupted, because a signal may be
// delivered to another thread.
bool WaitForNextFrame(absl::Time until, int keyboard_fd) {
  while (!IsInterrupted() && absl::Now() < until) {
    pollfd poll_entry = {keyboard_fd, POLLIN};
    const int64_t milliseconds = absl::ToInt64Milliseconds(until - absl::Now()) + 1;
    char key = 0;
    if (poll(&poll_entry, 1, std::clamp<int64_t>(milliseconds, 0, 100)) > 0 &&
        (read(keyboard_fd, &key, 1) != 1 || key == 'q' || key == 'Q')) {
      return false;
    }
  }
  return !IsInterrupted();
}

absl::Status RunTop(const Arguments& arguments) {
  const bool is_interactive =
      isatty(STDOUT_FILENO) && !arguments.json() && !arguments.HasOption("--count");
  KVKEEP_ASSIGN_OR_RETURN(const int64_t count,
                          arguments.GetInteger("--count", is_interactive ? 0 : 1, 0, INT32_MAX));
  KVKEEP_ASSIGN_OR_RETURN(const absl::Duration interval,
                          arguments.GetDuration("--interval", absl::Seconds(1)));
  if (interval < absl::Milliseconds(10))
    return InvalidArgument("--interval must be at least 10ms, not %s",
                           absl::FormatDuration(interval));
  KVKEEP_ASSIGN_OR_RETURN(const Client daemon, ConnectToDaemon(arguments));
  KVKEEP_ASSIGN_OR_RETURN(Sample before, TakeSample(daemon));
  InstallInterruptHandlers();
  const client::InterruptScope scope(MakeInterruptCheck());
  std::optional<AlternateScreen> screen;
  if (is_interactive) screen.emplace().DrawFrame(FormatTextFrame(before, before));
  for (int64_t frame = 0; count == 0 || frame < count; ++frame) {
    if (std::fflush(stdout) != 0 ||
        !WaitForNextFrame(before.time + interval, is_interactive ? screen->keyboard_fd() : -1))
      break;
    absl::StatusOr<Sample> sample = TakeSample(daemon);
    if (scope.interrupted()) break;
    KVKEEP_ASSIGN_OR_RETURN(Sample now, std::move(sample));
    if (is_interactive) {
      AlternateScreen::DrawFrame(FormatTextFrame(before, now));
    } else if (arguments.json()) {
      absl::PrintF("%s", FormatJsonFrame(before, now));
    } else {
      absl::PrintF("%s%s", frame > 0 ? "\n" : "", FormatTextFrame(before, now));
    }
    before = std::move(now);
  }
  return absl::OkStatus();
}

}  // namespace

Command MakeTopCommand() {
  return {
      "top",
      "Watch pools, hit rates, step latency and clients",
      "kvkeep top\n"
      "kvkeep top --json --count 0 --interval 10s >> activity.jsonl",
      {{"--interval", "TIME", "Time between frames (default: 1s)"},
       {"--count", "N", "Number of frames, or 0 for no limit (default: 1 unless on a terminal)"}},
      RunTop};
}

}  // namespace kvkeep::cli
