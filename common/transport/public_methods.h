#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "common/base/status.h"

namespace gradwire {

// The methods that stock gRPC clients may call: gRPC's health service, and those that the
// Transport's owner has added. It only computes replies, and is internal to the Transport.
//
// gRPC has a health service of its own, but that starts polling threads which take the sockets over
// from the thread that serves the streams, and so slows every large step.
class PublicMethods {
 public:
  struct Reply {
    // The serialized response, unless the call has failed.
    std::optional<std::string> response;
    // The status with which the call ends. If there is none, it stays open until one side ends it.
    std::optional<absl::Status> status;
  };

  // The health service then reports this name as serving, as it always does the empty name.
  void AddHealthyService(const std::string& name) { healthy_services_.insert(name); }
  // Adds a unary method whose request says nothing.
  void Add(const std::string& method, std::function<std::string()> respond);

  bool Has(const std::string& method) const;
  // The method must be one that it has.
  Reply Call(const std::string& method, const std::string& request) const;

 private:
  std::set<std::string> healthy_services_ = {""};
  std::map<std::string, std::function<std::string()>> added_methods_;
};

}  // namespace gradwire
