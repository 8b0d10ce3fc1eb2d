// The addresses of the daemon's Unix sockets, and packets that carry file descriptors.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/base/fd.h"

namespace google::protobuf {
class MessageLite;
}

namespace kvkeep {

inline constexpr char kGrpcSocket[] = "grpc.sock";
inline constexpr char kLocalSocket[] = "local.sock";
inline constexpr char kKeeperSocket[] = "keeper.sock";
// The keeper and the server each hold a record lock on one of these files, so F_GETLK reports
// their pids.
inline constexpr char kKeeperLockFile[] = "lock";
inline constexpr char kServerLockFile[] = "server.lock";
inline constexpr int kMaxMessageBytes = 64 << 20;  // The limit for one gRPC message.
inline constexpr int kMaxDescriptors = 253;        // Linux's limit for one packet.

// Returns the absolute path of $KVKEEP_RUNTIME_DIR, or /tmp/kvkeep-UID if that is unset.
std::string GetDefaultRuntimeDir();

// Returns the address of socket `name`, or kInvalidArgument if its path is too long.
absl::StatusOr<sockaddr_un> MakeSocketAddress(const std::string& runtime_dir, const char* name);

// Connects to socket `name` without blocking. Returns kUnavailable if no process listens on it, or
// if the listener's backlog is full.
absl::StatusOr<Fd> DialSocket(const std::string& runtime_dir, const char* name, int type);

// Returns the address of the keeper's instance socket. It is in the abstract namespace, so removing
// `runtime_dir` does not release it. The keeper closes each connection to show that it is alive.
sockaddr_un GetInstanceAddress(const std::string& runtime_dir);
// Connects to the instance socket. Returns kNotFound unless a process of this user, in this
// process's namespaces, listens on it.
absl::StatusOr<Fd> DialInstanceSocket(const std::string& runtime_dir);

// Returns the peer's credentials. The pid is 0 if the peer's PID namespace is not visible.
ucred GetPeerCredentials(const Fd& socket);

// Returns a descriptor that becomes readable when this process exits.
absl::StatusOr<Fd> OpenSelfPidFd();

// SendPacket and ReceivePacket transfer one message with its descriptors. They return kUnavailable
// if the peer has closed the socket.
absl::Status SendPacket(const Fd& socket, const google::protobuf::MessageLite& message,
                        absl::Span<const int> descriptors = {});
absl::StatusOr<std::vector<Fd>> ReceivePacket(const Fd& socket,
                                              google::protobuf::MessageLite& message);

}  // namespace kvkeep
