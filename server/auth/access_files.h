// The credentials file and the TLS files of the TCP listener.
#pragma once

#include <string>

#include "kvkeep/v1/stored.pb.h"
#include "server/auth/credentials.h"

namespace kvkeep {

// The TCP listener's settings. All fields except `address` are file paths.
struct ListenOptions {
  std::string address;  // HOST:PORT, or empty to disable the listener.
  std::string credentials;
  std::string tls_cert;
  std::string tls_key;
  std::string client_ca;
};

struct AccessFiles {
  // Reads and validates the files of `options`. An error names the missing or invalid flag.
  static absl::StatusOr<AccessFiles> LoadFiles(const ListenOptions& options);

  bool has_tls() const { return !contents.certificate().empty(); }

  v1::StoredAccessFiles contents;
  CredentialSet credentials;
};

}  // namespace kvkeep
