#include "common/transport/access.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "common/base/fingerprint.h"
#include "common/base/machine.h"
#include "common/transport/derived_certificates.h"
#include "common/transport/keys.h"

namespace gradwire {
namespace {

struct FileFlag {
  const char* name;
  const char* variable;
  std::string AccessOptions::*path;
  std::string Access::*contents;
  const char* help;
};

constexpr FileFlag kFileFlags[] = {
    {"token_file", env::kTokenFile, &AccessOptions::token_file, &Access::token,
     "A file with the job's secret. It keeps others out, and encrypts the traffic between hosts."},
    {"tls_ca", env::kTlsCa, &AccessOptions::tls_ca, &Access::authority,
     "For mutual TLS: the PEM certificate of the authority that signs the job's certificates."},
    {"tls_cert", env::kTlsCert, &AccessOptions::tls_cert, &Access::certificate,
     "This process's certificate, for its host or for the name gradwire."},
    {"tls_key", env::kTlsKey, &AccessOptions::tls_key, &Access::key,
     "That certificate's private key."}};

struct SwitchFlag {
  const char* name;
  const char* variable;
  bool AccessOptions::*value;
  const char* help;
};

constexpr SwitchFlag kSwitchFlags[] = {
    {"insecure", env::kInsecure, &AccessOptions::insecure,
     "With no token or certificate, let anyone in: other users, and other machines."},
    {"plaintext", env::kPlaintext, &AccessOptions::plaintext,
     "Leave the traffic between hosts unencrypted, on a trusted network. The token is still not "
     "sent."}};

absl::Status CleanToken(std::string& token) {
  // A stock client sends it as a header.
  constexpr size_t kMaxLength = 1024;
  absl::StripAsciiWhitespace(&token);
  if (token.empty()) return Invalid("it holds no token");
  if (token.size() <= kMaxLength && std::all_of(token.begin(), token.end(), absl::ascii_isprint))
    return absl::OkStatus();
  return Invalid("a token is one line of at most ", kMaxLength, " ASCII characters");
}

}  // namespace

void AddAccessFlags(FlagSet& flags, AccessOptions& options) {
  flags.BeginSection("Who may connect");
  for (const FileFlag& flag : kFileFlags)
    flags.Add(flag.name, &(options.*flag.path), absl::StrCat(flag.help, " [$", flag.variable, "]"));
  for (const SwitchFlag& flag : kSwitchFlags) {
    flags.Add(flag.name, &(options.*flag.value),
              absl::StrCat(flag.help, " [$", flag.variable, "]"));
  }
}

absl::Status ReadAccessVariables(AccessOptions& options) {
  for (const FileFlag& flag : kFileFlags) {
    if ((options.*flag.path).empty()) ReadText(flag.variable, options.*flag.path);
  }
  for (const SwitchFlag& flag : kSwitchFlags) {
    std::optional<bool> value;
    GW_RETURN_IF_ERROR(ReadVariable(flag.variable, value));
    options.*flag.value |= value.value_or(false);
  }
  return absl::OkStatus();
}

Environment AccessVariables(const AccessOptions& options) {
  Environment variables;
  for (const FileFlag& flag : kFileFlags) {
    const std::string& path = options.*flag.path;
    if (std::error_code ignored; !path.empty())
      variables[flag.variable] = std::filesystem::absolute(path, ignored);
  }
  for (const SwitchFlag& flag : kSwitchFlags) {
    if (options.*flag.value) variables.emplace(flag.variable, "1");
  }
  return variables;
}

std::string NewToken() {
  std::string token;
  for (int i = 0; i < 4; ++i) token += ToHex(RandomId());
  return token;
}

absl::StatusOr<Access> Access::Load(const AccessOptions& options) {
  if (options.tls_ca.empty() != options.tls_cert.empty() ||
      options.tls_ca.empty() != options.tls_key.empty()) {
    return Invalid("TLS needs all of --tls_ca, --tls_cert and --tls_key");
  }
  if (options.plaintext && !options.tls_ca.empty())
    return Invalid("give --plaintext or certificates for TLS, not both");
  Access access{options};
  for (const FileFlag& flag : kFileFlags) {
    if ((options.*flag.path).empty()) continue;
    absl::StatusOr<std::string> contents = ReadFile(options.*flag.path, 1 << 20);
    GW_RETURN_IF_ERROR(Annotate(contents.status(), absl::StrCat("--", flag.name)));
    access.*flag.contents = *std::move(contents);
  }
  if (!options.token_file.empty()) {
    const std::string flag = "--token_file=" + options.token_file;
    GW_RETURN_IF_ERROR(Annotate(CleanToken(access.token), flag));
    absl::StatusOr<std::string> job_key = KeyOfToken(access.token);
    GW_RETURN_IF_ERROR(Annotate(job_key.status(), flag));
    access.job_key = *std::move(job_key);
  }
  if (!options.tls_ca.empty()) {
    GW_RETURN_IF_ERROR(CheckCredentials({"--tls_ca=" + options.tls_ca, access.authority},
                                        {"--tls_cert=" + options.tls_cert, access.certificate},
                                        {"--tls_key=" + options.tls_key, access.key}));
  }
  return access;
}

absl::StatusOr<Access> Access::Resolve(AccessOptions options) {
  GW_RETURN_IF_ERROR(ReadAccessVariables(options));
  return Load(options);
}

TlsIdentity Access::Identity() const {
  GW_CHECK(has_tls() || has_token());
  return has_tls() ? TlsIdentity{authority, certificate, key} : DeriveIdentity(job_key);
}

absl::Status Access::CheckListen(const Endpoint& endpoint) const {
  if (has_token() || has_tls() || options.insecure || !ReachesBeyondLoopback(endpoint.host))
    return absl::OkStatus();
  return Invalid("anyone could connect to ", endpoint.host,
                 ", which is not loopback; give --token_file, or --tls_ca, --tls_cert and "
                 "--tls_key, or else --insecure (for a script: ",
                 env::kTokenFile, " and its kin)");
}

absl::Status Access::CheckPeer(const Endpoint& peer, const absl::StatusOr<PeerUser>& user) const {
  if (has_token() || has_tls() || options.insecure) return absl::OkStatus();
  if (!user.ok() || *user == PeerUser::kSame) return user.status();
  return absl::UnauthenticatedError(absl::StrCat(
      "the process at ", peer.ToString(),
      *user == PeerUser::kRemote ? " is on another host" : " is another user's",
      ", and a job with no token is for one user on one host; give all of its processes the same "
      "--token_file, or else --insecure"));
}

absl::Status Access::CheckUnencrypted(const Endpoint& peer,
                                      const absl::StatusOr<PeerUser>& user) const {
  if (has_tls() || (has_token() && user.ok() && *user == PeerUser::kRemote)) {
    return absl::UnauthenticatedError(
        "it does not use TLS, as a stock client has to here; or it is Gradwire 0.1.0, and a job's "
        "processes must be upgraded together");
  }
  return CheckPeer(peer, user);
}

absl::Status Access::Admit(absl::string_view authorization, bool certified) const {
  if (SameSecret(authorization, has_token() ? "Bearer " + token : "") || (certified && !has_tls()))
    return absl::OkStatus();
  return absl::UnauthenticatedError(!has_token()            ? kNoTokenHere
                                    : authorization.empty() ? kTokenNeeded
                                                            : kWrongToken);
}

}  // namespace gradwire
