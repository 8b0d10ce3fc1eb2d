// Reports the daemon's state to systemd, with the protocol of sd_notify(3).
#pragma once

#include <string>

namespace kvkeep {

// Sends `state`, which has lines such as READY=1, and logs a failure. It does nothing if
// $NOTIFY_SOCKET is unset.
void NotifySystemd(const std::string& state);

}  // namespace kvkeep
