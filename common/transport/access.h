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
// Fills in the options that are not set from the environment.
absl::Status ReadAccessVariables(AccessOptions& options);
// Returns the variables that give another program the same options, in any folder.
Environment AccessVariables(const AccessOptions& options);

// Returns 256 random bits, as text.
std::string NewToken();

// These are the reasons for refusing a caller's token.
inline constexpr char kTokenNeeded[] = "the job's token is needed; give --token_file";
inline constexpr char kWrongToken[] = "the token is not this job's";
// A caller with a token believes the job to be closed, and must learn that it is not.
inline constexpr char kNoTokenHere[] =
    "the caller has a token, but the process it called has no --token_file";

// An Access holds the secrets from the options' files, and judges peers by them. A default one has
// no secrets, and admits only the processes that this user runs on this machine.
struct Access {
  // Reads and checks the files. An error names the flag and the file.
  static absl::StatusOr<Access> Load(const AccessOptions& options);
  // Fills in the options that are not set from the environment, and then loads them.
  static absl::StatusOr<Access> Resolve(AccessOptions options);

  bool has_token() const { return !token.empty(); }
  // Returns whether the user has given certificates.
  bool has_tls() const { return !certificate.empty(); }
  // Returns the user's certificates, or else ones that are derived from the token. There must be
  // one or the other.
  TlsIdentity Identity() const;

  // Refuses an address beyond loopback if anybody could then connect. One that does not
  // resolve passes, since nothing can listen there.
  absl::Status CheckListen(const Endpoint& endpoint) const;
  // Decides whether to go on with a handshake, on either side. With no token or certificate, only
  // the peer's user can vouch for it.
  absl::Status CheckPeer(const Endpoint& peer, const absl::StatusOr<PeerUser>& user) const;
  // Decides whether to serve a stock client that has come without TLS, and so would send the token
  // in the clear.
  absl::Status CheckUnencrypted(const Endpoint& peer, const absl::StatusOr<PeerUser>& user) const;
  // Judges a stock client by its `authorization` header, and returns OK or UNAUTHENTICATED. If the
  // client is `certified` by an Identity that was derived from the token, it needs no header.
  absl::Status Admit(absl::string_view authorization, bool certified) const;

  AccessOptions options;
  std::string token;
  // The job's key is derived from the token.
  std::string job_key;
  // These three are PEM text.
  std::string authority;
  std::string certificate;
  std::string key;
};

}  // namespace gradwire
