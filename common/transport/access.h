// Who may connect: the holders of the job's token or certificates, or else this machine's own user.
// No error ever holds a secret.

#pragma once

#include <string>

#include "common/base/environment.h"
#include "common/transport/access_options.h"
#include "common/transport/certificates.h"
#include "common/transport/endpoint.h"
#include "common/transport/peer_user.h"

namespace gradwire {

void AddAccessFlags(FlagSet& flags, AccessOptions& options);
// Fills in what is not set.
absl::Status ReadAccessVariables(AccessOptions& options);
// What gives another program the same options, in any folder.
Environment AccessVariables(const AccessOptions& options);

// 256 random bits, as text.
std::string NewToken();

// The reasons for refusing a caller's token.
inline constexpr char kTokenNeeded[] = "the job's token is needed; give --token_file";
inline constexpr char kWrongToken[] = "the token is not this job's";
// A caller with a token believes the job to be closed, and must learn that it is not.
inline constexpr char kNoTokenHere[] =
    "the caller has a token, but the process it called has no --token_file";

// What the options' files hold. As it starts, it has no secrets, and admits only the processes that
// this user runs on this machine.
struct Access {
  // An error names the flag and the file.
  static absl::StatusOr<Access> Load(const AccessOptions& options);
  // The same, with what the environment has for those that are not set.
  static absl::StatusOr<Access> Resolve(AccessOptions options);

  bool has_token() const { return !token.empty(); }
  // Whether the user has given certificates.
  bool has_tls() const { return !certificate.empty(); }
  // Those certificates, or else ones that are derived from the token. It must have one or the
  // other.
  TlsIdentity Identity() const;

  // Refuses an address beyond loopback if anybody could then connect. One that does not
  // resolve passes, since nothing can listen there.
  absl::Status CheckListen(const Endpoint& endpoint) const;
  // Whether to go on with a handshake, on either side. With no token or certificate, only the
  // peer's user can vouch for it.
  absl::Status CheckPeer(const Endpoint& peer, const absl::StatusOr<PeerUser>& user) const;
  // Whether to serve a stock client that has come without TLS, and would send the token as it is.
  absl::Status CheckUnencrypted(const Endpoint& peer, const absl::StatusOr<PeerUser>& user) const;
  // Judges a stock client by its `authorization` header, and returns OK or UNAUTHENTICATED. If the
  // client is `certified` by an Identity that was derived from the token, it needs no header.
  absl::Status Admit(absl::string_view authorization, bool certified) const;

  AccessOptions options;
  std::string token;
  // Derived from the token.
  std::string job_key;
  // As PEM.
  std::string authority;
  std::string certificate;
  std::string key;
};

}  // namespace gradwire
