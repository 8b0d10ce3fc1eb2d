// Renders the body of /metrics. Pool names are the only label values that a client chooses.
#pragma once

#include <string>

namespace kvkeep {

struct ServiceBackend;

// Returns the metrics in Prometheus's text format. It takes constant time for each pool, and uses
// the cached status of a pool whose lock is unavailable.
std::string RenderMetricsPage(const ServiceBackend& backend);

}  // namespace kvkeep
