// Polls the daemon's gRPC sockets and serves the Schedule streams. A request takes this path:
//
//   ScheduleStream::HandleRequest            parses it and chooses the thread; holds no lock
//   SchedulerService::HandleScheduleRequest  finds the client and the pool, and authorizes the
//                                            operations; holds no lock while it calls the pool
//   OperationExecutor::ExecuteRequest        executes each operation under the pool's `state_mutex`
//
// Waking a thread costs about as much as scheduling a decode step, so the polling thread executes
// each request itself, and is replaced if the request is slow (see PollingThreadPool). gRPC rotates
// its sockets among all polling threads, with a wakeup each time, so this optimization requires
// that the server has no other polled queue and no service that uses the callback API.
#pragma once

#include <functional>

#include "server/rpc/scheduler_service.h"

namespace kvkeep {

// Serves `queue`, which belongs to the running server and must never shut down. The polling thread
// calls `on_probe` for each event with a null tag.
[[noreturn]] void ServeScheduleStreams(SchedulerService& service,
                                       grpc::ServerCompletionQueue& queue,
                                       const std::function<void()>& on_probe);

}  // namespace kvkeep
