// A job's processes, around the production step logic.

#pragma once

#include <deque>

#include "pserver/core/host.h"
#include "tests/simulation/fake_disk.h"
#include "trainer/client/questions.h"

namespace gradwire::simulation {

inline constexpr absl::Duration kTimeout = absl::Seconds(5), kTick = absl::Milliseconds(50);
inline constexpr int kTrainerEnd = 0, kPserverEnd = 1;
inline constexpr char kFolder[] = "checkpoints";

class Pserver;

struct World {
  // Keeps the first.
  void Expect(bool condition, const std::string& otherwise) {
    if (!condition && deviation.empty()) deviation = otherwise;
  }
  // Prints it if TRACE is set.
  void Trace(absl::string_view role, uint32_t index, absl::string_view event) const;

  Timeline timeline;
  Faults faults;
  uint32_t trainers = 0;
  uint32_t replicas = 1;
  bool checkpoints = false;
  bool rejoins = true;

  std::vector<std::string> endpoints;
  // Whoever holds each endpoint.
  std::vector<Pserver*> pservers;
  // By trainer and pserver: until when they cannot reach each other.
  std::map<std::pair<uint32_t, uint32_t>, absl::Time> cuts;
  Volume volume;
  uint64_t processes = 0;
  std::string deviation;
};

class Process {
 public:
  explicit Process(World& world) : disk(world.volume), world_(world), id_(++world.processes) {}
  virtual ~Process() = default;

  void Boot();
  void Kill();
  // As SIGSTOP and SIGCONT.
  void Freeze();
  void Wake();

  bool alive() const { return !killed_ && !outcome; }
  bool frozen() const { return frozen_since_.has_value(); }

  FakeDisk disk;
  std::optional<absl::Status> outcome;

 protected:
  virtual void OnBoot() = 0;
  virtual void Tick() = 0;

  // Without the time for which it was frozen, as AwakeClock's.
  absl::Time now() const { return world_.timeline.now() - slept_; }
  bool running() const { return booted_ && alive(); }
  // Once it is awake, if it lives.
  void Run(std::function<void()> action);
  void Soon(std::function<void()> action) {
    world_.timeline.Soon([this, action = std::move(action)] { Run(action); });
  }
  std::optional<CheckpointFolder> Folder() {
    return world_.checkpoints ? std::optional(CheckpointFolder(disk, kFolder)) : std::nullopt;
  }

  World& world_;
  const uint64_t id_;
  std::map<uint64_t, std::shared_ptr<Connection>> connections_;

 private:
  void KeepTicking();

  bool booted_ = false;
  bool killed_ = false;
  std::optional<absl::Time> frozen_since_;
  absl::Duration slept_;
  std::vector<std::function<void()>> deferred_;
};

class Pserver : public Process {
 public:
  Pserver(World& world, uint32_t index) : Process(world), index_(index) {}

  void Accept(const std::shared_ptr<Connection>& connection);

 private:
  void OnBoot() override;
  void Tick() override { Apply(host_->Tick(now())); }
  void Apply(pserver::Effects effects);

  const uint32_t index_;
  std::optional<pserver::Host> host_;
};

// One session of a trainer. What it trains is left to its subclass.
class Trainer : public Process {
 public:
  Trainer(World& world, uint32_t index) : Process(world), index_(index) {}

  // Another process has its id, so nothing that it sends may count.
  bool superseded = false;
  bool started() const { return version_.has_value(); }

 protected:
  virtual StoreContents Contents() = 0;
  // The session's step is complete.
  virtual void OnVersion(uint64_t step, bool first) = 0;
  virtual void OnNote(const std::string&) {}

  void Apply(const Session::Effects& effects);
  void Ask(Question question, std::function<void(const Answer&)> then);
  void AskAll(const v1::Question& body,
              const std::function<void(const std::vector<v1::Answer>&)>& then);
  // The queries' memory must stay until `then` runs.
  void ReadRows(const std::vector<RowQuery>& queries, bool training, std::function<void()> then);

  const uint32_t index_;
  std::shared_ptr<Origins> origins_;
  std::optional<Session> session_;

 private:
  void OnBoot() override;
  void Tick() override { Apply(session_->Tick(now())); }
  void Connect(uint32_t link);

  std::optional<uint64_t> version_;
  uint64_t tickets_ = 0;
  std::map<uint64_t, std::function<void(const Answer&)>> asked_;
};

}  // namespace gradwire::simulation
