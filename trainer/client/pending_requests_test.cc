#include "trainer/client/pending_requests.h"

#include "common/base/testing.h"

namespace gradwire {
namespace {

// The response to a request for a state hash, which the two replicas of partition 0 answer.
wire::Response AnsweredWith(uint64_t first_hash, uint64_t second_hash) {
  const SessionOptions options{.roster = FirstRoster({"a:1", "b:2"}, 1, 2)};
  v1::Plan plan;
  plan.add_pservers();
  plan.add_pservers();
  Links links(options, plan, absl::Time());
  const wire::ClusterView view;
  PendingRequests requests(links, view);
  requests.Add({}, {0, 2});
  for (const auto& [link, hash] : {std::pair(0, first_hash), {2, second_hash}}) {
    EXPECT_FALSE(requests.HasResponse(0));
    wire::Response response;
    response.set_state_hash(hash);
    EXPECT_OK(requests.Answered(link, response, {}));
  }
  return requests.Take(0).body;
}

TEST(PendingRequestsTest, ReplicasMustHaveTheSameStateHash) {
  EXPECT_EQ(AnsweredWith(7, 7).result(), wire::Response::RESULT_DONE);
  EXPECT_EQ(AnsweredWith(7, 7).state_hash(), 7);
  EXPECT_EQ(AnsweredWith(7, 8).result(), wire::Response::RESULT_FAILED);
  EXPECT_THAT(AnsweredWith(7, 8).error(), testing::HasSubstr("pserver 1 (b:2) has another state"));
}

}  // namespace
}  // namespace gradwire
