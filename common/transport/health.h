// gRPC's health protocol, grpc.health.v1. The library's own service starts polling threads that
// take the sockets over from the thread that serves the streams, which slows every large step.

#pragma once

#include <string>

#include "common/transport/frame.h"

namespace gradwire {

inline constexpr char kHealthCheckMethod[] = "/grpc.health.v1.Health/Check";
inline constexpr char kHealthWatchMethod[] = "/grpc.health.v1.Health/Watch";

// HealthCheckResponse messages.
inline constexpr char kHealthServing[] = "\x08\x01";
inline constexpr char kHealthServiceUnknown[] = "\x08\x03";

// Whether a HealthCheckRequest asks about the whole server, or about the service of `method`.
inline bool AsksAbout(const Frame& request, const std::string& method) {
  const std::string service = method.substr(1, method.rfind('/') - 1);
  const auto names = [&](const std::string& name) {
    return request.header == std::string{'\x0a', static_cast<char>(name.size())} + name;
  };
  return request.header.empty() || names("") || names(service);
}

}  // namespace gradwire
