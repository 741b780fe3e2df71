#include "common/transport/credentials.h"

#include "common/transport/certificates.h"

namespace gradwire {
namespace {

namespace tls = grpc::experimental;

// Checks whom a server's certificate is for, after gRPC has checked its signatures.
class ServerVerifier : public tls::ExternalCertificateVerifier {
 public:
  ServerVerifier(std::string host, std::string digest)
      : host_(std::move(host)), digest_(std::move(digest)) {}

  bool Verify(tls::TlsCustomVerificationCheckRequest* request, std::function<void(grpc::Status)>,
              grpc::Status* verdict) override {
    const absl::string_view certificate(request->peer_cert().data(), request->peer_cert().size());
    absl::Status status = CheckCertificateName(certificate, host_);
    // Another job with the same authority must not get the ticket by passing the handshake on.
    if (!digest_.empty() && CertificateDigest(certificate) != digest_)
      status.Update(Refused("its certificate is not the one that its greeting named"));
    if (!status.ok()) *verdict = {grpc::UNAUTHENTICATED, std::string(status.message())};
    return true;
  }

  void Cancel(tls::TlsCustomVerificationCheckRequest*) override {}

 private:
  const std::string host_;
  const std::string digest_;
};

}  // namespace

std::shared_ptr<grpc::ServerCredentials> ServerCredentialsOf(const TlsIdentity& identity) {
  grpc::SslServerCredentialsOptions options(
      GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = identity.authority;
  options.pem_key_cert_pairs.push_back({identity.key, identity.certificate});
  return grpc::SslServerCredentials(options);
}

std::shared_ptr<grpc::ChannelCredentials> ClientCredentialsOf(const TlsIdentity& identity,
                                                              const std::string& host,
                                                              const std::string& digest) {
  tls::TlsChannelCredentialsOptions options;
  options.set_certificate_provider(std::make_shared<tls::StaticDataCertificateProvider>(
      identity.authority,
      std::vector<tls::IdentityKeyCertPair>{{identity.key, identity.certificate}}));
  options.watch_root_certs();
  options.watch_identity_key_cert_pairs();
  options.set_certificate_verifier(
      tls::ExternalCertificateVerifier::Create<ServerVerifier>(host, digest));
  options.set_check_call_host(false);
  return tls::TlsCredentials(options);
}

}  // namespace gradwire
