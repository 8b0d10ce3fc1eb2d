// A running daemon's runtime directory: its lock file, and its listening sockets, which only its
// user can open. gRPC is given accepted connections, because it would replace another daemon's
// socket if it bound the path itself.
#pragma once

#include <array>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/base/fd.h"
#include "server/keeper/lock_file.h"

namespace kvkeep {

class RuntimeDir {
 public:
  // Creates the directory if necessary. Fails without side effects if another daemon is using it,
  // even if that daemon's files have just been removed.
  static absl::StatusOr<std::unique_ptr<RuntimeDir>> ClaimDirectory(const std::string& path);
  ~RuntimeDir();

  // Returns whether the lock file and the sockets are still at their paths.
  bool IsIntact() const;
  // Recreates the missing files. A recreated socket has a new listener.
  absl::Status RepairFiles();
  // Unlinks the client sockets, so that clients can no longer connect. Servers can still connect.
  void UnlinkClientSockets() const;

  const std::string& path() const { return path_; }
  const Fd& grpc_listener() const { return grpc_.listener; }
  const Fd& local_listener() const { return local_.listener; }
  const Fd& keeper_listener() const { return keeper_.listener; }
  // An O_PATH descriptor, through which a server can connect even after the file is removed.
  const Fd& keeper_socket_file() const { return keeper_.file; }
  // The listener at GetInstanceAddress. It is invalid if another user has bound that address.
  const Fd& instance_listener() const { return instance_listener_; }
  // Returns a counter that increases whenever a client listener is created.
  int client_listener_version() const { return grpc_.version + local_.version; }

 private:
  struct Socket {
    const char* name;
    int type;
    Fd listener;
    Fd file;
    int version = 0;
  };

  explicit RuntimeDir(const std::string& path);

  absl::Status BindInstanceSocket();
  absl::Status CreateDirectory() const;
  std::string GetPath(const Socket& socket) const;
  bool IsLinked(const Socket& socket) const;
  absl::Status CheckNoDaemonRunning(const Socket& socket) const;
  absl::Status CreateListener(Socket& socket) const;
  void UnlinkSocket(const Socket& socket) const;
  absl::Status MakeConflictError(absl::string_view holder) const;

  std::string path_;
  Fd instance_listener_;
  LockFile lock_;
  Socket keeper_;
  Socket local_;
  Socket grpc_;
};

}  // namespace kvkeep
