// The cryptography that stands in for a job's token, so that the token itself is never sent.

#pragma once

#include <string>

#include "common/base/status.h"

namespace gradwire {

// Keys, signatures, digests and nonces all have this size.
inline constexpr size_t kKeyBytes = 32;

// Returns the key from which all of a job's other secrets are derived. A token of fewer than 32
// characters goes through scrypt, which makes each guess at it cost a fraction of a second.
absl::StatusOr<std::string> KeyOfToken(const std::string& token);

// Returns an HMAC-SHA256. Signatures for different purposes say nothing about each other.
std::string Sign(const std::string& key, absl::string_view purpose, absl::string_view message = "");

// Checks the result of a call to OpenSSL that can fail only for want of memory.
void CheckOpenSsl(bool succeeded);

std::string NewNonce();

// Compares two secrets, and takes the same time wherever they differ.
bool SameSecret(absl::string_view first, absl::string_view second);

}  // namespace gradwire
