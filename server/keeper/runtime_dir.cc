#include "server/keeper/runtime_dir.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"
#include "proto/cpp/local_socket.h"

namespace kvkeep {

RuntimeDir::RuntimeDir(const std::string& path)
    : path_(path),
      lock_(path + "/" + kKeeperLockFile),
      keeper_{kKeeperSocket, SOCK_SEQPACKET},
      local_{kLocalSocket, SOCK_SEQPACKET},
      grpc_{kGrpcSocket, SOCK_STREAM} {}

RuntimeDir::~RuntimeDir() {
  UnlinkClientSockets();
  UnlinkSocket(keeper_);
}

absl::StatusOr<std::unique_ptr<RuntimeDir>> RuntimeDir::ClaimDirectory(const std::string& path) {
  KVKEEP_RETURN_IF_ERROR(MakeSocketAddress(path, kKeeperSocket).status());
  std::unique_ptr<RuntimeDir> dir(new RuntimeDir(path));
  KVKEEP_RETURN_IF_ERROR(dir->BindInstanceSocket());
  KVKEEP_RETURN_IF_ERROR(dir->RepairFiles());
  return dir;
}

bool RuntimeDir::IsIntact() const {
  return lock_.IsHeld() && IsLinked(keeper_) && IsLinked(local_) && IsLinked(grpc_);
}

absl::Status RuntimeDir::RepairFiles() {
  KVKEEP_RETURN_IF_ERROR(CreateDirectory());
  const absl::Status lock_status = lock_.AcquireLock();
  if (absl::IsAlreadyExists(lock_status)) return MakeConflictError(lock_status.message());
  KVKEEP_RETURN_IF_ERROR(lock_status);
  const std::array sockets = {&keeper_, &local_, &grpc_};
  for (const Socket* socket : sockets) {
    if (!IsLinked(*socket)) KVKEEP_RETURN_IF_ERROR(CheckNoDaemonRunning(*socket));
  }
  for (Socket* socket : sockets) {
    if (!IsLinked(*socket)) KVKEEP_RETURN_IF_ERROR(CreateListener(*socket));
  }
  return absl::OkStatus();
}

void RuntimeDir::UnlinkClientSockets() const {
  UnlinkSocket(grpc_);
  UnlinkSocket(local_);
}

absl::Status RuntimeDir::BindInstanceSocket() {
  const sockaddr_un address = GetInstanceAddress(path_);
  Fd listener(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0 &&
      listen(listener.get(), SOMAXCONN) == 0) {
    instance_listener_ = std::move(listener);
    return absl::OkStatus();
  }
  // Any user can bind an abstract address, which must not prevent this user's daemon from starting.
  const absl::StatusOr<Fd> holder = DialInstanceSocket(path_);
  if (!holder.ok()) return absl::OkStatus();
  return MakeConflictError(absl::StrCat("pid ", GetPeerCredentials(*holder).pid));
}

absl::Status RuntimeDir::CreateDirectory() const {
  const std::string name = EscapePath(path_);
  std::error_code error;
  if (std::filesystem::create_directories(path_, error)) chmod(path_.c_str(), 0700);
  if (error) return FailedPrecondition("cannot create the directory %s: %s", name, error.message());
  // A user who can write to the directory could replace the sockets.
  struct stat directory = {};
  if (stat(path_.c_str(), &directory) != 0) return MakeErrnoError(name);
  const bool is_world_writable =
      (directory.st_mode & S_IWOTH) != 0 && (directory.st_mode & S_ISVTX) == 0;
  if ((directory.st_uid != geteuid() && directory.st_uid != 0) || is_world_writable) {
    return PermissionDenied(
        "%s is writable by other users (owner %d, mode %o); set KVKEEP_RUNTIME_DIR to a private "
        "directory",
        name, directory.st_uid, directory.st_mode & 07777);
  }
  return absl::OkStatus();
}

std::string RuntimeDir::GetPath(const Socket& socket) const { return path_ + "/" + socket.name; }

bool RuntimeDir::IsLinked(const Socket& socket) const {
  return IsSameFile(GetPath(socket), socket.file);
}

// Detects a daemon that the instance socket and lock file checks do not detect: a daemon in another
// container, or of release 0.2, whose lock file has been removed.
absl::Status RuntimeDir::CheckNoDaemonRunning(const Socket& socket) const {
  const absl::StatusOr<Fd> connection = DialSocket(path_, socket.name, socket.type);
  if (!connection.ok()) return absl::OkStatus();
  const pid_t pid = GetPeerCredentials(*connection).pid;
  // After a keeper is killed, its server holds the client listeners until it exits.
  const bool is_orphaned = pid > 0 && kill(pid, 0) != 0 && errno == ESRCH;
  return is_orphaned ? absl::OkStatus() : MakeConflictError(absl::StrCat("pid ", pid));
}

absl::Status RuntimeDir::CreateListener(Socket& socket) const {
  KVKEEP_ASSIGN_OR_RETURN(const sockaddr_un address, MakeSocketAddress(path_, socket.name));
  const std::string operation = "cannot listen on " + EscapePath(address.sun_path);
  std::remove(address.sun_path);  // Removes the socket of a killed daemon.
  Fd listener(::socket(AF_UNIX, socket.type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  // chmod precedes listen, so no process can connect before the socket's mode is 0600.
  if (!listener.valid() ||
      bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
      chmod(address.sun_path, 0600) != 0 || listen(listener.get(), SOMAXCONN) != 0) {
    return MakeErrnoError(operation);
  }
  Fd file(open(address.sun_path, O_PATH | O_CLOEXEC | O_NOFOLLOW));
  if (!file.valid()) return MakeErrnoError(operation);
  socket.listener = std::move(listener);
  socket.file = std::move(file);
  ++socket.version;
  return absl::OkStatus();
}

void RuntimeDir::UnlinkSocket(const Socket& socket) const {
  if (IsLinked(socket)) unlink(GetPath(socket).c_str());
}

absl::Status RuntimeDir::MakeConflictError(absl::string_view holder) const {
  return AlreadyExists(
      "another kvkeepd (%s) is already running in %s; stop it, or set KVKEEP_RUNTIME_DIR to "
      "another directory",
      holder, EscapePath(path_));
}

}  // namespace kvkeep
