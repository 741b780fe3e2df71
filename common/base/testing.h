// Helpers for tests of code that returns statuses.

#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <stdexcept>
#include <string>

#include "common/base/status.h"

#define EXPECT_OK(expression) EXPECT_EQ(::gradwire::StatusOf(expression), absl::OkStatus())
#define ASSERT_OK(expression) ASSERT_EQ(::gradwire::StatusOf(expression), absl::OkStatus())
// The expression fails, and its message contains `text`.
#define EXPECT_ERROR(expression, text) \
  EXPECT_THAT(std::string(::gradwire::StatusOf(expression).message()), ::testing::HasSubstr(text))

namespace gradwire {

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// The value, or an exception that fails the test.
template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

inline std::string TempPath(const std::string& name) { return testing::TempDir() + "/" + name; }

}  // namespace gradwire
