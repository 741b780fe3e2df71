// An Access as gRPC takes it. Internal to the Transport.

#pragma once

#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>

#include "common/rpc/access.h"

namespace gradwire {

std::shared_ptr<grpc::ServerCredentials> ServerCredentialsOf(const Access& access);
std::shared_ptr<grpc::ChannelCredentials> ClientCredentialsOf(const Access& access,
                                                              const std::string& address);

}  // namespace gradwire
