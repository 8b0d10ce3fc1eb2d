// Serves one connection to the local socket, on which a client on this host attaches workers and
// creates shared buffers.
#pragma once

#include "kernels/base/fd.h"
#include "server/registry/client_registry.h"
#include "server/registry/pool_registry.h"

namespace kvkeep {

// Serves requests until the connection or its process ends. Returns once the client is closed and
// none of its workers can access a page.
void ServeLocalSession(LocalConnection connection, PoolRegistry& pools, ClientRegistry& clients);

}  // namespace kvkeep
