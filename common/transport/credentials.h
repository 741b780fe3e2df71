// Turns a TlsIdentity into gRPC's credentials. This is internal to the Transport.

#pragma once

#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>

#include "common/transport/access.h"

namespace gradwire {

std::shared_ptr<grpc::ServerCredentials> ServerCredentialsOf(const TlsIdentity& identity);

// The server's certificate must be for `host`, and must have the `digest` unless that is empty.
std::shared_ptr<grpc::ChannelCredentials> ClientCredentialsOf(const TlsIdentity& identity,
                                                              const std::string& host,
                                                              const std::string& digest);

}  // namespace gradwire
