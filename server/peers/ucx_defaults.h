// The daemon's settings for UCX, which reads them from the environment when it is loaded.
#pragma once

#include <cstdlib>
#include <utility>

namespace kvkeep {

// Sets environment variables, and does not load UCX. REQUIRES: no other thread is running.
inline void SetUcxDefaults() {
  // Variables that are already set take precedence.
  for (const auto& [name, value] : {
           std::pair{"UCX_HANDLE_ERRORS", "none"},  // The keeper handles crashes.
           {"UCX_DEBUG_SIGNO", "0"},                // Disables the debug signal, SIGHUP by default.
           {"UCX_LOG_FILE", "stderr"},
           {"UCX_WARN_UNUSED_ENV_VARS", "n"},
           {"UCX_TCP_CONN_NB", "y"},  // A blocking connect() can take minutes.
       }) {
    setenv(name, value, /*replace=*/0);
  }
  // With error handling enabled, the TCP transport sends all data in segments of
  // UCX_TCP_TX_SEG_SIZE. UCX does not negotiate the segment size and aborts on a larger segment, so
  // the size is a constant of the peer protocol.
  for (const char* name : {"UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE"}) {
    setenv(name, "512K", /*replace=*/1);
  }
}

}  // namespace kvkeep
