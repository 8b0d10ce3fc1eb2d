#include "server/peers/grpc_link.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <array>

#include "kernels/base/status_macros.h"
#include "proto/cpp/grpc_message.h"

namespace kvkeep {
namespace {

using google::protobuf::internal::WireFormatLite;

// Both ends split data at this size, so changing it requires a new protocol version. A message and
// its ciphertext fit in a core's L2 cache.
constexpr size_t kMaxLaneMessageBytes = 512 << 10;
constexpr uint32_t kLaneDataTag = WireFormatLite::MakeTag(
    v1::OpenLaneResponse::kDataFieldNumber, WireFormatLite::WIRETYPE_LENGTH_DELIMITED);

// Encodes `data` as an OpenLaneResponse. The generated class would copy `data` twice.
grpc::ByteBuffer EncodeLaneMessage(absl::Span<const char> data) {
  using google::protobuf::io::CodedOutputStream;
  std::array<uint8_t, 16> header = {};
  uint8_t* header_end = header.data();
  if (!data.empty()) {
    header_end = CodedOutputStream::WriteTagToArray(kLaneDataTag, header_end);
    header_end = CodedOutputStream::WriteVarint32ToArray(data.size(), header_end);
  }
  const std::array slices = {grpc::Slice(header.data(), header_end - header.data()),
                             grpc::Slice(data.data(), data.size())};
  return {slices.data(), slices.size()};
}

absl::Status DecodeLaneMessage(grpc::ByteBuffer& message, absl::Span<char> destination) {
  if (destination.empty() && message.Length() == 0) return absl::OkStatus();
  grpc::ProtoBufferReader reader(&message);
  google::protobuf::io::CodedInputStream input(&reader);
  uint32_t data_bytes = 0;
  if (input.ReadTag() == kLaneDataTag && input.ReadVarint32(&data_bytes) &&
      data_bytes == destination.size() &&
      input.ReadRaw(destination.data(), static_cast<int>(data_bytes))) {
    return absl::OkStatus();
  }
  return absl::DataLossError(absl::StrFormat("a lane message has %d data bytes, expected %d",
                                             data_bytes, destination.size()));
}

}  // namespace

GrpcLink::GrpcLink(std::shared_ptr<TimedStream> stream, uint64_t lane_id, absl::Duration timeout,
                   std::function<absl::Status()> start_call)
    : stream_(std::move(stream)),
      lane_id_(lane_id),
      timeout_(timeout),
      start_call_(std::move(start_call)) {}

DataLink::Address GrpcLink::GetAddress() const {
  Address address;
  address.set_id(lane_id_);
  return address;
}

absl::Status GrpcLink::ConnectToPeer(const Address& remote_address, CancelCheck /*is_cancelled*/) {
  if (!start_call_) return absl::OkStatus();
  v1::OpenLaneRequest request;
  request.set_lane_id(remote_address.id());
  stream_->StartWrite(SerializeToByteBuffer(request));
  destinations_.emplace_back();
  return start_call_();
}

absl::StatusOr<int64_t> GrpcLink::StartSend(absl::Span<const char> bytes) {
  do {
    const absl::Span<const char> part = bytes.subspan(0, kMaxLaneMessageBytes);
    stream_->StartWrite(EncodeLaneMessage(part));
    destinations_.emplace_back();
    bytes.remove_prefix(part.size());
  } while (!bytes.empty());
  return GetLastMessageId();
}

absl::StatusOr<int64_t> GrpcLink::StartReceive(absl::Span<char> bytes) {
  do {
    const absl::Span<char> part = bytes.subspan(0, kMaxLaneMessageBytes);
    stream_->StartRead();
    destinations_.emplace_back(part);
    bytes.remove_prefix(part.size());
  } while (!bytes.empty());
  return GetLastMessageId();
}

absl::Status GrpcLink::WaitForMessage(int64_t message_id, CancelCheck is_cancelled) {
  for (; completed_count_ < message_id; ++completed_count_, destinations_.pop_front()) {
    KVKEEP_ASSIGN_OR_RETURN(grpc::ByteBuffer message,
                            stream_->WaitForOldestOperation(timeout_, is_cancelled));
    if (!destinations_.front()) continue;
    if (absl::Status status = DecodeLaneMessage(message, *destinations_.front()); !status.ok()) {
      stream_->CloseStream();
      return status;
    }
  }
  return absl::OkStatus();
}

}  // namespace kvkeep
