// Conversions between protobuf messages and gRPC byte buffers.
#pragma once

#include <google/protobuf/message.h>
#include <grpcpp/support/byte_buffer.h>

#include "absl/status/status.h"

namespace kvkeep {

// The limit on the fields of a message, counted over all nesting levels. A packed list of
// fixed-width numbers, such as token ids, counts as one field.
inline constexpr int kMaxMessageFields = 1 << 20;

// Parses `bytes` into `message` and clears `bytes`. Returns kResourceExhausted for more than
// kMaxMessageFields fields. A limit on the encoded size alone would not bound memory, because two
// encoded bytes can become a hundred bytes of parsed message.
absl::Status ParseBoundedMessage(grpc::ByteBuffer& bytes, google::protobuf::Message& message);

grpc::ByteBuffer SerializeToByteBuffer(const google::protobuf::Message& message);

}  // namespace kvkeep
