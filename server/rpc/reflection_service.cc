// The gRPC reflection service. It needs no credential, so it limits the size of requests, which
// gRPC's own implementation does not.
#include <google/protobuf/descriptor.pb.h>

#include "absl/container/flat_hash_set.h"
#include "proto/cpp/grpc_message.h"
#include "reflection.pb.h"
#include "server/rpc/raw_service.h"
#include "server/rpc/services.h"

namespace kvkeep {
namespace {

namespace reflection = grpc::reflection::v1alpha;

class ReflectionService final : public RawService {
 public:
  ReflectionService() {
    for (const char* path : {"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
                             "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"}) {
      AddSyncMethod(path, ServeRequests);
    }
  }

 private:
  using File = google::protobuf::FileDescriptor;
  using Request = reflection::ServerReflectionRequest;

  static constexpr size_t kMaxRequestBytes = 4096;

  static grpc::Status ServeRequests(grpc::ServerContext& /*context*/, ByteStream& stream) {
    for (grpc::ByteBuffer bytes; stream.Read(&bytes);) {
      if (bytes.Length() > kMaxRequestBytes) {
        return {grpc::RESOURCE_EXHAUSTED,
                absl::StrFormat("the reflection request has %d bytes, and the limit is %d",
                                bytes.Length(), kMaxRequestBytes)};
      }
      Request request;
      if (const absl::Status status = ParseBoundedMessage(bytes, request); !status.ok()) {
        return {grpc::INVALID_ARGUMENT, std::string(status.message())};
      }
      if (!stream.Write(SerializeToByteBuffer(BuildResponse(request)))) break;
    }
    return grpc::Status::OK;
  }

  static reflection::ServerReflectionResponse BuildResponse(const Request& request) {
    const auto& types = *google::protobuf::DescriptorPool::generated_pool();
    reflection::ServerReflectionResponse response;
    response.set_valid_host(request.host());
    *response.mutable_original_request() = request;
    const File* const file = request.has_file_by_filename()
                                 ? types.FindFileByName(request.file_by_filename())
                                 : types.FindFileContainingSymbol(request.file_containing_symbol());
    if (request.has_list_services()) {
      for (const char* name : {"grpc.health.v1.Health", "grpc.reflection.v1alpha.ServerReflection",
                               "kvkeep.v1.AdminService", "kvkeep.v1.ComputeService",
                               "kvkeep.v1.PeerService", "kvkeep.v1.SchedulerService"}) {
        response.mutable_list_services_response()->add_service()->set_name(name);
      }
    } else if (types.FindMessageTypeByName(request.all_extension_numbers_of_type()) != nullptr) {
      // The list of extension numbers is empty, because no message has extensions.
      response.mutable_all_extension_numbers_response()->set_base_type_name(
          request.all_extension_numbers_of_type());
    } else if (file != nullptr) {
      absl::flat_hash_set<const File*> added;
      AddFileWithImports(*file, added, *response.mutable_file_descriptor_response());
    } else {
      response.mutable_error_response()->set_error_code(grpc::NOT_FOUND);
      response.mutable_error_response()->set_error_message("no such file, symbol or extension");
    }
    return response;
  }

  static void AddFileWithImports(const File& file, absl::flat_hash_set<const File*>& added,
                                 reflection::FileDescriptorResponse& response) {
    if (!added.insert(&file).second) return;
    google::protobuf::FileDescriptorProto description;
    file.CopyTo(&description);
    response.add_file_descriptor_proto(description.SerializeAsString());
    for (int index = 0; index < file.dependency_count(); ++index) {
      AddFileWithImports(*file.dependency(index), added, response);
    }
  }
};

}  // namespace

std::unique_ptr<grpc::Service> CreateReflectionService() {
  return std::make_unique<ReflectionService>();
}

}  // namespace kvkeep
