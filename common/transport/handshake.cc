#include "common/transport/handshake.h"

#include <cstring>

#include "absl/strings/escaping.h"
#include "common/base/fingerprint.h"
#include "common/base/report.h"
#include "common/base/version.h"
#include "common/transport/keys.h"
#include "common/transport/peer_user.h"
#include "common/transport/release.h"

namespace gradwire {
namespace {

constexpr absl::string_view kMagic = "\x89gradwire 2\n";
constexpr char kNoGreeting[] = "it does not greet as Gradwire does";

// A greeting has only bytes, and is sent as it lies in memory. Every release must keep its size,
// its magic and the place of its version, so that any two can name each other.
struct Greeting {
  char magic[kMagic.size()];
  char version[32];
  uint8_t has_token;
  uint8_t has_certificate;
  uint8_t plaintext;
  char nonce[kKeyBytes];
  // The sender sees these two addresses on the connection. The text is cut or padded with zeros.
  char ends[128];
  // Only a server fills in the next three.
  uint8_t demands_tls;
  char certificate[kKeyBytes];
  char refusal[216];
  // Both fill this in: the fingerprint of the direct method, or zeros.
  char direct_method[8];
};
static_assert(sizeof(Greeting) == 464 && sizeof kVersion <= sizeof Greeting::version);

template <size_t kSize>
absl::string_view View(const char (&field)[kSize]) {
  return {field, kSize};
}

// Returns a field's text, without the zeros that pad it, in a form that is safe to show.
template <size_t kSize>
std::string Text(const char (&field)[kSize]) {
  return Printable({field, strnlen(field, kSize)});
}

std::string Encode(const Greeting& greeting) {
  return {reinterpret_cast<const char*>(&greeting), sizeof greeting};
}

Greeting Decode(const std::string& message) {
  Greeting greeting{};
  message.copy(reinterpret_cast<char*>(&greeting), sizeof greeting);
  return greeting;
}

Greeting NewGreeting(const Access& access, const std::string& direct_method, const Endpoint& client,
                     const Endpoint& server) {
  Greeting greeting{.has_token = access.has_token(),
                    .has_certificate = access.has_tls(),
                    .plaintext = access.options.plaintext};
  kMagic.copy(greeting.magic, sizeof greeting.magic);
  absl::string_view(kVersion).copy(greeting.version, sizeof greeting.version);
  NewNonce().copy(greeting.nonce, sizeof greeting.nonce);
  absl::StrCat(client.ToString(), " ", server.ToString()).copy(greeting.ends, sizeof greeting.ends);
  const uint64_t method = direct_method.empty() ? 0 : Fingerprint(direct_method);
  std::memcpy(greeting.direct_method, &method, sizeof method);
  return greeting;
}

bool IsDirect(const Greeting& own, const Greeting& other, bool encrypted) {
  const absl::string_view method = View(own.direct_method);
  return !encrypted && method == View(other.direct_method) &&
         method.find_first_not_of('\0') != absl::string_view::npos;
}

// Returns whether one user has both ends, with no proxy or tunnel between them. Such traffic never
// leaves the kernel.
bool IsPrivate(const Greeting& own, const Greeting& other, const absl::StatusOr<PeerUser>& user) {
  return user.value_or(PeerUser::kOther) == PeerUser::kSame && View(own.ends) == View(other.ends);
}

bool DemandsTls(const Greeting& own, const Greeting& other, const absl::StatusOr<PeerUser>& user) {
  if (own.has_certificate || !own.has_token) return own.has_certificate;
  // A trusted network is no reason to trust another user, who could pass the handshake on to a real
  // member of the job and then take over the connection.
  if (own.plaintext) return user.value_or(PeerUser::kOther) == PeerUser::kOther;
  return !IsPrivate(own, other, user);
}

// Returns what the two sides' settings disagree on, or null.
const char* Mismatch(const Greeting& client, const Greeting& server, bool is_private) {
  if (client.has_certificate != server.has_certificate) {
    return server.has_certificate
               ? "the job's certificates for TLS are needed; give --tls_ca, --tls_cert and "
                 "--tls_key"
               : "the caller has certificates for TLS, but the process it called has no --tls_cert";
  }
  if (client.has_token != server.has_token) return server.has_token ? kTokenNeeded : kNoTokenHere;
  if (client.plaintext == server.plaintext || !server.has_token || is_private) return nullptr;
  return server.plaintext ? "the process that was called has --plaintext, but the caller does not; "
                            "give it to all of a job's processes or to none"
                          : "the caller has --plaintext, but the process it called does not; give "
                            "it to all of a job's processes or to none";
}

// Returns the server's reason to refuse a client that has sent this greeting, or OK.
absl::Status CheckGreeting(const Greeting& client, const Greeting& server, bool is_private) {
  if (View(client.magic) != kMagic) return absl::UnauthenticatedError(kNoGreeting);
  GW_RETURN_IF_ERROR(CheckSameRelease(Text(client.version), kVersion));
  const char* mismatch = Mismatch(client, server, is_private);
  return mismatch == nullptr ? absl::OkStatus() : absl::UnauthenticatedError(mismatch);
}

std::string TicketOf(const Access& access, const std::string& transcript) {
  return "Ticket " + absl::BytesToHexString(Sign(access.job_key, "ticket", transcript));
}

}  // namespace

absl::StatusOr<Terms> GreetServer(const Access& access, const std::string& direct_method,
                                  int socket, const RoundTrip& round_trip) {
  const Endpoint near = LocalEnd(socket), far = RemoteEnd(socket);
  const Greeting own = NewGreeting(access, direct_method, near, far);
  GW_ASSIGN_OR_RETURN(const std::string reply, round_trip(Encode(own)));
  const Greeting server = Decode(reply);
  if (View(server.magic) != kMagic) return absl::UnavailableError(kNoGreeting);
  GW_RETURN_IF_ERROR(CheckSameRelease(kVersion, Text(server.version)));
  if (server.refusal[0] != 0) return absl::UnauthenticatedError(Text(server.refusal));

  const absl::StatusOr<PeerUser> user = FindPeerUser(near, far);
  GW_RETURN_IF_ERROR(access.CheckPeer(far, user));
  Terms terms{.encrypted = DemandsTls(own, server, user) || (own.has_token && server.demands_tls)};
  terms.direct = IsDirect(own, server, terms.encrypted);
  if (access.has_tls()) terms.certificate = std::string(View(server.certificate));
  if (!access.has_token()) return terms;

  const std::string transcript = Encode(own) + reply;
  GW_ASSIGN_OR_RETURN(const std::string proof,
                      round_trip(Sign(access.job_key, "client", transcript)));
  if (!SameSecret(proof, Sign(access.job_key, "server", transcript)))
    return absl::UnauthenticatedError(kWrongToken);
  terms.ticket = TicketOf(access, transcript);
  return terms;
}

size_t ServerHandshake::expected_bytes() const {
  return transcript_.empty() ? sizeof(Greeting) : kKeyBytes;
}

std::string ServerHandshake::Answer(const std::string& message) {
  if (transcript_.empty()) return AnswerGreeting(message);
  if (!SameSecret(message, Sign(access_.job_key, "client", transcript_))) {
    outcome_ = absl::UnauthenticatedError(kWrongToken);
    // A stranger gets no signature to test guesses against.
    return NewNonce();
  }
  terms_.ticket = TicketOf(access_, transcript_);
  outcome_ = terms_;
  return Sign(access_.job_key, "server", transcript_);
}

std::string ServerHandshake::AnswerGreeting(const std::string& message) {
  const Endpoint near = LocalEnd(socket_), far = RemoteEnd(socket_);
  const absl::StatusOr<PeerUser> user = FindPeerUser(near, far);
  const Greeting client = Decode(message);
  Greeting own = NewGreeting(access_, direct_method_, far, near);
  own.demands_tls = terms_.encrypted = DemandsTls(own, client, user);
  terms_.direct = IsDirect(own, client, terms_.encrypted);
  if (access_.has_tls())
    CertificateDigest(access_.certificate).copy(own.certificate, sizeof own.certificate);

  absl::Status verdict = CheckGreeting(client, own, IsPrivate(own, client, user));
  if (verdict.ok()) verdict = access_.CheckPeer(far, user);
  if (!verdict.ok()) {
    outcome_ = verdict;
    // The client tries again if it gets no reply.
    if (absl::IsUnavailable(verdict)) return "";
    verdict.message().copy(own.refusal, sizeof own.refusal);
  } else if (!access_.has_token()) {
    outcome_ = terms_;
  }
  transcript_ = message + Encode(own);
  return Encode(own);
}

}  // namespace gradwire
