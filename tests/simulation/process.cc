#include "tests/simulation/process.h"

namespace gradwire::simulation {

void Trainer::OnBoot() {
  session_.emplace(
      SessionOptions{world_.endpoints, index_, world_.trainers, 200 + index_, kTimeout}, Contents(),
      now());
}

void Trainer::Connect(uint32_t pserver) {
  const auto connection = connections_[pserver] =
      std::make_shared<Connection>(world_.timeline, world_.faults);
  connection->Listen(kTrainerEnd, {[=, this](const Frame& frame) {
                                     if (running())
                                       Apply(session_->Received(now(), pserver, frame));
                                   },
                                   [=, this](const absl::Status& status) {
                                     if (running()) Apply(session_->Closed(now(), pserver, status));
                                   }});
  pservers_[pserver].Accept(connection);
}

void Trainer::Apply(const Session::Effects& effects) {
  for (const uint32_t pserver : effects.connects) Connect(pserver);
  for (const auto& [pserver, frame] : effects.sends)
    connections_[pserver]->Send(kTrainerEnd, frame);
  for (const uint32_t pserver : effects.closes) {
    connections_[pserver]->Close(kTrainerEnd, absl::OkStatus());
  }
  outcome = session_->outcome();
  for (const Answer& answer : effects.answers) {
    Soon([answer, then = asked_.extract(answer.body.ticket()).mapped()] { then(answer); });
  }
  if (session_->idle() && session_->step() == awaited_) OnVersion(awaited_++);
}

void Trainer::Ask(Question question, std::function<void(const Answer&)> then) {
  question.body.set_ticket(++tickets_);
  asked_[tickets_] = std::move(then);
  Soon([this, question = std::move(question)] { Apply(session_->Ask(now(), question)); });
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

Result RunJob(World& world, int pserver_count, const NewTrainer& new_trainer,
              absl::Duration patience, const std::optional<Crash>& crash) {
  Timeline& timeline = world.timeline;
  const absl::Time start = timeline.now();
  std::deque<Pserver> pservers;
  std::vector<std::unique_ptr<Trainer>> trainers;
  const auto boot = [&](Process& process) {
    timeline.At(start + absl::Milliseconds(timeline.Below(200)), [&process] { process.Boot(); });
  };
  for (int i = 0; i < pserver_count; ++i) {
    world.endpoints.push_back(absl::StrCat("host:", i));
    boot(pservers.emplace_back(world, i));
  }
  for (uint32_t i = 0; i < world.trainers; ++i)
    boot(*trainers.emplace_back(new_trainer(i, pservers)));
  if (crash) {
    Process& victim =
        crash->pserver ? static_cast<Process&>(pservers[crash->index]) : *trainers[crash->index];
    timeline.At(start + crash->at, [&] { victim.Crash(crash->freeze); });
  }
  while (timeline.now() < start + patience && timeline.RunNext()) continue;

  Result result{.deviation = world.deviation};
  for (const Pserver& pserver : pservers) result.pservers.push_back(pserver.outcome);
  for (const auto& trainer : trainers) result.trainers.push_back(trainer->outcome);
  return result;
}

}  // namespace gradwire::simulation
