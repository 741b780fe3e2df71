// Reads X.509 certificates and checks them. gRPC checks them too, but does not say what is wrong.

#pragma once

#include <openssl/types.h>

#include <memory>
#include <string>

#include "common/base/status.h"

namespace gradwire {

// A certificate for this name serves any host of its job.
inline constexpr char kAnyHostName[] = "gradwire";

// Owns one of OpenSSL's objects.
template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// A process needs these three for mutual TLS. Each is PEM text.
struct TlsIdentity {
  std::string authority;
  std::string certificate;
  std::string key;
};

struct Pem {
  // Errors call the text by this name.
  std::string origin;
  absl::string_view text;
};

// Checks that the key is the certificate's, and that the authority's peers accept it now.
absl::Status CheckCredentials(const Pem& authority, const Pem& certificate, const Pem& key);

// Checks that the certificate is for `host`, which is a name or an address, or for kAnyHostName.
absl::Status CheckCertificateName(absl::string_view certificate, const std::string& host);

// Makes an OpenSSL server show the identity, and refuse clients that have no certificate from its
// authority. Returns whether that worked.
bool DemandMutualTls(const TlsIdentity& identity, SSL_CTX* server);

// Returns the SHA-256 of a chain's first certificate, or an empty string if there is none.
std::string CertificateDigest(absl::string_view chain);

}  // namespace gradwire
