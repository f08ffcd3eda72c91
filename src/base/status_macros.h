// Early returns for absl::Status and absl::StatusOr.
#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define GLM_CONCAT_INNER(a, b) a##b
#define GLM_CONCAT(a, b) GLM_CONCAT_INNER(a, b)

#define RETURN_IF_ERROR(...)                                                             \
  do {                                                                                   \
    if (absl::Status glm_checked = (__VA_ARGS__); !glm_checked.ok()) return glm_checked; \
  } while (false)

// NOLINTBEGIN(bugprone-macro-parentheses): `lhs` may be a declaration.
#define ASSIGN_OR_RETURN(lhs, ...)                                                        \
  auto GLM_CONCAT(result_, __LINE__) = (__VA_ARGS__);                                     \
  if (!GLM_CONCAT(result_, __LINE__).ok()) return GLM_CONCAT(result_, __LINE__).status(); \
  lhs = *std::move(GLM_CONCAT(result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)
