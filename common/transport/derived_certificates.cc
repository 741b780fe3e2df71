#include "common/transport/derived_certificates.h"

#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <initializer_list>
#include <utility>

#include "absl/strings/escaping.h"
#include "common/transport/keys.h"

namespace gradwire {
namespace {

using Extensions = std::initializer_list<std::pair<int, const char*>>;

Owned<EVP_PKEY> DeriveKey(const std::string& job_key, absl::string_view purpose) {
  std::string scalar = Sign(job_key, purpose);
  // This keeps the number below the order of the curve.
  scalar[0] &= 0x7f;
  // This is RFC 5915's ECPrivateKey on P-256, whose public key OpenSSL computes.
  const std::string der = absl::HexStringToBytes("30310201010420") + scalar +
                          absl::HexStringToBytes("a00a06082a8648ce3d030107");
  const auto* next = reinterpret_cast<const unsigned char*>(der.data());
  Owned<EVP_PKEY> key(d2i_PrivateKey(EVP_PKEY_EC, nullptr, &next, der.size()), EVP_PKEY_free);
  CheckOpenSsl(key != nullptr);
  return key;
}

// The certificate has no issuer or signature yet.
Owned<X509> Draft(const char* name, int serial, EVP_PKEY* key) {
  Owned<X509> draft(X509_new(), X509_free);
  X509* raw = draft.get();
  CheckOpenSsl(raw != nullptr && X509_set_version(raw, X509_VERSION_3) &&
               ASN1_INTEGER_set(X509_get_serialNumber(raw), serial) &&
               ASN1_TIME_set_string_X509(X509_getm_notBefore(raw), "19700101000000Z") &&
               ASN1_TIME_set_string_X509(X509_getm_notAfter(raw), "99991231235959Z") &&
               X509_NAME_add_entry_by_txt(X509_get_subject_name(raw), "CN", MBSTRING_ASC,
                                          reinterpret_cast<const unsigned char*>(name), -1, -1,
                                          0) &&
               X509_set_pubkey(raw, key));
  return draft;
}

void Issue(X509* draft, X509* issuer, EVP_PKEY* issuer_key, Extensions extensions) {
  CheckOpenSsl(X509_set_issuer_name(draft, X509_get_subject_name(issuer)));
  X509V3_CTX context{};
  X509V3_set_ctx(&context, issuer, draft, nullptr, nullptr, 0);
  for (const auto& [kind, value] : extensions) {
    const Owned<X509_EXTENSION> extension(X509V3_EXT_nconf_nid(nullptr, &context, kind, value),
                                          X509_EXTENSION_free);
    CheckOpenSsl(extension != nullptr && X509_add_ext(draft, extension.get(), -1));
  }
  CheckOpenSsl(X509_sign(draft, issuer_key, EVP_sha256()) > 0);
}

template <typename Write>
std::string AsPem(const Write& write) {
  const Owned<BIO> output(BIO_new(BIO_s_mem()), BIO_vfree);
  CheckOpenSsl(output != nullptr && write(output.get()));
  char* text = nullptr;
  const size_t size = BIO_get_mem_data(output.get(), &text);
  return {text, size};
}

}  // namespace

TlsIdentity DeriveIdentity(const std::string& job_key) {
  const Owned<EVP_PKEY> root_key = DeriveKey(job_key, "authority");
  const Owned<X509> root = Draft("gradwire job", 1, root_key.get());
  Issue(root.get(), root.get(), root_key.get(),
        {{NID_basic_constraints, "critical,CA:TRUE"},
         {NID_key_usage, "critical,keyCertSign"},
         {NID_subject_key_identifier, "hash"}});
  const Owned<EVP_PKEY> key = DeriveKey(job_key, "member");
  const Owned<X509> member = Draft(kAnyHostName, 2, key.get());
  const std::string name = absl::StrCat("DNS:", kAnyHostName);
  Issue(member.get(), root.get(), root_key.get(),
        {{NID_basic_constraints, "critical,CA:FALSE"},
         {NID_subject_alt_name, name.c_str()},
         {NID_authority_key_identifier, "keyid"}});
  return {AsPem([&](BIO* out) { return PEM_write_bio_X509(out, root.get()); }),
          AsPem([&](BIO* out) { return PEM_write_bio_X509(out, member.get()); }),
          AsPem([&](BIO* out) {
            return PEM_write_bio_PrivateKey(out, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
          })};
}

}  // namespace gradwire
