#include "trainer/client/posts.h"

namespace gradwire {

absl::Status Post(ParameterStore& store, const wire::PostKey& key, std::string bytes) {
  const auto owner = std::make_shared<const std::string>(std::move(bytes));
  Request request;
  *request.body.mutable_post() = key;
  request.payload.Append({*owner, owner});
  return store.Send({request}).status();
}

absl::StatusOr<std::string> ReadPost(ParameterStore& store, const wire::PostKey& key) {
  Request request;
  *request.body.mutable_read_post() = key;
  GW_ASSIGN_OR_RETURN(const std::vector<Response> responses, store.Send({request}));
  std::string bytes(responses[0].payload.size(), 0);
  PayloadReader(responses[0].payload).CopyTo(bytes.data(), bytes.size());
  return bytes;
}

absl::StatusOr<std::string> AwaitPost(ParameterStore& store, const wire::PostKey& key) {
  constexpr absl::Duration kLongestPause = absl::Milliseconds(50);
  for (absl::Duration pause = absl::Milliseconds(1);; pause = std::min(2 * pause, kLongestPause)) {
    GW_ASSIGN_OR_RETURN(std::string bytes, ReadPost(store, key));
    if (!bytes.empty()) return bytes;
    GW_RETURN_IF_ERROR(store.AwaitTrouble(pause));
  }
}

}  // namespace gradwire
