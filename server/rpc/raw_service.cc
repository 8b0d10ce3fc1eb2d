#include "server/rpc/raw_service.h"

#include <grpcpp/support/method_handler.h>

#include <utility>

namespace kvkeep {

using grpc::internal::RpcMethod;
using grpc::internal::RpcServiceMethod;

void RawService::AddSyncMethod(std::string path, RawHandler handler) {
  using Adapter =
      grpc::internal::BidiStreamingHandler<RawService, grpc::ByteBuffer, grpc::ByteBuffer>;
  auto serve_call = [handler = std::move(handler)](
                        RawService* /*service*/, grpc::ServerContext* context, ByteStream* stream) {
    return handler(*context, *stream);
  };
  AddMethod(new RpcServiceMethod(paths_.emplace_back(std::move(path)).c_str(),
                                 RpcMethod::BIDI_STREAMING,
                                 new Adapter(std::move(serve_call), this)));
}

int RawService::AddAsyncMethod(std::string path) {
  const int index = static_cast<int>(paths_.size());
  AddMethod(new RpcServiceMethod(paths_.emplace_back(std::move(path)).c_str(),
                                 RpcMethod::BIDI_STREAMING, /*handler=*/nullptr));
  MarkMethodAsync(index);
  return index;
}

}  // namespace kvkeep
