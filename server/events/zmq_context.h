// The process's libzmq context. libzmq aborts the process if it cannot allocate a thread or a
// descriptor for a context, or for an incoming ipc:// connection. This module prevents both aborts.
#pragma once

#include <cstdint>
#include <zmq.hpp>

#include "absl/status/statusor.h"

namespace kvkeep::events {

// The values of ZMQ_AFFINITY. libzmq resolves host names on an I/O thread, so sockets that connect
// do not share a thread with those that listen.
inline constexpr uint64_t kListenerAffinity = 1;
inline constexpr uint64_t kConnectorAffinity = 2;

// Returns the context, which the first call starts. Thread-safe. REQUIRES for the first call: no
// other thread can exhaust the process's descriptors or threads concurrently.
const absl::StatusOr<zmq::context_t*>& GetZmqContext();

}  // namespace kvkeep::events
