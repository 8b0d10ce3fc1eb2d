// Assertions on absl::Status and absl::StatusOr.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "kernels/base/status_macros.h"

namespace kvkeep {

inline constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
inline constexpr auto kOutOfRange = absl::StatusCode::kOutOfRange;

// Succeeds if `result` is an error with `code` whose message contains `text`.
template <typename Result>
testing::AssertionResult HasError(const Result& result, absl::StatusCode code,
                                  const std::string& text) {
  const absl::Status& status = ExtractStatus(result);
  if (status.code() == code && status.message().find(text) != absl::string_view::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "got " << status << ", expected " << code << ": " << text;
}

}  // namespace kvkeep

#define ASSERT_OK(expression) ASSERT_EQ(::kvkeep::ExtractStatus(expression), absl::OkStatus())
#define EXPECT_OK(expression) EXPECT_EQ(::kvkeep::ExtractStatus(expression), absl::OkStatus())
#define ASSERT_OK_AND_ASSIGN(target, expression)        \
  auto KVKEEP_CONCAT(result_, __LINE__) = (expression); \
  ASSERT_OK(KVKEEP_CONCAT(result_, __LINE__));          \
  target = *std::move(KVKEEP_CONCAT(result_, __LINE__))
