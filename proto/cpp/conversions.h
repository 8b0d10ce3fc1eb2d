// Conversions between protobuf messages and C++ types, shared by the server and the client.
#pragma once

#include <grpcpp/support/status.h>

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kernels/base/pool_geometry.h"
#include "kernels/base/status_macros.h"
#include "kvkeep/v1/scheduler.pb.h"

namespace kvkeep {

inline constexpr int kMaxMessageOrders = 1 << 17;

// Returns the message of `status`, truncated to fit the HTTP/2 header in which gRPC sends it.
std::string TruncateStatusMessage(const absl::Status& status);

inline grpc::Status ToGrpcStatus(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), TruncateStatusMessage(status)};
}

inline absl::Status ToStatus(int code, absl::string_view message) {
  return {static_cast<absl::StatusCode>(code), message};
}

// ToRefusal and ToStatus convert between a Status and a Refusal, and preserve the page shortfall.
v1::Refusal ToRefusal(const absl::Status& status);
absl::Status ToStatus(const v1::Refusal& refusal);

// Returns kDataLoss if `info` has sizes or layer indices that would address memory outside a shard.
absl::StatusOr<PoolGeometry> ToPoolGeometry(const v1::PoolInfo& info);

// Converts a C++ enum to its counterpart in pool.proto, which has UNSPECIFIED and then the same
// values in the same order.
template <typename Wire, typename Enum>
Wire ToWire(Enum value) {
  return static_cast<Wire>(static_cast<int>(value) + 1);
}

// The inverse of ToWire. Returns nullopt for UNSPECIFIED, and kInvalidArgument for unknown values.
template <typename Enum, typename Wire>
absl::StatusOr<std::optional<Enum>> FromWire(Wire value) {
  if (value == 0) return std::optional<Enum>();
  const auto* type = google::protobuf::GetEnumDescriptor<Wire>();
  if (type->FindValueByNumber(value) == nullptr) {
    return InvalidArgument("%d is not a valid value of enum %s", static_cast<int>(value),
                           type->name());
  }
  return std::optional(static_cast<Enum>(value - 1));
}

// Replaces the contents of `field` with the contiguous range `values`.
template <typename T, typename Values>
void AssignRepeatedField(google::protobuf::RepeatedField<T>& field, const Values& values) {
  static_assert(sizeof(T) == sizeof(*values.data()));
  field.Clear();
  if (values.empty()) return;
  field.Reserve(values.size());
  std::memcpy(field.AddNAlreadyReserved(values.size()), values.data(), values.size() * sizeof(T));
}

}  // namespace kvkeep
