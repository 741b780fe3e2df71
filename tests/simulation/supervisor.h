// Starts a job's processes, does harm to them, and restarts them.

#pragma once

#include "tests/simulation/trainer.h"

namespace gradwire::simulation {

struct Trouble {
  enum Kind {
    kKill,
    // The process dies at one of its next changes to the disk.
    kKillWhileWriting,
    // The pserver dies when it has next fetched some pages from another.
    kKillWhileMoving,
    // The process stands still for `length`. A trainer may get a successor meanwhile.
    kFreeze,
    // For `length`, trainer `index` and pserver `other` cannot reach each other.
    kPartition,
    // Every process dies, and the disk loses what was not synced.
    kPowerCut,
    // For `length`, no pserver can reach another.
    kPserversApart,
    // A bit of the newest checkpoint flips, if there is one before it.
    kDamage,
    // In a job with slices, a trainer then leaves.
    kTerminate,
    // A trainer with an id of its own is started.
    kJoin,
    // The trainer is killed and never restarted, and the job is told so.
    kLose,
    // The job is told to keep `other` + 1 trainers at most.
    kShrink,
    // The job is told to use the pservers whose ids are the bits of `other`, which are started.
    kMove,
  };

  Kind kind = kKill;
  bool pserver = false;
  uint32_t index = 0;
  absl::Duration at;
  absl::Duration length = absl::Hours(1);
  uint32_t other = 0;
};

struct Troubles {
  std::vector<Trouble> list;
  // A process that dies or fails is started again, if the job needs it, until the lead has come to
  // the end.
  bool restarts = false;
};

struct Result {
  // How the last process in each role has ended. There is nothing for one that was killed, or that
  // was still running long after every deadline.
  std::vector<std::optional<absl::Status>> pservers;
  std::vector<std::optional<absl::Status>> trainers;
  bool hangs = false;
  // How many have ended by an error of their own, and how often a trainer has rejoined.
  int failures = 0;
  int rejoins = 0;
  // How often the trainers and the pservers have changed, and how often a move was undone.
  int trainer_changes = 0;
  int moves = 0;
  int setbacks = 0;
  // The first time that a trainer saw something other than it should.
  std::string deviation;
};

using NewTrainer = std::function<std::unique_ptr<Trainer>(uint32_t index)>;

// Starts the processes in any order, and runs them on one thread for `patience` at most.
Result RunJob(World& world, int pservers, const NewTrainer& new_trainer, absl::Duration patience,
              const Troubles& troubles = {});

}  // namespace gradwire::simulation
