#include "trainer/client/remote_store.h"

#include "common/base/mutex.h"
#include "common/base/outcome.h"
#include "common/checkpoint/partition_pages.h"
#include "common/job/layout.h"
#include "common/rows/encoding.h"
#include "trainer/client/error_feedback.h"

namespace gradwire {
namespace {

class SessionStore : public RemoteStore {
 public:
  SessionStore(SessionOptions& options, StoreContents& contents, Runtime& runtime)
      : options_(options),
        contents_(contents),
        runtime_(runtime),
        tensor_bytes_(contents.tensors.size()) {
    for (const v1::Block& block : plan_.trainer().blocks())
      tensor_bytes_[block.tensor()] += block.size() * sizeof(float);
    if (CarriesErrors(plan_.pservers(0)))
      contents.feedback = std::make_shared<ErrorFeedback>(plan_);
  }

  const v1::Plan& plan() const override { return plan_; }

  absl::StatusOr<wire::ClusterView> Start() override {
    const bool led = options_.rank() == 0;
    while (true) {
      GW_RETURN_IF_ERROR(Connect());
      wire::ClusterView view;
      absl::Status status = Await([&](Session& session) {
        session.exchange().TakeArrivals();
        if (session.idle()) view = session.view();
        return session.idle();
      });
      if (status.ok()) {
        options_.has_been_member = true;
        options_.is_newcomer = false;
        generation_ = view.generation();
        version_ = view.version();
        return view;
      }
      const Redirection redirection = TakeRedirect();
      if (redirection == kNone) return status;
      // A program prepares for its rank before it starts, and only a lead has the initial values.
      if (!options_.paused && (redirection == kAfterPull || led != (options_.rank() == 0)))
        return status;
    }
  }

  absl::StatusOr<wire::ClusterView> Resume(uint64_t steps) override {
    // A failure shows below too.
    AwaitPrefetch().IgnoreError();
    // The trainers of a relaxed job count different versions.
    const SessionOptions::Paused state{generation_, plan_.pservers(0).relaxed() ? steps : version_,
                                       steps};
    driver_->Post([state](Session& session) { session.Pause(state); });
    const absl::Status ended = AwaitTrouble(absl::InfiniteDuration());
    if (TakeRedirect() == kNone) return ended.ok() ? Refused("the job has finished") : ended;
    options_.paused = state;
    return Start();
  }

  absl::StatusOr<Rejoined> Rejoin(const absl::Status& cause) override {
    if (OutcomeOf(cause) != Outcome::kViewEnded || TakeRedirect() == kNone) return cause;
    const uint64_t before = version_;
    options_.paused = {generation_, before, 0, true};
    GW_ASSIGN_OR_RETURN(wire::ClusterView view, Start());
    NoteCommitted(false);
    if (version_ > before) CarryErrors();
    return Rejoined{std::move(view), version_ > before};
  }

  bool has_local_state() const override { return contents_.feedback != nullptr; }

  absl::StatusOr<PageSource> LocalState() override {
    return PagesOf(has_local_state() ? contents_.feedback->Pages() : std::vector<Page>());
  }

  absl::Status RestoreLocalState(const PageSource& pages) override {
    if (!pages || !has_local_state()) return absl::OkStatus();
    const v1::Plan whole = InOnePartition(plan_);
    return VisitPages(PagesWithin(whole.pservers(0), pages), [this](const Page& page) {
      const bool is_error = page.header.tensor().plane() == kErrorPlane;
      return is_error ? contents_.feedback->Restore(page) : absl::OkStatus();
    });
  }

  std::vector<OwnedRows> TakeUpdatedRows() override { return std::exchange(updated_rows_, {}); }

  void FollowRedirect() override {
    if (driver_) TakeRedirect();
    options_.paused.reset();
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

  void Push(uint32_t share, uint32_t tensor, const float* gradient, size_t ready) override {
    MutexLock lock(push_mutex_);
    // A commit will follow, so small gradients can wait for it and spare the session a waking.
    lazy_bytes_ += tensor_bytes_[tensor];
    const bool lazy = !has_committed_ && lazy_bytes_ < StepExchange::kFlushBytes;
    if (!lazy) lazy_bytes_ = 0;
    driver_->Post([=](Session& s) { s.Push(share, tensor, gradient, ready); }, lazy);
  }

  void PushRows(uint32_t share, std::vector<Rows> gradients) override {
    if (const absl::Status size = CheckRowsFit(plan_, gradients); !size.ok()) return Abort(size);
    driver_->Post([share, rows = std::move(gradients)](Session& s) { s.PushRows(share, rows); });
  }

  void Commit(std::vector<wire::Commit> commits) override {
    options_.roster.clear_handover();
    NoteCommitted(true);
    if (has_local_state()) commit_ = commits[0];
    // It can be lazy, since a push or a wait follows.
    driver_->Post([own = std::move(commits)](Session& s) { s.Commit(own); }, true);
  }

  absl::StatusOr<bool> AwaitBlocks(const OnBlock& on_block) override {
    std::vector<const v1::Block*> arrivals;
    bool open = true;
    GW_RETURN_IF_ERROR(Await([&](Session& session) {
      open = StepIsOpen(session);
      if (!open) totals_ = session.exchange().totals();
      if (!open) updated_rows_ = session.exchange().TakeUpdatedRows();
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
    NoteCommitted(false);
    if (!totals_.postponed()) CarryErrors();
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

  std::optional<LastStep> last_step() override {
    std::optional<LastStep> step;
    driver_->Await([&](Session& session) { return step = session.last_step(), true; });
    return step;
  }

  uint64_t requested_checkpoint() override {
    uint64_t step = 0;
    driver_->Await([&](Session& session) { return step = session.checkpoint_after(), true; });
    return step;
  }

  absl::Status ReadRows(absl::Span<const RowQuery> queries, bool training) override {
    GW_RETURN_IF_ERROR(AwaitPrefetch());
    GW_ASSIGN_OR_RETURN(const std::unique_ptr<PendingRows> rows, BeginReadRows(queries, training));
    return rows->Finish();
  }

  absl::StatusOr<std::unique_ptr<PendingRows>> BeginReadRows(absl::Span<const RowQuery> queries,
                                                             bool training) override {
    GW_ASSIGN_OR_RETURN(std::vector<Request> requests, RequestsFor(queries, training));
    return std::make_unique<RequestedRows>(*this, queries, std::move(requests));
  }

  absl::Status PrefetchRows(absl::Span<const RowQuery> queries) override {
    GW_RETURN_IF_ERROR(AwaitPrefetch());
    GW_ASSIGN_OR_RETURN(std::vector<Request> requests, RequestsFor(queries, true));
    for (Request& request : requests) request.body.mutable_read_rows()->set_ahead(true);
    prefetch_ = Post(std::move(requests), false);
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<Response>> Send(std::vector<Request> requests) override {
    Sent sent = Post(std::move(requests));
    GW_RETURN_IF_ERROR(Await([&](Session& session) { return sent.Collect(session); }));
    return std::move(sent.responses);
  }

  absl::Status Finish() override {
    AwaitPrefetch().IgnoreError();
    driver_->Post(&Session::Finish);
    return AwaitTrouble(absl::InfiniteDuration());
  }

  void Abort(const absl::Status& cause) override {
    if (driver_) driver_->Post([cause](Session& session) { session.Abort(cause); });
  }

 private:
  // Whether a session has ended with a redirect, and whether it had touched the tensors by then.
  enum Redirection { kNone, kBeforePull, kAfterPull };

  // Requests that have been posted, and the responses that have come, in the same order.
  struct Sent {
    // Takes the responses that have come since the last call, and returns whether all have.
    bool Collect(Session& session) {
      PendingRequests& pending = session.requests();
      while (responses.size() < ids->size() && pending.HasResponse((*ids)[responses.size()]))
        responses.push_back(pending.Take((*ids)[responses.size()]));
      return responses.size() == count;
    }

    size_t count = 0;
    // The ids are shared, since the command may run after a failure has ended the caller's wait.
    std::shared_ptr<std::vector<uint64_t>> ids = std::make_shared<std::vector<uint64_t>>();
    std::vector<Response> responses;
  };

  class RequestedRows : public PendingRows {
   public:
    RequestedRows(SessionStore& store, absl::Span<const RowQuery> queries,
                  std::vector<Request> requests)
        : store_(store), queries_(queries.begin(), queries.end()) {
      for (const Request& request : requests) partitions_.push_back(request.partition);
      sent_ = store.Post(std::move(requests));
    }

    bool ArriveWithin(absl::Duration patience) override {
      bool arrived = false;
      const auto have_arrived = [&](Session& session) {
        return arrived = session.result().has_value() || sent_.Collect(session);
      };
      store_.driver_->Await(have_arrived, patience);
      return arrived;
    }

    absl::Status Finish() override {
      GW_RETURN_IF_ERROR(store_.Await([&](Session& session) { return sent_.Collect(session); }));
      for (size_t i = 0; i < partitions_.size(); ++i) {
        const absl::Status copied =
            CopyRows(sent_.responses[i].payload, store_.plan_.pservers(partitions_[i]), queries_);
        if (!copied.ok()) return Annotate(copied, absl::StrCat("pserver ", partitions_[i]));
      }
      return absl::OkStatus();
    }

   private:
    SessionStore& store_;
    const std::vector<RowQuery> queries_;
    // The partition of each request.
    std::vector<uint32_t> partitions_;
    Sent sent_;
  };

  absl::StatusOr<std::vector<Request>> RequestsFor(absl::Span<const RowQuery> queries,
                                                   bool training) const {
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
    return requests;
  }

  // A read that overtook the prefetch would get the same rows from the disk once more.
  absl::Status AwaitPrefetch() {
    if (!prefetch_) return absl::OkStatus();
    Sent sent = *std::move(prefetch_);
    prefetch_.reset();
    return Await([&](Session& session) { return sent.Collect(session); });
  }

  // Requests that are `lazy` leave with the next wait at the latest.
  Sent Post(std::vector<Request> requests, bool lazy = true) {
    Sent sent{requests.size()};
    const auto send = [ids = sent.ids, all = std::move(requests)](Session& session) {
      for (const Request& request : all) ids->push_back(session.Send(request));
    };
    driver_->Post(send, lazy);
    return sent;
  }

  // Begins a session with the present roster.
  absl::Status Connect() {
    if (options_.has_been_member && !options_.rank())
      return StatusWith(Outcome::kLeft, "the job goes on without this trainer");
    options_.is_newcomer |= !options_.rank();
    if (options_.before_joining) GW_RETURN_IF_ERROR(options_.before_joining(options_));
    if (options_.roster.epoch() > 0)
      GW_RETURN_IF_ERROR(ApplyLayout(options_.roster.layout(), contents_.plan));
    options_.instance = runtime_.NewId();
    if (driver_ && driver_->Restart(options_, contents_)) return absl::OkStatus();
    driver_.reset();
    driver_ = runtime_.Drive(options_, contents_);
    return absl::OkStatus();
  }

  Redirection TakeRedirect() {
    Redirection redirection = kNone;
    driver_->Await([&](Session& session) {
      const std::optional<wire::Redirect>& redirect = session.redirect();
      if (!redirect) return true;
      redirection = session.steps_have_begun() ? kAfterPull : kBeforePull;
      options_.roster = redirect->roster();
      UseOwnAddresses(options_.endpoints, options_.roster);
      if (redirect->has_trainer()) options_.trainer = redirect->trainer();
      return options_.redirected = true;
    });
    return redirection;
  }

  // Follows a step that has been applied.
  void CarryErrors() {
    if (has_local_state()) contents_.feedback->EndStep(commit_);
  }

  void NoteCommitted(bool has_committed) {
    MutexLock lock(push_mutex_);
    has_committed_ = has_committed;
    lazy_bytes_ = 0;
  }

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

  SessionOptions& options_;
  StoreContents& contents_;
  const v1::Plan& plan_ = contents_.plan;
  Runtime& runtime_;
  std::vector<size_t> tensor_bytes_;
  uint64_t generation_ = 0;
  // The version of the weights after the last AwaitStep, and the totals of that step.
  uint64_t version_ = 0;
  wire::StepTotals totals_;
  std::vector<OwnedRows> updated_rows_;
  // With a compression that carries errors: the last commit of the trainer's first share, which is
  // the only one that pushes.
  wire::Commit commit_;
  std::optional<Sent> prefetch_;
  Mutex push_mutex_;
  // Whether the open step has its commit, and the size of the pushes that have not woken the
  // session.
  bool has_committed_ ABSL_GUARDED_BY(push_mutex_) = false;
  size_t lazy_bytes_ ABSL_GUARDED_BY(push_mutex_) = 0;
  std::unique_ptr<SessionDriver> driver_;
};

}  // namespace

std::unique_ptr<RemoteStore> NewRemoteStore(SessionOptions& options, StoreContents& contents,
                                            Runtime& runtime) {
  return std::make_unique<SessionStore>(options, contents, runtime);
}

}  // namespace gradwire
