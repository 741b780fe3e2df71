#pragma once

#include <map>
#include <set>

#include "trainer/client/links.h"
#include "trainer/client/parameter_store.h"

namespace gradwire {

// A trainer's requests, from when they are made until their responses are taken. A request is sent
// again on each new stream, and has its response once all its links have answered or been dropped.
// Where replicas answer differently, a failure counts first, then a file, and then a hash.
class PendingRequests {
 public:
  // `links` and `view` must outlive it.
  PendingRequests(Links& links, const wire::ClusterView& view) : links_(links), view_(view) {}

  // The request has its id. It leaves at once on those of the links that are ready for it.
  void Add(Request request, std::set<uint32_t> links);
  // The link has a new stream, or has come into the view.
  void SendAgain(uint32_t link);
  // An error means that the pserver broke the protocol.
  absl::Status Answered(uint32_t link, const wire::Response& response, const Payload& payload);
  // The link will answer no more. What only it was asked goes to `substitute`.
  void Drop(uint32_t link, uint32_t substitute);
  // Forgets the requests from this id on.
  void ForgetFrom(uint64_t id) { entries_.erase(entries_.lower_bound(id), entries_.end()); }

  bool HasResponse(uint64_t id) const {
    return entries_.contains(id) && entries_.at(id).links.empty();
  }
  // The request must have its response.
  Response Take(uint64_t id) { return entries_.extract(id).mapped().response.value_or(Response()); }

 private:
  struct Entry {
    Request request;
    // The links that have not answered yet.
    std::set<uint32_t> links;
    std::optional<Response> response;
  };

  void SendIfReady(uint32_t link, const Request& request);

  Links& links_;
  const wire::ClusterView& view_;
  // By id.
  std::map<uint64_t, Entry> entries_;
};

}  // namespace gradwire
