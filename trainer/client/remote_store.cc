#include "trainer/client/remote_store.h"

#include "common/rows/encoding.h"

namespace gradwire {
namespace {

class RemoteStore : public ParameterStore {
 public:
  RemoteStore(SessionOptions options, StoreContents contents, Runtime& runtime)
      : plan_(contents.plan), driver_(runtime.Drive(std::move(options), std::move(contents))) {}

  absl::StatusOr<wire::ClusterView> Start() override {
    wire::ClusterView view;
    GW_RETURN_IF_ERROR(Await([&](Session& session) {
      session.exchange().TakeArrivals();
      if (session.idle()) view = session.view();
      return session.idle();
    }));
    version_ = view.version();
    return view;
  }

  absl::Status AwaitTrouble(absl::Duration patience) override {
    absl::Status trouble;
    const auto is_over = [&](Session& session) {
      trouble = session.result().value_or(absl::OkStatus());
      return session.result().has_value();
    };
    driver_->Await(is_over, patience);
    return trouble;
  }

  void Push(uint32_t tensor, const float* gradient, size_t ready) override {
    driver_->Post([=](Session& s) { s.Push(tensor, gradient, ready); });
  }

  void PushRows(std::vector<Rows> gradients) override {
    if (const absl::Status size = CheckRowsFit(plan_, gradients); !size.ok()) return Abort(size);
    driver_->Post([rows = std::move(gradients)](Session& s) { s.PushRows(rows); });
  }

  void Commit(wire::Commit commit) override {
    // It can be lazy, since a push or a wait follows.
    driver_->Post([own = std::move(commit)](Session& s) { s.Commit(own); }, true);
  }

  absl::StatusOr<bool> AwaitBlocks(const OnBlock& on_block) override {
    std::vector<const v1::Block*> arrivals;
    bool open = true;
    GW_RETURN_IF_ERROR(Await([&](Session& session) {
      open = StepIsOpen(session);
      if (!open) totals_ = session.exchange().totals();
      arrivals = session.exchange().TakeArrivals();
      return !open || (on_block && !arrivals.empty());
    }));
    for (size_t i = 0; on_block && i < arrivals.size(); ++i) on_block(*arrivals[i]);
    return open;
  }

  absl::StatusOr<wire::StepTotals> AwaitStep(const OnBlock& on_block) override {
    for (bool open = true; open;) {
      GW_ASSIGN_OR_RETURN(open, AwaitBlocks(on_block));
    }
    ++version_;
    return totals_;
  }

  bool StepEndsWithin(absl::Duration patience) override {
    bool ended = false;
    const auto has_ended = [&](Session& session) {
      return ended = session.result().has_value() || !StepIsOpen(session);
    };
    driver_->Await(has_ended, patience);
    return ended;
  }

  std::optional<uint64_t> stop_after() override {
    std::optional<uint64_t> step;
    driver_->Await([&](Session& session) { return step = session.stop_after(), true; });
    return step;
  }

  absl::Status ReadRows(absl::Span<const RowQuery> queries, bool training) override {
    std::vector<Rows> ids;
    for (const RowQuery& query : queries) ids.push_back({query.table, query.ids});
    GW_RETURN_IF_ERROR(CheckRowsFit(plan_, ids));
    std::vector<Request> requests;
    for (int i = 0; i < plan_.pservers_size(); ++i) {
      auto& [partition, body, payload] = requests.emplace_back(Request{uint32_t(i)});
      body.mutable_read_rows()->set_training(training);
      AppendQueries(queries, plan_.pservers(i), *body.mutable_read_rows()->mutable_rows(), payload);
      if (payload.size() == 0) requests.pop_back();
    }
    GW_ASSIGN_OR_RETURN(const std::vector<Response> responses, Send(requests));
    for (size_t i = 0; i < responses.size(); ++i) {
      const uint32_t from = requests[i].partition;
      const absl::Status copied = CopyRows(responses[i].payload, plan_.pservers(from), queries);
      if (!copied.ok()) return Annotate(copied, absl::StrCat("pserver ", from));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<Response>> Send(std::vector<Request> requests) override {
    const size_t count = requests.size();
    // The ids are shared, since the command may run after a failure has ended this call.
    const auto ids = std::make_shared<std::vector<uint64_t>>();
    const auto send = [ids, all = std::move(requests)](Session& session) {
      for (const Request& request : all) ids->push_back(session.Send(request));
    };
    driver_->Post(send, true);
    std::vector<Response> responses;
    GW_RETURN_IF_ERROR(Await([&](Session& session) {
      PendingRequests& pending = session.requests();
      while (responses.size() < ids->size() && pending.HasResponse((*ids)[responses.size()]))
        responses.push_back(pending.Take((*ids)[responses.size()]));
      return responses.size() == count;
    }));
    return responses;
  }

  absl::Status Finish() override {
    driver_->Post(&Session::Finish);
    return AwaitTrouble(absl::InfiniteDuration());
  }

  void Abort(const absl::Status& cause) override {
    driver_->Post([cause](Session& session) { session.Abort(cause); });
  }

 private:
  bool StepIsOpen(Session& session) const {
    return !session.idle() || session.exchange().step() <= version_;
  }

  // Waits for a condition, which has no deadline of its own: the session has those. An error says
  // why the session has ended first.
  absl::Status Await(SessionDriver::Condition condition) {
    absl::Status status;
    driver_->Await([&](Session& session) {
      const std::optional<absl::Status>& result = session.result();
      if (result) status = result->ok() ? Refused("the job has finished") : *result;
      return result || condition(session);
    });
    return status;
  }

  const v1::Plan plan_;
  // The version of the weights after the last AwaitStep, and the totals of that step.
  uint64_t version_ = 0;
  wire::StepTotals totals_;
  const std::unique_ptr<SessionDriver> driver_;
};

}  // namespace

std::unique_ptr<ParameterStore> NewRemoteStore(SessionOptions options, StoreContents contents,
                                               Runtime& runtime) {
  return std::make_unique<RemoteStore>(std::move(options), std::move(contents), runtime);
}

}  // namespace gradwire
