// Macros that propagate an absl::Status, and constructors for errors with formatted messages.
#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"

#define KVKEEP_CONCAT_TOKENS(a, b) a##b
#define KVKEEP_CONCAT(a, b) KVKEEP_CONCAT_TOKENS(a, b)

// Returns from the enclosing function if `expression`, an absl::Status, is not OK.
#define KVKEEP_RETURN_IF_ERROR(expression)                                \
  do {                                                                    \
    if (absl::Status kvkeep_status = (expression); !kvkeep_status.ok()) { \
      return kvkeep_status;                                               \
    }                                                                     \
  } while (false)

// Evaluates `expression`, an absl::StatusOr. Returns its status from the enclosing function on
// error; otherwise moves its value into `target`, which may be a declaration.
#define KVKEEP_ASSIGN_OR_RETURN(target, expression)                                             \
  auto KVKEEP_CONCAT(result_, __LINE__) = (expression);                                         \
  if (!KVKEEP_CONCAT(result_, __LINE__).ok()) return KVKEEP_CONCAT(result_, __LINE__).status(); \
  target = *std::move(KVKEEP_CONCAT(result_, __LINE__))

namespace kvkeep {

#define KVKEEP_DEFINE_ERROR(Code)                                                         \
  template <typename... Args>                                                             \
  [[gnu::cold, gnu::noinline]] absl::Status Code(const absl::FormatSpec<Args...>& format, \
                                                 const Args&... args) {                   \
    return absl::Code##Error(absl::StrFormat(format, args...));                           \
  }

// Defines one constructor for each status code, as in `InvalidArgument("q has %d heads", count)`.
KVKEEP_DEFINE_ERROR(Aborted)
KVKEEP_DEFINE_ERROR(AlreadyExists)
KVKEEP_DEFINE_ERROR(DataLoss)
KVKEEP_DEFINE_ERROR(DeadlineExceeded)
KVKEEP_DEFINE_ERROR(FailedPrecondition)
KVKEEP_DEFINE_ERROR(Internal)
KVKEEP_DEFINE_ERROR(InvalidArgument)
KVKEEP_DEFINE_ERROR(NotFound)
KVKEEP_DEFINE_ERROR(OutOfRange)
KVKEEP_DEFINE_ERROR(PermissionDenied)
KVKEEP_DEFINE_ERROR(ResourceExhausted)
KVKEEP_DEFINE_ERROR(Unavailable)

#undef KVKEEP_DEFINE_ERROR

// Returns the status of either result type, for code that is generic over both.
inline absl::Status ExtractStatus(const absl::Status& status) { return status; }
template <typename T>
absl::Status ExtractStatus(const absl::StatusOr<T>& result) {
  return result.status();
}

// Returns `status` with "<context>: " prepended to its message. An OK status is returned unchanged.
inline absl::Status AnnotateStatus(const absl::Status& status, absl::string_view context) {
  if (status.ok()) return status;
  return {status.code(), absl::StrFormat("%s: %s", context, status.message())};
}

}  // namespace kvkeep
