#include "proto/cpp/grpc_message.h"

#include <google/protobuf/wire_format.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include "absl/cleanup/cleanup.h"
#include "kernels/base/status_macros.h"

namespace kvkeep {
namespace {

using google::protobuf::FieldDescriptor;
using WireFormat = google::protobuf::internal::WireFormatLite;

bool IsVarint(const FieldDescriptor& field) {
  return WireFormat::WireTypeForFieldType(static_cast<WireFormat::FieldType>(field.type())) ==
         WireFormat::WIRETYPE_VARINT;
}

// Subtracts the message's field count from `remaining_field_count`. Returns false if
// `remaining_field_count` becomes negative, or if the message is malformed.
bool CountFields(google::protobuf::io::CodedInputStream& input,
                 const google::protobuf::Descriptor& type, int64_t& remaining_field_count) {
  while (const uint32_t tag = input.ReadTag()) {
    const WireFormat::WireType wire_type = WireFormat::GetTagWireType(tag);
    if (--remaining_field_count < 0 || wire_type == WireFormat::WIRETYPE_START_GROUP) return false;
    const FieldDescriptor* const field = type.FindFieldByNumber(WireFormat::GetTagFieldNumber(tag));
    int length = 0;
    if (field == nullptr || wire_type != WireFormat::WIRETYPE_LENGTH_DELIMITED) {
      if (!WireFormat::SkipField(&input, tag)) return false;
    } else if (!input.ReadVarintSizeAsInt(&length)) {
      return false;
    } else if (field->message_type() != nullptr) {
      const auto outer_limit = input.PushLimit(length);
      if (!CountFields(input, *field->message_type(), remaining_field_count)) return false;
      input.PopLimit(outer_limit);
    } else {
      if (IsVarint(*field)) remaining_field_count -= length;
      if (remaining_field_count < 0 || !input.Skip(length)) return false;
    }
  }
  return input.ConsumedEntireMessage();
}

}  // namespace

absl::Status ParseBoundedMessage(grpc::ByteBuffer& bytes, google::protobuf::Message& message) {
  const absl::Cleanup clear_bytes = [&] { bytes.Clear(); };
  int64_t remaining_field_count = kMaxMessageFields;
  bool is_well_formed = true;
  if (bytes.Length() > kMaxMessageFields) {
    grpc::ProtoBufferReader reader(&bytes);
    google::protobuf::io::CodedInputStream input(&reader);
    is_well_formed = CountFields(input, *message.GetDescriptor(), remaining_field_count);
  }
  if (remaining_field_count < 0) {
    return ResourceExhausted(
        "the message exceeds the limit of %d fields; split it into smaller messages",
        kMaxMessageFields);
  }
  grpc::ProtoBufferReader reader(&bytes);
  if (is_well_formed && reader.status().ok() && message.ParseFromZeroCopyStream(&reader)) {
    return absl::OkStatus();
  }
  return InvalidArgument("cannot parse the message as %s", message.GetTypeName());
}

grpc::ByteBuffer SerializeToByteBuffer(const google::protobuf::Message& message) {
  grpc::ByteBuffer bytes;
  bool owns_buffer = false;
  grpc::SerializationTraits<google::protobuf::Message>::Serialize(message, &bytes, &owns_buffer);
  return bytes;
}

}  // namespace kvkeep
