#include "common/rpc/access.h"

#include <openssl/crypto.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "common/base/fingerprint.h"
#include "common/base/machine.h"
#include "common/rpc/certificates.h"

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
     "A file with the job's secret, which every caller must show."},
    {"tls_ca", env::kTlsCa, &AccessOptions::tls_ca, &Access::authority,
     "For mutual TLS: the PEM certificate of the authority that signs the job's certificates."},
    {"tls_cert", env::kTlsCert, &AccessOptions::tls_cert, &Access::certificate,
     "This process's certificate, for its host or for the name gradwire."},
    {"tls_key", env::kTlsKey, &AccessOptions::tls_key, &Access::key,
     "That certificate's private key."}};

absl::Status CleanToken(std::string& token) {
  // It travels as a header.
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
  flags.Add(
      "insecure", &options.insecure,
      absl::StrCat("Do without a token and TLS, even beyond loopback. [$", env::kInsecure, "]"));
}

absl::Status ReadAccessVariables(AccessOptions& options) {
  for (const FileFlag& flag : kFileFlags) {
    if ((options.*flag.path).empty()) ReadText(flag.variable, options.*flag.path);
  }
  std::optional<bool> insecure;
  GW_RETURN_IF_ERROR(ReadVariable(env::kInsecure, insecure));
  options.insecure |= insecure.value_or(false);
  return absl::OkStatus();
}

Environment AccessVariables(const AccessOptions& options) {
  Environment variables;
  for (const FileFlag& flag : kFileFlags) {
    const std::string& path = options.*flag.path;
    if (std::error_code ignored; !path.empty())
      variables[flag.variable] = std::filesystem::absolute(path, ignored);
  }
  if (options.insecure) variables.emplace(env::kInsecure, "1");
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
  Access access{options};
  for (const FileFlag& flag : kFileFlags) {
    if ((options.*flag.path).empty()) continue;
    absl::StatusOr<std::string> contents = ReadFile(options.*flag.path, 1 << 20);
    GW_RETURN_IF_ERROR(Annotate(contents.status(), absl::StrCat("--", flag.name)));
    access.*flag.contents = *std::move(contents);
  }
  if (!options.token_file.empty())
    GW_RETURN_IF_ERROR(Annotate(CleanToken(access.token), "--token_file=" + options.token_file));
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

absl::Status Access::CheckListen(const Endpoint& endpoint) const {
  if (!token.empty() || has_tls() || options.insecure || !ReachesBeyondLoopback(endpoint.host))
    return absl::OkStatus();
  return Invalid("anyone could connect to ", endpoint.host,
                 ", which is not loopback; give --token_file, or --tls_ca, --tls_cert and "
                 "--tls_key, or else --insecure (for a script: ",
                 env::kTokenFile, " and its kin)");
}

absl::Status Access::Admit(absl::string_view authorization) const {
  const std::string own = Authorization();
  if (authorization.size() == own.size() &&
      CRYPTO_memcmp(authorization.data(), own.data(), own.size()) == 0) {
    return absl::OkStatus();
  }
  // A caller with a token believes the job to be closed, and must learn that it is not.
  return absl::UnauthenticatedError(
      own.empty()             ? "the caller has a token, but this process has no --token_file"
      : authorization.empty() ? "the job's token is needed; give --token_file"
                              : "the token is not this job's");
}

}  // namespace gradwire
