// Binds `kvkeep.Client` and `kvkeep.connect`.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cmath>

#include "client/cpp/client.h"
#include "client/cpp/connection.h"
#include "client/python/src/bindings.h"
#include "client/python/src/gil.h"
#include "client/python/src/value_conversions.h"
#include "kernels/base/file_reader.h"

namespace kvkeep {
namespace {

using client::Client;
using OptionalText = const std::optional<std::string>&;
using OptionalPath = const std::optional<std::filesystem::path>&;

Client ConnectClient(OptionalPath runtime_dir, OptionalText address, OptionalText token,
                     OptionalPath token_file, OptionalPath ca, OptionalPath cert, OptionalPath key,
                     std::optional<double> lease, double timeout) {
  client::ConnectOptions options = {.runtime_dir = runtime_dir.value_or(""),
                                    .address = address.value_or(""),
                                    .token = token.value_or(""),
                                    .token_file = token_file.value_or(""),
                                    .cert = cert.value_or(""),
                                    .key = key.value_or(""),
                                    .ca = ca.value_or("")};
  if (lease) options.lease = absl::Seconds(*lease);
  if (std::isnan(timeout)) RaiseError(InvalidArgument("timeout must be positive, not nan"));
  options.timeout = absl::Seconds(timeout);
  return CallBlockingFunction([&] { return Client::Connect(options); });
}

client::Pool CreatePool(const Client& self, const std::string& name, nb::handle config,
                        const nb::kwargs& options) {
  v1::PoolSpec spec;
  if (!config.is_none()) {
    const nb::object encoded_config = GetConversionFunction("encode_config")(config);
    const auto bytes = nb::cast<nb::bytes>(encoded_config[0]);
    const bool is_path = nb::cast<bool>(encoded_config[1]);
    const std::string text(bytes.c_str(), bytes.size());
    spec.set_config(is_path ? GetValueOrRaise(ReadModelConfig(text)) : text);
  }
  FromPython(GetConversionFunction("to_pool_spec_fields")(options), spec);
  return CallBlockingFunction([&] { return self.CreatePool(name, std::move(spec)); });
}

nb::list ListPoolNames(const Client& self) {
  nb::list names;
  for (const v1::PoolStatus& pool : CallBlockingFunction([&] { return self.ListPools(); })) {
    names.append(pool.info().name());
  }
  return names;
}

nb::object GetDaemonStatus(const Client& self) {
  return ToPython(CallBlockingFunction([&] { return self.Status(); }));
}

nb::object RestartServer(const Client& self) {
  return ToPython(CallBlockingFunction([&] { return self.Restart(); }));
}

nb::object CreateBuffer(const Client& self, const std::vector<int64_t>& shape, nb::handle dtype) {
  const DType element_type = ToDType(dtype);
  return ToPython(CallBlockingFunction([&] { return self.CreateBuffer(element_type, shape); }));
}

void CloseClient(const Client& self) {
  CallBlockingFunction([&] {
    self.Close();
    return absl::OkStatus();
  });
}

}  // namespace

void BindClient(nb::module_& module) {
  using nb::arg;
  nb::class_<Client>(module, "Client")
      .def("create_pool", CreatePool, arg("name"), MakeOptionalArg("config"), arg("options"))
      .def("pool", WrapBlockingMethod(&Client::OpenPool), arg("name"))
      .def("pools", ListPoolNames)
      .def("delete_pool", WrapBlockingMethod(&Client::DeletePool), arg("name"),
           arg("force") = false)
      .def("status", GetDaemonStatus)
      .def("restart", RestartServer)
      .def("buffer", CreateBuffer, arg("shape"), arg("dtype"))
      .def("close", CloseClient)
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__",
           [](const Client& self, const nb::args& /*exception_info*/) { CloseClient(self); });

  module.def("_has_process_connected", client::Connection::HasProcessConnected);
  module.def("connect", ConnectClient, MakeOptionalArg("runtime_dir"), nb::kw_only(),
             MakeOptionalArg("address"), MakeOptionalArg("token"), MakeOptionalArg("token_file"),
             MakeOptionalArg("ca"), MakeOptionalArg("cert"), MakeOptionalArg("key"),
             MakeOptionalArg("lease"),
             arg("timeout") = absl::ToDoubleSeconds(client::ConnectOptions().timeout));
}

}  // namespace kvkeep
