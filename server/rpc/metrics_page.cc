#include "server/rpc/metrics_page.h"

#include <prometheus/text_serializer.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "server/peers/peer_network.h"
#include "server/rpc/services.h"

namespace kvkeep {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricType;
using Label = ClientMetric::Label;
using Labels = std::vector<Label>;

class MetricsPageBuilder {
 public:
  // Adds a counter if `name` ends in "_total", and otherwise a gauge.
  void AddMetric(const std::string& name, const char* help, Labels labels, double value) {
    const bool is_counter = name.ends_with("_total");
    ClientMetric& metric = AddSample(
        name, help, is_counter ? MetricType::Counter : MetricType::Gauge, std::move(labels));
    (is_counter ? metric.counter.value : metric.gauge.value) = value;
  }

  void AddMetric(const std::string& name, const char* help, Labels labels,
                 const Histogram& histogram) {
    ClientMetric::Histogram& sample =
        AddSample(name, help, MetricType::Histogram, std::move(labels)).histogram;
    sample.sample_sum = histogram.sum_seconds();
    for (size_t i = 0; i < histogram.counts().size(); ++i) {
      sample.sample_count += histogram.counts()[i];
      sample.bucket.push_back(
          {sample.sample_count, i < histogram.bounds().size() ? histogram.bounds()[i] : HUGE_VAL});
    }
  }

  std::string Serialize() const { return prometheus::TextSerializer().Serialize(families_); }

 private:
  ClientMetric& AddSample(const std::string& name, const char* help, MetricType type,
                          Labels labels) {
    auto family = std::ranges::find(families_, name, &prometheus::MetricFamily::name);
    if (family == families_.end()) family = families_.insert(family, {name, help, type});
    ClientMetric& metric = family->metric.emplace_back();
    metric.label = std::move(labels);
    return metric;
  }

  std::vector<prometheus::MetricFamily> families_;
};

void AddTransferMetrics(const Label& pool, const std::string& path, int64_t inbound_bytes,
                        int64_t outbound_bytes, MetricsPageBuilder& page) {
  for (const auto& [direction, bytes] : {std::pair{"in", inbound_bytes}, {"out", outbound_bytes}}) {
    page.AddMetric("kvkeep_transfer_bytes_total",
                   "Keys and values copied into and out of the pool.",
                   {pool, {"path", path}, {"direction", direction}}, bytes);
  }
}

void AddTierMetrics(const Label& pool, const v1::TierStatus& tier, MetricsPageBuilder& page) {
  const Label name = {"tier", tier.name()};
  for (const auto& [state, pages] :
       {std::pair{"stored", tier.stored()}, {"free", tier.capacity() - tier.stored()}}) {
    page.AddMetric("kvkeep_tier_pages", "A tier's pages by state.", {pool, name, {"state", state}},
                   pages);
  }
  page.AddMetric("kvkeep_tier_backlog_pages", "Pages waiting to be written.", {pool, name},
                 tier.backlog());
  page.AddMetric("kvkeep_tier_missed_pages_total", "Pages evicted before they could be written.",
                 {pool, name}, tier.missed());
  page.AddMetric("kvkeep_tier_failed_pages_total", "Pages that could not be written, or read back.",
                 {pool, name}, tier.failed());
  page.AddMetric("kvkeep_tier_problem", "1 if kvkeep pool describe shows a problem.", {pool, name},
                 !tier.problem().empty());
  AddTransferMetrics(pool, tier.name(), tier.loaded() * tier.page_bytes(),
                     tier.saved() * tier.page_bytes(), page);
}

void AddPoolMetrics(const v1::PoolStatus& status, const PoolMetrics& metrics,
                    MetricsPageBuilder& page) {
  const v1::PoolStats& stats = status.stats();
  const Label pool = {"pool", status.info().name()};
  for (const auto& [state, pages] : {std::pair{"free", stats.free()},
                                     {"held", stats.held()},
                                     {"cached", stats.cached()},
                                     {"quarantined", stats.quarantined()}}) {
    page.AddMetric("kvkeep_pages", "Pages by state.", {pool, {"state", state}}, pages);
  }
  const auto add_pool_metric = [&](const char* name, const char* help, const auto& value) {
    page.AddMetric(name, help, {pool}, value);
  };
  add_pool_metric("kvkeep_page_bytes", "The size of a page in each shard.",
                  status.info().page_bytes());
  add_pool_metric("kvkeep_memory_bytes", "The device memory of each shard.", status.memory_bytes());
  add_pool_metric("kvkeep_resize_pending", "1 while a resize is pending.",
                  status.resize().pending());
  add_pool_metric("kvkeep_event_problems", "Event streams that this server could not start.",
                  std::ranges::count_if(status.events(), [](const auto& stream) {
                    return !stream.problem().empty();
                  }));
  add_pool_metric("kvkeep_sequences", "Live sequences.", stats.sequences());
  add_pool_metric("kvkeep_leased_pages", "Leased pages, counted once for each client.",
                  stats.leased_pages());
  add_pool_metric("kvkeep_workers", "Attached workers.", status.workers_size());
  add_pool_metric("kvkeep_steps_total", "Steps reserved.", stats.steps());
  add_pool_metric("kvkeep_failed_steps_total", "Failed steps reported to clients.",
                  metrics.failed_steps);
  add_pool_metric("kvkeep_step_seconds", "Server latency of Schedule requests that contain a step.",
                  metrics.step_latency);
  add_pool_metric("kvkeep_page_lease_seconds",
                  "Server latency of Schedule requests that contain a page lease operation.",
                  metrics.lease_latency);
  add_pool_metric("kvkeep_queried_tokens_total", "Prompt tokens admitted, or acquired by key.",
                  stats.queried_tokens());
  add_pool_metric("kvkeep_hit_tokens_total", "Prompt tokens found cached.", stats.hit_tokens());
  add_pool_metric("kvkeep_evicted_pages_total", "Cached pages evicted.", stats.evicted_pages());
  for (size_t i = 0; i < metrics.rejections.size(); ++i) {
    page.AddMetric("kvkeep_refusals_total", "Rejected operations.",
                   {pool, {"reason", PoolMetrics::kRejectionReasons[i]}}, metrics.rejections[i]);
  }
  AddTransferMetrics(pool, "rpc", metrics.rpc.inbound, metrics.rpc.outbound, page);
  AddTransferMetrics(pool, "peer", metrics.peer.inbound, metrics.peer.outbound, page);
  for (const v1::TierStatus& tier : status.tiers()) AddTierMetrics(pool, tier, page);
}

void AddPeerMetrics(const PeerNetwork& network, MetricsPageBuilder& page) {
  for (const PeerHealth& peer : network.ListPeerHealth()) {
    page.AddMetric("kvkeep_peer_failures_total", "Fetches that were rejected or interrupted.",
                   {{"peer", peer.name}}, peer.failure_count);
    page.AddMetric("kvkeep_peer_silent", "1 while a peer is skipped because it did not respond.",
                   {{"peer", peer.name}}, peer.is_unreachable);
  }
}

}  // namespace

std::string RenderMetricsPage(const ServiceBackend& backend) {
  MetricsPageBuilder page;
  page.AddMetric("kvkeep_build_info", "The daemon's version.", {{"version", KVKEEP_VERSION}}, 1);
  page.AddMetric("kvkeep_start_time_seconds", "When this server started, in Unix time.", {},
                 absl::ToUnixSeconds(backend.start_time));
  page.AddMetric("kvkeep_restarts_total", "Server restarts.", {}, backend.restart_count);
  page.AddMetric("kvkeep_crashes_total", "Servers that exited unexpectedly.", {},
                 backend.crash_count);
  page.AddMetric("kvkeep_config_problems",
                 "Configuration errors that the server tolerated at startup.", {},
                 backend.config_problems.size());
  page.AddMetric("kvkeep_clients", "Open clients.", {}, backend.clients.CountClients());
  for (const auto& [call, histogram] : backend.metrics.ListCallHistograms()) {
    page.AddMetric(
        "kvkeep_call_seconds", "Time in the handler of a call, or of one message of a stream.",
        {{"code", absl::StatusCodeToString(call.second)}, {"method", std::string(call.first)}},
        *histogram);
  }
  for (const auto& pool : backend.pools.ListPools()) {
    AddPoolMetrics(pool->GetCurrentOrCachedStatus(),
                   *backend.metrics.GetPoolMetrics(pool->info().id()), page);
  }
  if (backend.peers != nullptr) AddPeerMetrics(*backend.peers, page);
  return page.Serialize();
}

}  // namespace kvkeep
