#include "server/keeper/systemd_notify.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>
#include <cstdlib>
#include <string_view>

#include "kernels/base/fd.h"
#include "kernels/base/status_macros.h"
#include "server/base/log.h"

namespace kvkeep {
namespace {

absl::Status SendNotification(std::string_view path, const std::string& state) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.size() > sizeof(address.sun_path)) {
    return InvalidArgument("the socket path has %d bytes; the limit is %d", path.size(),
                           sizeof(address.sun_path));
  }
  path.copy(address.sun_path, path.size());
  if (path.starts_with('@')) address.sun_path[0] = '\0';  // An abstract socket.
  const Fd sender(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const timeval timeout = {.tv_sec = 5};
  if (!sender.valid() ||
      setsockopt(sender.get(), SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout)) != 0 ||
      sendto(sender.get(), state.data(), state.size(), MSG_NOSIGNAL,
             reinterpret_cast<const sockaddr*>(&address),
             offsetof(sockaddr_un, sun_path) + path.size()) < 0) {
    return MakeErrnoError("cannot send the notification");
  }
  return absl::OkStatus();
}

}  // namespace

void NotifySystemd(const std::string& state) {
  const char* const path = std::getenv("NOTIFY_SOCKET");
  if (path == nullptr || *path == '\0') return;
  if (const absl::Status status = SendNotification(path, state); !status.ok()) {
    LogWarning("NOTIFY_SOCKET: %s", status.message());
  }
}

}  // namespace kvkeep
