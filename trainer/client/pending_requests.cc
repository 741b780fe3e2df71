#include "trainer/client/pending_requests.h"

#include "trainer/coordinator/coordinator.h"

namespace gradwire {

void PendingRequests::Add(Request request, std::set<uint32_t> links) {
  for (const uint32_t link : links) SendIfReady(link, request);
  const uint64_t id = request.body.id();
  entries_[id] = {std::move(request), std::move(links)};
}

void PendingRequests::SendIfReady(uint32_t link, const Request& request) {
  // Only the Coordinator's requests may come before the view.
  const Link::State state = links_[link].state;
  const bool coordinates = request.body.id() >= Coordinator::kFirstRequestId;
  if (state != Link::kInView && !(coordinates && state == Link::kJoined)) return;
  wire::TrainerMessage message;
  message.set_generation(view_.generation());
  *message.mutable_request() = request.body;
  links_.Send(link, message, request.payload);
}

void PendingRequests::SendAgain(uint32_t link) {
  for (const auto& [id, entry] : entries_) {
    if (entry.links.contains(link)) SendIfReady(link, entry.request);
  }
}

absl::Status PendingRequests::Answered(uint32_t link, const wire::Response& response,
                                       const Payload& payload) {
  const auto found = entries_.find(response.id());
  if (found == entries_.end()) return absl::OkStatus();
  Entry& entry = found->second;
  if (entry.request.partition != links_[link].partition)
    return Invalid("it answers another's request");
  if (entry.links.erase(link) == 0) return absl::OkStatus();
  const wire::Response earlier = entry.response ? entry.response->body : wire::Response();
  if (earlier.has_state_hash() && response.has_state_hash() &&
      earlier.state_hash() != response.state_hash()) {
    wire::Response failure;
    failure.set_result(wire::Response::RESULT_FAILED);
    failure.set_error(absl::StrCat("its replica on ", links_.Name(link),
                                   " has another state than the others; a pserver's memory or "
                                   "processor may be faulty"));
    entry.response = {failure};
  } else if (earlier.result() == wire::Response::RESULT_DONE && !earlier.has_file() &&
             (response.has_file() || response.has_state_hash() ||
              response.result() != wire::Response::RESULT_DONE || !earlier.has_state_hash())) {
    entry.response = {response, payload};
  }
  return absl::OkStatus();
}

void PendingRequests::Drop(uint32_t link, uint32_t substitute) {
  for (auto& [id, entry] : entries_) {
    if (entry.links.erase(link) == 0 || !entry.links.empty() || entry.response) continue;
    entry.links.insert(substitute);
    SendIfReady(substitute, entry.request);
  }
}

}  // namespace gradwire
