#pragma once

#include <deque>

#include "tests/simulation/fiber.h"
#include "tests/simulation/process.h"
#include "trainer/client/worker.h"

namespace gradwire::simulation {

// A trainer's process. It is the Runtime of one production Worker, with fibers for threads, and the
// simulated network, clock and disk. Its subclass is the program that drives the Worker.
class Trainer : public Process, public Runtime {
 public:
  Trainer(World& world, uint32_t index)
      : Process(world), cluster{world.endpoints, index, world.trainers, kTimeout}, index_(index) {}

  void Terminate() override { signalled_ = true; }
  void Unwind() override;
  bool started() const { return started_; }

  // What it starts with, and once its view has ended what it should start with again.
  SessionOptions cluster;
  // Another process has its id, so nothing that it sends may count.
  bool superseded = false;

 protected:
  // The Worker's contents and its total_steps.
  virtual Worker::Setup Describe() = 0;
  // Trains with a Worker that has started, up to its Finish.
  virtual absl::Status Train(Worker& worker) = 0;
  virtual void OnLine(const std::string&) {}

  // Lets this much time pass for the running fiber.
  void Sleep(absl::Duration time);

  const uint32_t index_;

 private:
  class Driver;
  class Job;

  std::unique_ptr<SessionDriver> Drive(SessionOptions options, StoreContents contents) override;
  std::unique_ptr<BackgroundJob> InBackground(std::function<void()> work) override;
  Disk& disk() override { return Process::disk; }
  uint64_t NewId() override { return ++world_.processes; }
  double Seconds() override { return absl::ToDoubleSeconds(now() - absl::Time()); }
  void Log(const std::string& line) override;

  void OnBoot() override;
  void Tick() override;
  void Main();
  void Begin(const SessionOptions& options, const StoreContents& contents);
  void Connect(uint32_t link);
  void Close(uint64_t stream) {
    connections_.extract(stream).mapped()->Close(kCallerEnd, absl::OkStatus());
  }
  // Gives the session an event, and does what it asks.
  void Handle(absl::FunctionRef<void(Session&)> event);

  Fiber& Spawn(std::function<void()> body);
  // Suspends the running fiber until the condition holds, which is tested after every event.
  void WaitUntil(const std::function<bool()>& condition);
  // Checks the invariants, and wakes the fibers whose conditions have come true.
  void AfterEvent();

  TimeSplit split_{nullptr, false};
  std::unique_ptr<Worker> worker_;
  // Each stays when its driver is gone, since frames that are in flight may borrow its memory.
  std::deque<Session> sessions_;
  Session* session_ = nullptr;
  // Each command has the session that it is for.
  std::deque<std::pair<SessionDriver::Command, Session*>> commands_;
  // The keys in `connections_` of the links' streams, and by address of those that are parked.
  std::map<uint32_t, uint64_t> streams_;
  std::multimap<std::string, uint64_t> parked_;
  uint64_t last_stream_ = 0;
  std::deque<Fiber> fibers_;
  std::vector<std::pair<Fiber*, std::function<bool()>>> waiting_;
  bool started_ = false;
  bool signalled_ = false;
  // The simulation is over, and the fibers run to their ends with no further effect.
  bool unwinding_ = false;
};

}  // namespace gradwire::simulation
