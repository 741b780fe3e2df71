#include "tests/simulation/process.h"

#include <cstdlib>

#include "common/base/report.h"

namespace gradwire::simulation {

void World::Trace(absl::string_view role, uint32_t index, absl::string_view event) const {
  static const bool traces = std::getenv("TRACE") != nullptr;
  if (traces)
    Print(absl::StrCat(absl::ToUnixMillis(timeline.now()), " ms: ", role, " ", index, ": ", event));
}

void Process::Boot() {
  if (killed_) return;
  booted_ = true;
  OnBoot();
  KeepTicking();
}

void Process::Kill() {
  if (!alive()) return;
  killed_ = true;
  disk.DieAfter(0, nullptr);
  world_.volume.Lose(world_.timeline, &disk);
  for (const auto& [id, connection] : connections_) connection->Break();
}

void Process::Freeze() {
  if (running() && !frozen()) frozen_since_ = world_.timeline.now();
}

void Process::Wake() {
  if (!frozen_since_) return;
  slept_ += world_.timeline.now() - *frozen_since_;
  frozen_since_.reset();
  for (std::function<void()>& action : std::exchange(deferred_, {})) Run(std::move(action));
}

void Process::Run(std::function<void()> action) {
  if (!running()) return;
  if (frozen()) return deferred_.push_back(std::move(action));
  action();
}

void Process::KeepTicking() {
  Run([this] {
    Tick();
    world_.timeline.At(world_.timeline.now() + kTick, [this] { KeepTicking(); });
  });
}

void Pserver::OnBoot() {
  pserver::ServerOptions options{world_.endpoints, index_, world_.trainers, id_, kTimeout};
  options.checkpoints = Folder();
  host_.emplace(options, now());
}

void Pserver::Accept(const std::shared_ptr<Connection>& connection) {
  const StreamId id = connections_.size() + 1;
  connections_[id] = connection;
  const auto on_frame = [=, this](const Frame& frame) {
    Run([=, this, own = Frame{frame.header, frame.payload.Copy()}] {
      Apply(host_->Received(now(), id, own));
    });
  };
  const auto on_closed = [=, this](const absl::Status&) {
    Run([=, this] { Apply(host_->Closed(now(), id, absl::OkStatus())); });
  };
  connection->Listen(kPserverEnd, {on_frame, on_closed});
  if (!running()) return connection->Break();
  Run([=, this] { Apply(host_->Accepted(now(), id, "peer")); });
}

void Pserver::Apply(pserver::Effects effects) {
  if (!running()) return;
  for (const auto& [id, frame] : effects.sends) connections_[id]->Send(kPserverEnd, frame);
  for (const auto& [id, status] : effects.closes) {
    world_.Expect(!absl::IsInvalidArgument(status), std::string(status.message()));
    connections_[id]->Close(kPserverEnd, status);
  }
  for (pserver::Task& task : effects.tasks) {
    Soon([this, task = std::move(task)]() mutable {
      task.Run();
      if (running()) Apply(host_->TaskDone(now(), std::move(task)));
    });
  }
  for (const std::string& note : effects.notes) world_.Trace("pserver", index_, note);
  if (effects.exit) world_.Trace("pserver", index_, effects.exit->ToString());
  outcome = std::move(effects.exit);
}

void Trainer::OnBoot() {
  StoreContents contents = Contents();
  if (world_.checkpoints) {
    const auto warn = [this](const std::string& text) { OnNote(text); };
    contents.origins = origins_ =
        std::make_shared<Origins>(Origins::Options{.own = Folder(), .say = warn});
  }
  SessionOptions options{world_.endpoints, index_, world_.trainers, id_, kTimeout};
  options.replicas = world_.replicas;
  options.rejoins = world_.rejoins;
  session_.emplace(options, std::move(contents), now());
}

void Trainer::Connect(uint32_t link) {
  const uint32_t pserver = session_->PserverOf(link);
  const auto connection = connections_[link] =
      std::make_shared<Connection>(world_.timeline, world_.faults, &world_.cuts[{index_, pserver}]);
  // What was waiting for a frozen process may be of a stream that it has ended since.
  const auto handle = [this, link,
                       own = connection.get()](const std::function<Session::Effects()>& event) {
    Run([=, this] {
      if (connections_.contains(link) && connections_[link].get() == own) Apply(event());
    });
  };
  const auto on_frame = [=, this](const Frame& frame) {
    handle([=, this] { return session_->Received(now(), link, frame); });
  };
  const auto on_closed = [=, this](const absl::Status& status) {
    handle([=, this] { return session_->Closed(now(), link, status); });
  };
  connection->Listen(kTrainerEnd, {on_frame, on_closed});
  world_.pservers[pserver]->Accept(connection);
}

void Trainer::Apply(const Session::Effects& effects) {
  if (!running()) return;
  const auto close = [this](uint32_t link) {
    connections_.extract(link).mapped()->Close(kTrainerEnd, absl::OkStatus());
  };
  for (const uint32_t link : effects.cuts) close(link);
  for (const uint32_t link : effects.connects) Connect(link);
  for (const auto& [link, frame] : effects.sends) connections_[link]->Send(kTrainerEnd, frame);
  for (const uint32_t link : effects.closes) close(link);
  for (const std::string& note : effects.notes) {
    world_.Trace("trainer", index_, note);
    OnNote(note);
  }
  outcome = session_->outcome();
  if (outcome) world_.Trace("trainer", index_, outcome->ToString());
  if (outcome) world_.Expect(!absl::IsInvalidArgument(*outcome), std::string(outcome->message()));
  for (const Answer& answer : effects.answers) {
    Soon([answer, then = asked_.extract(answer.body.ticket()).mapped()] { then(answer); });
  }
  if (!session_->idle() || version_ == session_->step()) return;
  const bool first = !std::exchange(version_, session_->step());
  world_.Trace("trainer", index_, absl::StrCat(first ? "begins at " : "has ", session_->step()));
  OnVersion(session_->step(), first);
}

void Trainer::Ask(Question question, std::function<void(const Answer&)> then) {
  question.body.set_ticket(++tickets_);
  asked_[tickets_] = std::move(then);
  Soon([this, question = std::move(question)] { Apply(session_->Ask(now(), question)); });
}

void Trainer::AskAll(const v1::Question& body,
                     const std::function<void(const std::vector<v1::Answer>&)>& then) {
  const auto answers = std::make_shared<std::vector<v1::Answer>>();
  for (uint32_t shard = 0; shard < world_.endpoints.size(); ++shard) {
    Ask({shard, body}, [=, this](const Answer& answer) {
      answers->push_back(answer.body);
      if (answers->size() == world_.endpoints.size()) then(*answers);
    });
  }
}

void Trainer::ReadRows(const std::vector<RowQuery>& queries, bool training,
                       std::function<void()> then) {
  const std::vector<Question> questions = *AskToRead(session_->plan(), queries, training);
  if (questions.empty()) return Soon(std::move(then));
  const auto missing = std::make_shared<size_t>(questions.size());
  for (const Question& question : questions) {
    Ask(question, [=, this, pserver = question.pserver](const Answer& answer) {
      world_.Expect(TakeRead(session_->plan(), queries, pserver, answer).ok(), "a bad answer");
      if (--*missing == 0) then();
    });
  }
}

}  // namespace gradwire::simulation
