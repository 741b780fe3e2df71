#include "common/transport/certificates.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <vector>

#include "absl/cleanup/cleanup.h"

namespace gradwire {
namespace {

Owned<BIO> Open(absl::string_view text) {
  return {BIO_new_mem_buf(text.data(), text.size()), BIO_vfree};
}

// OpenSSL would otherwise ask on the terminal.
int NoPassphrase(char*, int, int, void*) { return -1; }

absl::StatusOr<std::vector<Owned<X509>>> ReadCertificates(const Pem& pem) {
  const Owned<BIO> input = Open(pem.text);
  std::vector<Owned<X509>> certificates;
  while (X509* next = PEM_read_bio_X509(input.get(), nullptr, NoPassphrase, nullptr))
    certificates.emplace_back(next, X509_free);
  if (certificates.empty()) return Invalid(pem.origin, " holds no certificate in PEM form");
  return certificates;
}

Owned<EVP_PKEY> ReadKey(absl::string_view text) {
  return {PEM_read_bio_PrivateKey(Open(text).get(), nullptr, NoPassphrase, nullptr), EVP_PKEY_free};
}

}  // namespace

absl::Status CheckCredentials(const Pem& authority, const Pem& certificate, const Pem& key) {
  // Errors that stay on a thread's queue would be taken for those of its next connection.
  const absl::Cleanup clear = ERR_clear_error;
  GW_ASSIGN_OR_RETURN(const auto roots, ReadCertificates(authority));
  GW_ASSIGN_OR_RETURN(const auto chain, ReadCertificates(certificate));
  const Owned<EVP_PKEY> secret = ReadKey(key.text);
  if (!secret) return Invalid(key.origin, " holds no private key in PEM form without a passphrase");
  if (X509_check_private_key(chain[0].get(), secret.get()) != 1)
    return Invalid(key.origin, " is not the key of ", certificate.origin);

  const Owned<X509_STORE> store(X509_STORE_new(), X509_STORE_free);
  for (const Owned<X509>& root : roots) X509_STORE_add_cert(store.get(), root.get());
  const Owned<STACK_OF(X509)> between(sk_X509_new_null(),
                                      [](STACK_OF(X509) * all) { sk_X509_free(all); });
  for (const Owned<X509>& link : chain) sk_X509_push(between.get(), link.get());
  const Owned<X509_STORE_CTX> check(X509_STORE_CTX_new(), X509_STORE_CTX_free);
  X509_STORE_CTX_init(check.get(), store.get(), chain[0].get(), between.get());
  if (X509_verify_cert(check.get()) == 1) return absl::OkStatus();
  return Invalid(certificate.origin, " is not valid under ", authority.origin, ": ",
                 X509_verify_cert_error_string(X509_STORE_CTX_get_error(check.get())));
}

absl::Status CheckCertificateName(absl::string_view certificate, const std::string& host) {
  const absl::Cleanup clear = ERR_clear_error;
  GW_ASSIGN_OR_RETURN(const auto chain, ReadCertificates({"the peer's chain", certificate}));
  const auto names = [&](const char* name) {
    return X509_check_host(chain[0].get(), name, 0, 0, nullptr) == 1;
  };
  if (names(kAnyHostName) || names(host.c_str()) ||
      X509_check_ip_asc(chain[0].get(), host.c_str(), 0) == 1) {
    return absl::OkStatus();
  }
  return absl::UnauthenticatedError(
      absl::StrCat("its certificate is neither for ", host, " nor for the name ", kAnyHostName));
}

bool DemandMutualTls(const TlsIdentity& identity, SSL_CTX* server) {
  const absl::Cleanup clear = ERR_clear_error;
  const auto roots = ReadCertificates({"", identity.authority});
  const auto chain = ReadCertificates({"", identity.certificate});
  if (!roots.ok() || !chain.ok() || !SSL_CTX_use_certificate(server, chain->front().get()))
    return false;
  for (size_t i = 1; i < chain->size(); ++i) SSL_CTX_add1_chain_cert(server, (*chain)[i].get());
  for (const Owned<X509>& root : *roots)
    X509_STORE_add_cert(SSL_CTX_get_cert_store(server), root.get());
  SSL_CTX_set_verify(server, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  // A client that tried to resume a session would fail without this.
  SSL_CTX_set_session_id_context(server, reinterpret_cast<const unsigned char*>(kAnyHostName),
                                 sizeof kAnyHostName);
  return SSL_CTX_set_min_proto_version(server, TLS1_2_VERSION) &&
         SSL_CTX_use_PrivateKey(server, ReadKey(identity.key).get());
}

std::string CertificateDigest(absl::string_view chain) {
  const absl::Cleanup clear = ERR_clear_error;
  const auto certificates = ReadCertificates({"", chain});
  unsigned char digest[EVP_MAX_MD_SIZE];
  unsigned size = 0;
  if (certificates.ok()) X509_digest(certificates->front().get(), EVP_sha256(), digest, &size);
  return {digest, digest + size};
}

}  // namespace gradwire
