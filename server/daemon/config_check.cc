#include "server/daemon/config_check.h"

#include "kernels/base/call_with_timeout.h"
#include "kernels/base/status_macros.h"
#include "server/auth/access_files.h"
#include "server/config/configuration.h"
#include "server/daemon/declared_pools.h"
#include "server/peers/peer_network.h"

namespace kvkeep {

absl::Status CheckConfiguration(const CommandLine& command_line) {
  KVKEEP_ASSIGN_OR_RETURN(const Configuration config, Configuration::LoadFile(command_line));
  for (const DeclaredPool& pool : config.declared_pools()) {
    KVKEEP_RETURN_IF_ERROR(CheckDeclaredPool(pool));
  }
  return CallWithTimeout(
      "reading the credentials and certificates", kFileReadTimeout, [options = config.options()] {
        KVKEEP_RETURN_IF_ERROR(PeerNetwork::CheckOptions(options.peers));
        return options.listen.address.empty() ? absl::OkStatus()
                                              : AccessFiles::LoadFiles(options.listen).status();
      });
}

}  // namespace kvkeep
