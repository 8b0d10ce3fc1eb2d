#include "proto/cpp/local_socket.h"

#include <fcntl.h>
#include <google/protobuf/message_lite.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "kernels/base/quote.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

constexpr int kMaxPacketBytes = 64 << 10;

// A packet starts with one padding byte, which distinguishes an empty message from end of stream.
struct Packet {
  std::vector<char> bytes = std::vector<char>(kMaxPacketBytes);
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMaxDescriptors * sizeof(int))> control = {};
  iovec data = {bytes.data(), bytes.size()};
  msghdr header = {.msg_iov = &data,
                   .msg_iovlen = 1,
                   .msg_control = control.data(),
                   .msg_controllen = control.size()};
};

absl::Status MakeSocketClosedError() {
  return absl::UnavailableError("the local socket was closed");
}

}  // namespace

// $XDG_RUNTIME_DIR is not used, because it often differs between a user's services and shells.
std::string GetDefaultRuntimeDir() {
  const char* configured_dir = std::getenv("KVKEEP_RUNTIME_DIR");
  if (configured_dir == nullptr || *configured_dir == '\0')
    return absl::StrFormat("/tmp/kvkeep-%d", geteuid());
  std::error_code ignored;
  return std::filesystem::absolute(configured_dir, ignored);
}

absl::StatusOr<sockaddr_un> MakeSocketAddress(const std::string& runtime_dir, const char* name) {
  const std::string path = std::filesystem::path(runtime_dir) / name;
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.size() >= sizeof(address.sun_path)) {
    return InvalidArgument(
        "the socket path %s has %d bytes and Linux allows %d; use a shorter KVKEEP_RUNTIME_DIR",
        EscapePath(path), path.size(), sizeof(address.sun_path) - 1);
  }
  path.copy(address.sun_path, path.size());
  return address;
}

absl::StatusOr<Fd> DialSocket(const std::string& runtime_dir, const char* name, int type) {
  KVKEEP_ASSIGN_OR_RETURN(const sockaddr_un address, MakeSocketAddress(runtime_dir, name));
  const std::string path = EscapePath(address.sun_path);
  Fd fd(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fd.valid()) return MakeErrnoError("socket");
  // A large buffer lets a long prompt be sent in one write. Linux caps `buffer_bytes`.
  const int buffer_bytes = 4 << 20;
  setsockopt(fd.get(), SOL_SOCKET, SO_SNDBUF, &buffer_bytes, sizeof(buffer_bytes));
  if (connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0) {
    fcntl(fd.get(), F_SETFL, type & SOCK_NONBLOCK);
    return fd;
  }
  if (errno == EAGAIN) {
    return Unavailable("the kvkeep daemon at %s accepts no connections: its backlog is full", path);
  }
  if (errno != ENOENT && errno != ECONNREFUSED) return MakeErrnoError("cannot connect to " + path);
  return Unavailable(
      "no kvkeep daemon is running at %s (%s); start kvkeepd, or set KVKEEP_RUNTIME_DIR to its "
      "runtime directory",
      path, std::strerror(errno));
}

sockaddr_un GetInstanceAddress(const std::string& runtime_dir) {
  // Containers can share a network namespace but mount different directories at the same path.
  struct stat mount_namespace = {};
  stat("/proc/self/ns/mnt", &mount_namespace);
  std::error_code ignored;
  std::filesystem::path path = std::filesystem::weakly_canonical(runtime_dir, ignored);
  path = (path.empty() ? std::filesystem::path(runtime_dir) : path) / "";
  uint64_t hash = 0xcbf29ce484222325;  // FNV-1a keeps the socket name stable across releases.
  for (const unsigned char byte : path.string()) hash = (hash ^ byte) * 0x100000001b3;
  sockaddr_un address = {.sun_family = AF_UNIX};
  absl::StrFormat("kvkeep/%d/%d/%x", geteuid(), mount_namespace.st_ino, hash)
      .copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return address;
}

absl::StatusOr<Fd> DialInstanceSocket(const std::string& runtime_dir) {
  const sockaddr_un address = GetInstanceAddress(runtime_dir);
  Fd fd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fd.valid() ||
      connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
      GetPeerCredentials(fd).uid != geteuid()) {
    return NotFound("no keeper of user %d listens on the instance socket of %s", geteuid(),
                    EscapePath(runtime_dir));
  }
  return fd;
}

ucred GetPeerCredentials(const Fd& socket) {
  ucred peer = {.uid = static_cast<uid_t>(-1)};
  socklen_t bytes = sizeof(peer);
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &bytes);
  return peer;
}

absl::StatusOr<Fd> OpenSelfPidFd() {
  Fd process(syscall(SYS_pidfd_open, getpid(), 0));
  if (!process.valid()) return MakeErrnoError("pidfd_open, which requires Linux 5.3");
  return process;
}

absl::Status SendPacket(const Fd& socket, const google::protobuf::MessageLite& message,
                        absl::Span<const int> descriptors) {
  Packet packet;
  if (descriptors.size() > kMaxDescriptors ||
      !message.SerializeToArray(&packet.bytes[1], kMaxPacketBytes - 1)) {
    return Internal(
        "cannot send %d bytes and %d descriptors on the local socket: the limits are %d and %d",
        message.ByteSizeLong(), descriptors.size(), kMaxPacketBytes - 1, kMaxDescriptors);
  }
  packet.data.iov_len = 1 + message.GetCachedSize();
  const size_t descriptor_bytes = descriptors.size() * sizeof(int);
  packet.header.msg_controllen = descriptors.empty() ? 0 : CMSG_SPACE(descriptor_bytes);
  if (cmsghdr* control_header = CMSG_FIRSTHDR(&packet.header)) {
    control_header->cmsg_level = SOL_SOCKET;
    control_header->cmsg_type = SCM_RIGHTS;
    control_header->cmsg_len = CMSG_LEN(descriptor_bytes);
    std::memcpy(CMSG_DATA(control_header), descriptors.data(), descriptor_bytes);
  }
  if (TEMP_FAILURE_RETRY(sendmsg(socket.get(), &packet.header, MSG_NOSIGNAL)) < 0) {
    return errno == EPIPE || errno == ECONNRESET ? MakeSocketClosedError()
                                                 : MakeErrnoError("sendmsg");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Fd>> ReceivePacket(const Fd& socket,
                                              google::protobuf::MessageLite& message) {
  Packet packet;
  const ssize_t bytes = TEMP_FAILURE_RETRY(recvmsg(socket.get(), &packet.header, MSG_CMSG_CLOEXEC));
  if (bytes < 0) return errno == ECONNRESET ? MakeSocketClosedError() : MakeErrnoError("recvmsg");
  std::vector<Fd> descriptors;
  const cmsghdr* control_header = CMSG_FIRSTHDR(&packet.header);
  if (control_header != nullptr && control_header->cmsg_type == SCM_RIGHTS) {
    for (size_t offset = 0; CMSG_LEN(offset) < control_header->cmsg_len; offset += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(control_header) + offset, sizeof(fd));
      descriptors.emplace_back(fd);
    }
  }
  if (bytes == 0) return MakeSocketClosedError();
  if ((packet.header.msg_flags & MSG_TRUNC) != 0 ||
      !message.ParseFromArray(&packet.bytes[1], bytes - 1)) {
    return InvalidArgument("received a malformed packet of %d bytes on the local socket", bytes);
  }
  if ((packet.header.msg_flags & MSG_CTRUNC) != 0) {
    return absl::ResourceExhaustedError("too many open files to receive the daemon's descriptors");
  }
  return descriptors;
}

}  // namespace kvkeep
