// Who may connect: the job's token, and mutual TLS. No error ever holds a secret.

#pragma once

#include <string>

#include "common/base/environment.h"
#include "common/rpc/access_options.h"
#include "common/rpc/endpoint.h"

namespace gradwire {

void AddAccessFlags(FlagSet& flags, AccessOptions& options);
// Fills in what is not set.
absl::Status ReadAccessVariables(AccessOptions& options);
// What gives another program the same options, in any folder.
Environment AccessVariables(const AccessOptions& options);

// 256 random bits, as text.
std::string NewToken();

// What the options' files hold. As it starts, it has no secrets and serves loopback only.
struct Access {
  // An error names the flag and the file.
  static absl::StatusOr<Access> Load(const AccessOptions& options);
  // The same, with what the environment has for those that are not set.
  static absl::StatusOr<Access> Resolve(AccessOptions options);

  bool has_tls() const { return !certificate.empty(); }
  // Refuses an address beyond loopback if anybody could then connect. One that does not resolve
  // passes, since nothing can listen there.
  absl::Status CheckListen(const Endpoint& endpoint) const;
  // A caller's `authorization` header, which is empty without a token.
  std::string Authorization() const { return token.empty() ? "" : "Bearer " + token; }
  // OK, or UNAUTHENTICATED.
  absl::Status Admit(absl::string_view authorization) const;

  AccessOptions options;
  std::string token;
  // As PEM.
  std::string authority;
  std::string certificate;
  std::string key;
};

}  // namespace gradwire
