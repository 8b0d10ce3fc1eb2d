// The grpc.health.v1 service, for the server as a whole. gRPC's own implementation starts polling
// threads, which would slow the Schedule streams (see schedule_stream.h).
#include <functional>

#include "absl/time/clock.h"
#include "health.pb.h"
#include "proto/cpp/grpc_message.h"
#include "server/rpc/raw_service.h"
#include "server/rpc/services.h"

namespace kvkeep {
namespace {

class HealthService final : public RawService {
 public:
  HealthService() {
    AddSyncMethod("/grpc.health.v1.Health/Check", std::bind_front(ServeCall, /*is_watch=*/false));
    AddSyncMethod("/grpc.health.v1.Health/Watch", std::bind_front(ServeCall, /*is_watch=*/true));
  }

 private:
  using Response = grpc::health::v1::HealthCheckResponse;

  static grpc::Status ServeCall(bool is_watch, grpc::ServerContext& context, ByteStream& stream) {
    grpc::ByteBuffer request;
    if (!stream.Read(&request)) {
      return {grpc::CANCELLED, "the call ended before a HealthCheckRequest arrived"};
    }
    // The only known service name is the empty one, whose request serializes to zero bytes.
    const bool is_known_service = request.Length() == 0;
    if (!is_known_service && !is_watch) {
      return {grpc::NOT_FOUND, "HealthCheckRequest.service must be empty"};
    }
    request.Clear();
    Response response;
    response.set_status(is_known_service ? Response::SERVING : Response::SERVICE_UNKNOWN);
    if (!is_watch) {
      stream.WriteLast(SerializeToByteBuffer(response), {});
      return grpc::Status::OK;
    }
    stream.Write(SerializeToByteBuffer(response));
    while (!context.IsCancelled()) absl::SleepFor(absl::Milliseconds(250));
    return grpc::Status::CANCELLED;
  }
};

}  // namespace

std::unique_ptr<grpc::Service> CreateHealthService() { return std::make_unique<HealthService>(); }

}  // namespace kvkeep
