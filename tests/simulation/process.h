// A simulated job's world, and what all its processes have in common.

#pragma once

#include "common/job/job_options.h"
#include "common/job/roster.h"
#include "tests/simulation/fake_disk.h"

namespace gradwire::simulation {

inline constexpr absl::Duration kTimeout = absl::Seconds(5), kTick = absl::Milliseconds(50);
// The two ends of a Connection.
inline constexpr int kCallerEnd = 0, kPserverEnd = 1;
inline constexpr char kFolder[] = "checkpoints";

class Pserver;

inline std::string AddressOf(uint32_t pserver) { return absl::StrCat("host:", pserver); }

struct World {
  // Keeps the first deviation.
  void Expect(bool condition, const std::string& otherwise) {
    if (!condition && deviation.empty()) deviation = otherwise;
  }
  void ExpectOk(const absl::Status& invariants) {
    if (!invariants.ok()) Expect(false, std::string(invariants.message()));
  }
  // The newest roster that a pserver has, as a launcher would find it.
  wire::Roster NewestRoster() const;
  // By the seed, some jobs get their rows on a real disk, and some their checkpoints by the clock.
  // Call it when the options are set.
  void VaryStorage(uint64_t seed);
  // Prints the event if TRACE is set.
  void Trace(absl::string_view role, uint32_t index, absl::string_view event) const;

  Timeline timeline;
  Faults faults;
  uint32_t trainers = 0;
  JobOptions options;
  // For a job with --table_dir: the bytes of rows that stay in memory.
  uint64_t table_memory = 0;

  // The pservers with which the job begins.
  std::vector<std::string> endpoints;
  // By id: whoever holds each address, if anyone has, and the roster that it keeps in its file.
  std::map<uint32_t, Pserver*> pservers;
  std::map<uint32_t, wire::Roster> rosters;
  // A lead has come to the job's end.
  bool has_finished = false;
  // By trainer and pserver: until when they cannot reach each other.
  std::map<std::pair<uint32_t, uint32_t>, absl::Time> cuts;
  // Until when the pservers cannot reach each other.
  absl::Time pservers_cut;
  Volume volume;
  // A file of a checkpoint has been changed on purpose.
  bool has_damage = false;
  // How often a pserver has waited for rows on disk.
  int disk_reads = 0;
  uint64_t processes = 0;
  std::string deviation;
};

class Process {
 public:
  explicit Process(World& world) : disk(world.volume), world_(world), id_(++world.processes) {}
  virtual ~Process() = default;

  void Boot();
  void Kill();
  // These act as SIGSTOP, SIGCONT and SIGTERM do.
  void Freeze();
  void Wake();
  virtual void Terminate() = 0;
  // Lets go of all that refers to the world, at the simulation's end.
  virtual void Unwind() {}

  bool alive() const { return !killed_ && !outcome; }
  bool frozen() const { return frozen_since_.has_value(); }

  FakeDisk disk;
  std::optional<absl::Status> outcome;

 protected:
  virtual void OnBoot() = 0;
  virtual void Tick() = 0;

  // Like AwakeClock, it leaves out the time for which the process was frozen.
  absl::Time now() const { return world_.timeline.now() - slept_; }
  bool running() const { return booted_ && alive(); }
  // Runs the action once the process is awake, if it lives.
  void Run(std::function<void()> action);
  void Soon(std::function<void()> action) {
    world_.timeline.Soon([this, action = std::move(action)] { Run(action); });
  }
  // Opens a stream to a pserver. Its events reach the handlers for as long as `connections_[key]`
  // is that stream, since what waits for a frozen process may be of one that it has ended since.
  void Call(uint64_t key, uint32_t pserver, const absl::Time* cut_until,
            const Connection::Listener& handlers);
  static uint32_t PserverAt(const std::string& address);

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

}  // namespace gradwire::simulation
