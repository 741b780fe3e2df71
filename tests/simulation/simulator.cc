#include "tests/simulation/simulator.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "pserver/core/server.h"
#include "trainer/client/session.h"

namespace gradwire::simulation {
namespace {

constexpr absl::Duration kTimeout = absl::Seconds(5), kTick = absl::Milliseconds(50);
constexpr int kTrainerEnd = 0, kPserverEnd = 1;

struct World {
  const Scenario& scenario;
  Timeline timeline;
  Faults faults;
  std::vector<std::string> endpoints;
  std::string deviation;
};

class Process {
 public:
  explicit Process(World& world) : world_(world) {}
  virtual ~Process() = default;

  void Boot() {
    if (crashed_) return;
    booted_ = true;
    OnBoot();
    KeepTicking();
  }

  void Crash(bool freeze) {
    if (outcome) return;
    crashed_ = true;
    frozen_ = freeze;
    for (const auto& [id, connection] : connections_) {
      if (!freeze) connection->Break();
    }
  }

  std::optional<absl::Status> outcome;

 protected:
  virtual void OnBoot() = 0;
  virtual void Tick() = 0;

  bool running() const { return booted_ && !crashed_ && !outcome; }
  absl::Time now() const { return world_.timeline.now(); }

  void Soon(std::function<void()> action) {
    world_.timeline.Soon([this, action = std::move(action)] {
      if (running()) action();
    });
  }

  World& world_;
  std::map<uint64_t, std::shared_ptr<Connection>> connections_;
  bool frozen_ = false;

 private:
  void KeepTicking() {
    if (!running()) return;
    Tick();
    world_.timeline.At(now() + kTick, [this] { KeepTicking(); });
  }

  bool booted_ = false;
  bool crashed_ = false;
};

class Pserver : public Process {
 public:
  Pserver(World& world, uint32_t index) : Process(world), index_(index) {}

  void Accept(const std::shared_ptr<Connection>& connection) {
    const StreamId id = connections_.size() + 1;
    connections_[id] = connection;
    connection->Listen(kPserverEnd, {[=, this](const Frame& frame) {
                                       if (running()) Apply(server_->Received(now(), id, frame));
                                     },
                                     [=, this](const absl::Status&) {
                                       if (running())
                                         Apply(server_->Closed(now(), id, absl::OkStatus()));
                                     }});
    if (running()) return Apply(server_->Accepted(now(), id, "peer"));
    if (!frozen_) connection->Break();
  }

 private:
  void OnBoot() override {
    server_.emplace(pserver::ServerOptions{world_.endpoints, index_, world_.scenario.trainers,
                                           100 + index_, kTimeout},
                    now());
  }

  void Tick() override { Apply(server_->Tick(now())); }

  void Apply(pserver::Effects effects) {
    for (const auto& [id, frame] : effects.sends) connections_[id]->Send(kPserverEnd, frame);
    for (const auto& [id, status] : effects.closes) connections_[id]->Close(kPserverEnd, status);
    for (pserver::Task& task : effects.tasks) {
      Soon([this, task = std::move(task)]() mutable {
        task.Run();
        Apply(server_->TaskDone(now(), std::move(task)));
      });
    }
    outcome = std::move(effects.exit);
  }

  const uint32_t index_;
  std::optional<pserver::Server> server_;
};

class Trainer : public Process {
 public:
  Trainer(World& world, uint32_t index, std::deque<Pserver>& pservers)
      : Process(world),
        index_(index),
        pservers_(pservers),
        weights_(world.scenario.StartingValues(index)) {}

 private:
  void OnBoot() override {
    session_.emplace(
        SessionOptions{world_.endpoints, index_, world_.scenario.trainers, 200 + index_, kTimeout},
        world_.scenario.plan, Pointers(weights_), now());
  }

  void Tick() override { Apply(session_->Tick(now())); }

  void Connect(uint32_t pserver) {
    const auto connection = connections_[pserver] =
        std::make_shared<Connection>(world_.timeline, world_.faults);
    connection->Listen(kTrainerEnd, {[=, this](const Frame& frame) {
                                       if (running())
                                         Apply(session_->Received(now(), pserver, frame));
                                     },
                                     [=, this](const absl::Status& status) {
                                       if (running())
                                         Apply(session_->Closed(now(), pserver, status));
                                     }});
    pservers_[pserver].Accept(connection);
  }

  void Apply(const Session::Effects& effects) {
    for (const uint32_t pserver : effects.connects) Connect(pserver);
    for (const auto& [pserver, frame] : effects.sends)
      connections_[pserver]->Send(kTrainerEnd, frame);
    for (const uint32_t pserver : effects.closes)
      connections_[pserver]->Close(kTrainerEnd, absl::OkStatus());
    outcome = session_->outcome();
    if (session_->idle() && session_->step() == awaited_) OnVersion(awaited_++);
  }

  void OnVersion(uint64_t step) {
    const Scenario& scenario = world_.scenario;
    if (world_.deviation.empty() &&
        (weights_ != scenario.versions[step] ||
         session_->totals().SerializeAsString() != scenario.totals[step].SerializeAsString())) {
      world_.deviation = absl::StrCat("trainer ", index_, " after step ", step);
    }
    // Whoever still reads the last step's gradients gets poison.
    for (Tensors& used : lent_) {
      for (std::vector<float>& values : used) std::fill(values.begin(), values.end(), NAN);
    }
    if (step == scenario.steps) return Soon([this] { Apply(session_->Finish(now())); });
    PlanStep(step + 1);
    Soon([this] { DoNext(); });
  }

  // The pushes in any order with the commit among them, after some that are replaced or withdrawn.
  void PlanStep(uint64_t step) {
    const Scenario& scenario = world_.scenario;
    const Tensors& gradients = lent_.emplace_back(scenario.Gradients(index_, step, weights_));
    const Tensors& drafts = lent_.emplace_back(scenario.StartingValues(index_));
    const auto push = [this](size_t tensor, const Tensors& from) {
      return [this, tensor, &from] { return session_->Push(now(), tensor, from[tensor].data()); };
    };
    to_do_ = {
        [=, this] { return session_->Commit(now(), world_.scenario.CommitOf(index_, step)); }};
    std::vector<Action> early;
    for (size_t t = 0; t < weights_.size(); ++t) {
      const bool drafted = world_.timeline.Chance(0.2);
      if (drafted) early.push_back(push(t, drafts));
      if (scenario.IsAbsent(index_, step, t)) continue;
      if (drafted) {
        early.push_back(push(t, gradients));
      } else {
        to_do_.insert(to_do_.begin() + world_.timeline.Below(to_do_.size() + 1),
                      push(t, gradients));
      }
    }
    to_do_.insert(to_do_.begin(), early.begin(), early.end());
  }

  void DoNext() {
    const Action action = std::move(to_do_.front());
    to_do_.pop_front();
    if (!to_do_.empty()) Soon([this] { DoNext(); });
    Apply(action());
  }

  using Action = std::function<Session::Effects()>;

  const uint32_t index_;
  std::deque<Pserver>& pservers_;
  Tensors weights_;
  std::deque<Tensors> lent_;
  std::optional<Session> session_;
  uint64_t awaited_ = 0;
  std::deque<Action> to_do_;
};

}  // namespace

Result Simulate(const Scenario& scenario, uint64_t seed, const Faults& faults,
                const std::optional<Crash>& crash) {
  World world{scenario, Timeline(seed), faults};
  Timeline& timeline = world.timeline;
  const absl::Time start = timeline.now();
  std::deque<Pserver> pservers;
  std::deque<Trainer> trainers;
  const auto boot = [&](Process& process) {
    timeline.At(start + absl::Milliseconds(timeline.Below(200)), [&process] { process.Boot(); });
  };
  for (int i = 0; i < scenario.plan.pservers_size(); ++i) {
    world.endpoints.push_back(absl::StrCat("host:", i));
    boot(pservers.emplace_back(world, i));
  }
  for (uint32_t i = 0; i < scenario.trainers; ++i) boot(trainers.emplace_back(world, i, pservers));
  if (crash) {
    Process& victim =
        crash->pserver ? static_cast<Process&>(pservers[crash->index]) : trainers[crash->index];
    timeline.At(start + crash->at, [&] { victim.Crash(crash->freeze); });
  }
  while (timeline.now() < start + 20 * kTimeout && timeline.RunNext()) continue;

  Result result{.deviation = world.deviation};
  for (const Pserver& pserver : pservers) result.pservers.push_back(pserver.outcome);
  for (const Trainer& trainer : trainers) result.trainers.push_back(trainer.outcome);
  return result;
}

}  // namespace gradwire::simulation
