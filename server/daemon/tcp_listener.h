// The TCP listener. The keeper holds its socket, so across a server restart the port stays the same
// and new connections wait in the backlog.
#pragma once

#include <optional>
#include <string>

#include "server/auth/access_files.h"
#include "server/keeper/store.h"

namespace kvkeep {

struct TcpListener {
  // Returns nullopt without --listen. Reuses the previous server's socket if the address is the
  // same. If the access files fail to load, it uses the previous server's copy of them, so that an
  // incomplete edit cannot block a crash recovery.
  static absl::StatusOr<std::optional<TcpListener>> Open(const ListenOptions& options,
                                                         StoreEntries& entries, Store& store);

  Fd socket;
  std::string address;  // HOST:PORT, with the port that was bound.
  AccessFiles files;
};

}  // namespace kvkeep
