// Applies the current credentials to the state that was recovered from earlier servers.
#pragma once

#include "server/auth/credentials.h"
#include "server/registry/client_registry.h"
#include "server/registry/pool_registry.h"

namespace kvkeep {

// Closes the clients whose credential was removed or may no longer schedule, and releases the
// sequences and pins outside their credential's pools and scopes. A client that leases pages
// outside them is closed, because its workers may still access those pages. Call it before serving.
void RevokeAccess(const CredentialSet& credentials, PoolRegistry& pools, ClientRegistry& clients);

}  // namespace kvkeep
