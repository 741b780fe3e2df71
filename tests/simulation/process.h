// A job's processes, around the production step logic.

#pragma once

#include <deque>

#include "pserver/core/server.h"
#include "tests/simulation/network.h"
#include "trainer/client/row_questions.h"

namespace gradwire::simulation {

inline constexpr absl::Duration kTimeout = absl::Seconds(5), kTick = absl::Milliseconds(50);
inline constexpr int kTrainerEnd = 0, kPserverEnd = 1;

struct World {
  // Keeps the first.
  void Expect(bool condition, const std::string& otherwise) {
    if (!condition && deviation.empty()) deviation = otherwise;
  }

  Timeline timeline;
  Faults faults;
  uint32_t trainers = 0;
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
    server_.emplace(
        pserver::ServerOptions{world_.endpoints, index_, world_.trainers, 100 + index_, kTimeout},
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

// What it trains is left to its subclass.
class Trainer : public Process {
 public:
  Trainer(World& world, uint32_t index, std::deque<Pserver>& pservers)
      : Process(world), index_(index), pservers_(pservers) {}

 protected:
  virtual StoreContents Contents() = 0;
  // The session's step is complete.
  virtual void OnVersion(uint64_t step) = 0;

  void Apply(const Session::Effects& effects);
  void Ask(Question question, std::function<void(const Answer&)> then);
  // The queries' memory must stay until `then` runs.
  void ReadRows(const std::vector<RowQuery>& queries, bool training, std::function<void()> then);

  const uint32_t index_;
  std::optional<Session> session_;

 private:
  void OnBoot() override;
  void Tick() override { Apply(session_->Tick(now())); }
  void Connect(uint32_t pserver);

  std::deque<Pserver>& pservers_;
  uint64_t awaited_ = 0;
  uint64_t tickets_ = 0;
  std::map<uint64_t, std::function<void(const Answer&)>> asked_;
};

struct Result {
  // Nothing for a process that crashed, or that was still running long after every deadline.
  std::vector<std::optional<absl::Status>> pservers;
  std::vector<std::optional<absl::Status>> trainers;
  // The first time that a trainer saw something other than it should.
  std::string deviation;
};

struct Crash {
  bool pserver = false;
  uint32_t index = 0;
  absl::Duration at;
  // It stops with its connections open, as under SIGSTOP.
  bool freeze = false;
};

using NewTrainer = std::function<std::unique_ptr<Trainer>(uint32_t index, std::deque<Pserver>&)>;

// Starts the processes in any order, and runs them on one thread for `patience` at most.
Result RunJob(World& world, int pservers, const NewTrainer& new_trainer, absl::Duration patience,
              const std::optional<Crash>& crash = {});

}  // namespace gradwire::simulation
