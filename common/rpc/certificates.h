// Checks of X.509 certificates. gRPC makes the first too, but does not say what is wrong.

#pragma once

#include <string>

#include "common/base/status.h"

namespace gradwire {

// A certificate for this name serves any host of its job.
inline constexpr char kAnyHostName[] = "gradwire";

struct Pem {
  // For errors.
  std::string origin;
  absl::string_view text;
};

// That the key is the certificate's, and that the authority's peers would accept it now.
absl::Status CheckCredentials(const Pem& authority, const Pem& certificate, const Pem& key);

// That the certificate is for `host`, which is a name or an address, or for kAnyHostName.
absl::Status CheckCertificateName(absl::string_view certificate, const std::string& host);

}  // namespace gradwire
