// GoogleTest helpers for absl::Status and absl::StatusOr.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "base/status_macros.h"

namespace glm_offload {

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// EXPECT_THAT(result, FailsWith(absl::StatusCode::kNotFound, "part of the message"));
MATCHER_P2(FailsWith, code, text, "") {
  const absl::Status status = StatusOf(arg);
  *result_listener << status;
  return status.code() == code && std::string(status.message()).find(text) != std::string::npos;
}

}  // namespace glm_offload

#define ASSERT_OK(expr) ASSERT_EQ(::glm_offload::StatusOf(expr), absl::OkStatus())
#define EXPECT_OK(expr) EXPECT_EQ(::glm_offload::StatusOf(expr), absl::OkStatus())

// NOLINTBEGIN(bugprone-macro-parentheses): `lhs` may be a declaration.
#define ASSERT_OK_AND_ASSIGN(lhs, expr)        \
  auto GLM_CONCAT(result_, __LINE__) = (expr); \
  ASSERT_OK(GLM_CONCAT(result_, __LINE__));    \
  lhs = *std::move(GLM_CONCAT(result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)
