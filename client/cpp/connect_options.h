// The options of Client::Connect.
#pragma once

#include <string>

#include "absl/time/time.h"

namespace kvkeep::client {

// At most one of `runtime_dir` and `address` may be set. If neither is, the client uses
// $KVKEEP_ADDRESS, then $KVKEEP_RUNTIME_DIR, then /tmp/kvkeep-UID.
struct ConnectOptions {
  // The directory that contains the daemon's Unix sockets.
  std::string runtime_dir;
  // The HOST:PORT of the daemon's TCP listener. A TCP client can schedule, but cannot create
  // workers or buffers, or launch kernels.
  std::string address;

  // The bearer token for TCP, or the file that contains it. If `token`, `token_file` and `cert` are
  // all empty, they and `key` default to $KVKEEP_TOKEN, $KVKEEP_TOKEN_FILE, $KVKEEP_CERT and
  // $KVKEEP_KEY.
  std::string token;
  std::string token_file;
  // The PEM files of the client certificate and its private key.
  std::string cert;
  std::string key;
  // The PEM file of the CA that signed the daemon's certificate. Defaults to $KVKEEP_CA, then to
  // the system's CAs. TLS is used unless the host is a loopback address and neither `ca` nor `cert`
  // is set.
  std::string ca;
  // The time without a heartbeat after which the daemon closes a TCP client. The minimum is 500 ms.
  absl::Duration lease = absl::Seconds(5);

  // A call that receives no response within `timeout` fails with kDeadlineExceeded. The timeout is
  // ten times longer for Pool::Sync, Pool::Receive, and creating, resizing or deleting a pool.
  // Step::Wait and Sequence::Read add their own timeout, and reads and writes restart the timeout
  // after each message. An InterruptScope can end a call sooner.
  absl::Duration timeout = absl::Seconds(60);
};

}  // namespace kvkeep::client
