// A gRPC service whose methods exchange unparsed messages. raw_service.cc is the only file of the
// server that uses grpc::internal.
#pragma once

#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/sync_stream.h>

#include <functional>
#include <list>
#include <string>

namespace kvkeep {

using ByteStream = grpc::ServerReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

// Every method is registered as a bidirectional stream of bytes, which has the same wire format as
// any other kind of method. For a unary method gRPC would buffer and parse the request before the
// handler could authenticate the caller.
class RawService : public grpc::Service {
 protected:
  using RawHandler = std::function<grpc::Status(grpc::ServerContext&, ByteStream&)>;

  // Registers a method whose calls run `handler` on one of gRPC's threads. `path` is
  // "/package.Service/Method".
  void AddSyncMethod(std::string path, RawHandler handler);
  // Registers a method whose calls arrive on a completion queue. Returns the index to pass to
  // RequestAsyncBidiStreaming.
  int AddAsyncMethod(std::string path);

 private:
  std::list<std::string> paths_;  // gRPC keeps pointers to these strings.
};

}  // namespace kvkeep
