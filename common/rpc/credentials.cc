#include "common/rpc/credentials.h"

#include "common/rpc/certificates.h"

namespace gradwire {
namespace {

namespace tls = grpc::experimental;

// gRPC has checked the signatures by then.
class NameVerifier : public tls::ExternalCertificateVerifier {
 public:
  explicit NameVerifier(std::string host) : host_(std::move(host)) {}

  bool Verify(tls::TlsCustomVerificationCheckRequest* request, std::function<void(grpc::Status)>,
              grpc::Status* verdict) override {
    const grpc::string_ref certificate = request->peer_cert();
    const absl::Status status =
        CheckCertificateName({certificate.data(), certificate.size()}, host_);
    if (!status.ok()) *verdict = {grpc::UNAUTHENTICATED, std::string(status.message())};
    return true;
  }

  void Cancel(tls::TlsCustomVerificationCheckRequest*) override {}

 private:
  const std::string host_;
};

}  // namespace

std::shared_ptr<grpc::ServerCredentials> ServerCredentialsOf(const Access& access) {
  if (!access.has_tls()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = access.authority;
  options.pem_key_cert_pairs.push_back({access.key, access.certificate});
  return grpc::SslServerCredentials(options);
}

std::shared_ptr<grpc::ChannelCredentials> ClientCredentialsOf(const Access& access,
                                                              const std::string& address) {
  if (!access.has_tls()) return grpc::InsecureChannelCredentials();
  tls::TlsChannelCredentialsOptions options;
  options.set_certificate_provider(std::make_shared<tls::StaticDataCertificateProvider>(
      access.authority, std::vector<tls::IdentityKeyCertPair>{{access.key, access.certificate}}));
  options.watch_root_certs();
  options.watch_identity_key_cert_pairs();
  options.set_certificate_verifier(tls::ExternalCertificateVerifier::Create<NameVerifier>(
      ParseEndpoint(address).value_or(Endpoint()).host));
  options.set_check_call_host(false);
  return tls::TlsCredentials(options);
}

}  // namespace gradwire
