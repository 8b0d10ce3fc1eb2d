#include "server/config/settings.h"

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "kernels/base/quote.h"
#include "proto/cpp/tcp_access.h"

namespace kvkeep {
namespace {

using Text = const std::string&;

absl::Status SetString(Text text, std::string& field) {
  field = text;
  return absl::OkStatus();
}

absl::Status SetAddress(Text text, std::string& field) {
  if (absl::EqualsIgnoreCase(text, "off")) return absl::OkStatus();
  KVKEEP_RETURN_IF_ERROR(ParseHostPort(text).status());
  return SetString(text, field);
}

template <typename Number>
absl::Status SetNumber(Text text, bool (*parse)(absl::string_view, Number*), Number& field) {
  if (parse(text, &field)) return absl::OkStatus();
  return InvalidArgument("%s is not a %snumber", Quote(text),
                         std::is_integral_v<Number> ? "whole " : "");
}

absl::Status AddPeer(Text text, ServerOptions& options) {
  return SetString(text, options.peers.peers.emplace_back());
}

absl::Status SetPeerTransport(Text text, ServerOptions& options) {
  if (text != "grpc" && text != "ucx") {
    return InvalidArgument("%s is neither grpc nor ucx", Quote(text));
  }
  options.peers.transport = text == "ucx" ? PeerTransport::kUcx : PeerTransport::kGrpc;
  return absl::OkStatus();
}

absl::Status AddDevice(Text text, ServerOptions& options) {
  KVKEEP_ASSIGN_OR_RETURN(options.devices.emplace_back(), ParseDeviceId(text));
  return absl::OkStatus();
}

}  // namespace

std::string Setting::GetFlagName() const { return "--" + absl::StrReplaceAll(key, {{"_", "-"}}); }

absl::Status Setting::ApplyValue(Text text, ServerOptions& options) const {
  if (!is_list) return set_value(text, options);
  for (const absl::string_view item : absl::StrSplit(text, ',')) {
    KVKEEP_RETURN_IF_ERROR(set_value(std::string(absl::StripAsciiWhitespace(item)), options));
  }
  return absl::OkStatus();
}

absl::Span<const Setting> GetAllSettings() {
  using Options = ServerOptions&;
  static const std::vector<Setting> settings = {
      {"device", "cuda:N|cpu", "The device, or a comma-separated list for sharded pools", AddDevice,
       "cuda:0",
       /*is_list=*/true},
      {"metrics_address", "HOST:PORT|off", "The address of the Prometheus endpoint, /metrics",
       [](Text text, Options options) { return SetAddress(text, options.metrics_address); },
       "127.0.0.1:9477"},
      {"listen", "HOST:PORT|off", "The TCP address for remote schedulers and administration",
       [](Text text, Options options) { return SetAddress(text, options.listen.address); }, "off"},
      {"credentials", "FILE", "The TCP callers' credentials, as lines of NAME ROLE token=TOKEN",
       [](Text text, Options options) { return SetString(text, options.listen.credentials); }},
      {"tls_cert", "FILE", "The daemon's PEM certificate; required for a non-loopback address",
       [](Text text, Options options) { return SetString(text, options.listen.tls_cert); }},
      {"tls_key", "FILE", "The PEM private key of --tls-cert",
       [](Text text, Options options) { return SetString(text, options.listen.tls_key); }},
      {"client_ca", "FILE", "The CA that verifies client certificates",
       [](Text text, Options options) { return SetString(text, options.listen.client_ca); }},
      {"peer_transport", "grpc|ucx",
       "The transport for pages; ucx is unencrypted and unauthenticated", SetPeerTransport, "grpc"},
      {"peer_interface", "DEVICE", "The trusted network device for ucx, such as eth1 or mlx5_0:1",
       [](Text text, Options options) { return SetString(text, options.peers.interface); }},
      {"peer", "NAME=HOST:PORT", "A daemon from which pages may be fetched", AddPeer, nullptr,
       /*is_list=*/true},
      {"peer_token_file", "FILE", "The token that this daemon sends to its peers",
       [](Text text, Options options) { return SetString(text, options.peers.access.token_file); }},
      {"peer_ca", "FILE", "The CA that verifies the peers' certificates",
       [](Text text, Options options) { return SetString(text, options.peers.access.ca); }},
      {"peer_cert", "FILE", "The client certificate for peers, instead of a token",
       [](Text text, Options options) { return SetString(text, options.peers.access.cert); }},
      {"peer_key", "FILE", "The PEM private key of --peer-cert",
       [](Text text, Options options) { return SetString(text, options.peers.access.key); }},
      {"peer_timeout", "SECONDS", "The timeout for a transfer that makes no progress",
       [](Text text, Options options) {
         return SetNumber(text, absl::SimpleAtod, options.peers.timeout_seconds);
       },
       "2"},
      {"peer_lanes", "N", "The number of connections and threads for each transfer",
       [](Text text, Options options) {
         return SetNumber(text, absl::SimpleAtoi<int>, options.peers.lane_count);
       },
       "4"},
  };
  return settings;
}

absl::StatusOr<ServerOptions> ResolveSettings(const SettingValues& flag_values,
                                              const SettingValues& file_values) {
  ServerOptions options;
  for (const Setting& setting : GetAllSettings()) {
    const SettingValues& source = flag_values.contains(setting.key) ? flag_values : file_values;
    if (const auto values = source.find(setting.key); values != source.end()) {
      for (Text text : values->second) {
        KVKEEP_RETURN_IF_ERROR(
            AnnotateStatus(setting.ApplyValue(text, options), setting.GetFlagName()));
      }
    } else if (setting.default_value != nullptr) {
      KVKEEP_RETURN_IF_ERROR(setting.ApplyValue(setting.default_value, options));
    }
  }
  const ListenOptions& tcp = options.listen;
  if (!flag_values.contains("listen") && !file_values.contains("listen") &&
      !(tcp.credentials + tcp.tls_cert + tcp.tls_key + tcp.client_ca).empty()) {
    return absl::InvalidArgumentError(
        "--credentials and the TLS flags apply only to the TCP listener; specify --listen too");
  }
  return options;
}

}  // namespace kvkeep
