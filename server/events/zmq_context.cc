#include "server/events/zmq_context.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <latch>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/time/clock.h"
#include "kernels/base/fd.h"
#include "kernels/base/status_macros.h"
#include "kernels/base/thread.h"
#include "server/keeper/descriptor_reserve.h"

// libzmq has no limit on connections, and aborts if accept fails with EMFILE on an ipc:// socket.
// This definition overrides libc's accept4, so that libzmq's threads reject a subscriber that would
// use a reserved descriptor. On other threads, accept4 only makes the system call.
extern "C" [[gnu::visibility("default")]] int accept4(  // NOLINT(readability-*): libc's signature
    int listener, sockaddr* address, socklen_t* address_bytes, int flags) {
  std::array<char, 16> thread_name = {};
  prctl(PR_GET_NAME, thread_name.data());
  const int fd = static_cast<int>(syscall(SYS_accept4, listener, address, address_bytes, flags));
  if (!std::string_view(thread_name.data()).starts_with("ZMQbg")) return fd;
  if (fd >= 0) {
    if (kvkeep::CountFreeDescriptors(kvkeep::kReconnectReserve) == kvkeep::kReconnectReserve) {
      return fd;
    }
    close(fd);
  } else if (errno == EMFILE || errno == ENOBUFS || errno == ENOMEM) {
    absl::SleepFor(absl::Milliseconds(10));  // Avoids a busy loop on the readable listener.
  } else {
    return fd;
  }
  errno = ECONNABORTED;
  return -1;
}

namespace kvkeep::events {
namespace {

constexpr int kIoThreadCount = 2;
constexpr int kMaxZmqSockets = 16384;

// Checks that the descriptors and threads that a context needs are available.
absl::Status CheckContextResources() {
  constexpr size_t kDescriptorCount = 16;
  constexpr size_t kThreadCount = kIoThreadCount + 1;
  std::array<Fd, kDescriptorCount> descriptors;
  for (Fd& descriptor : descriptors) {
    descriptor = Fd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (!descriptor.valid()) return absl::ErrnoToStatus(errno, "cannot start libzmq");
  }
  absl::Status status;
  std::latch all_started(1);
  std::vector<std::thread> threads;
  while (status.ok() && threads.size() < kThreadCount) {
    absl::StatusOr<std::thread> thread = StartThread([&] { all_started.wait(); });
    status = thread.status();
    if (thread.ok()) threads.push_back(*std::move(thread));
  }
  all_started.count_down();
  for (std::thread& thread : threads) thread.join();
  return status;
}

absl::StatusOr<zmq::context_t*> StartZmqContext() {
  KVKEEP_RETURN_IF_ERROR(CheckContextResources());
  try {
    auto context = std::make_unique<zmq::context_t>(kIoThreadCount, kMaxZmqSockets);
    const zmq::socket_t first_socket(*context, zmq::socket_type::pair);  // Starts the threads.
    return context.release();
  } catch (const zmq::error_t& error) {
    return ResourceExhausted("cannot start libzmq: %s", error.what());
  }
}

}  // namespace

const absl::StatusOr<zmq::context_t*>& GetZmqContext() {
  static const auto& context = *new absl::StatusOr<zmq::context_t*>(StartZmqContext());
  return context;
}

}  // namespace kvkeep::events
