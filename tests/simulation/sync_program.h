#pragma once

#include <deque>

#include "tests/simulation/network.h"
#include "tests/simulation/scenario.h"
#include "trainer/client/worker.h"

namespace gradwire::simulation {

// One trainer of a Scenario. It drives a Worker as the native loop does or as a script does, and
// checks all that it sees against the sequential model. It runs in the simulator, and on real
// threads.
class SyncProgram {
 public:
  struct Hooks {
    // The source of its choices.
    Timeline& dice;
    // It is told of every check, with what to say if that has failed.
    std::function<void(bool, const std::string&)> expect;
    // It is called between any two of the Worker's calls.
    std::function<void()> pause = [] {};
    // It is called when the weights of a step have come, and with `first` at the start.
    std::function<void(uint64_t step, bool first)> on_version = [](uint64_t, bool) {};
  };

  SyncProgram(const Scenario& scenario, uint32_t trainer, bool is_script, Hooks hooks);

  // The Worker's contents and its total_steps. Only a lead has the initial values.
  Worker::Setup Describe(bool leads);
  // Takes a Worker that has started up to its Conclude, and checks the final weights and rows.
  absl::Status Train(Worker& worker);

  // Changes the gradients that it has pushed, or is about to.
  void SpoilGradients();

 private:
  absl::Status TrainStep(Worker& worker, const Part& part);
  // A script that takes its own checkpoints does so between two meetings of all trainers.
  absl::Status TakeCheckpoint(Worker& worker);
  // Takes part in `round_`, with gradients that follow from these weights.
  absl::Status PlayRound(Worker& worker, const Tensors& weights);
  // The pushes in any order with the commit among them, after some that are replaced or withdrawn.
  // Some come in two parts, as from a GPU.
  std::vector<std::function<absl::Status()>> PlanCalls(Worker& worker, const wire::Commit& commit,
                                                       const Tensors& weights);
  // The same for a trainer that has a run of slices, and so may have several shares.
  std::vector<std::function<absl::Status()>> PlanShares(Worker& worker, const Tensors& weights);
  absl::Status CheckRows(Worker& worker, uint64_t step);
  void Announce(const v1::Block& block);
  void CheckTotals(const wire::StepTotals& totals) const;
  void CheckVersion(const Worker& worker, bool first);
  absl::Status SaveScript(Worker& worker, bool last = false) const;
  void Expect(bool condition, absl::string_view what, uint64_t step) const;

  const Scenario& scenario_;
  const uint32_t trainer_;
  const bool is_script_;
  const Hooks hooks_;
  // The scenario's round that is open, if any is.
  std::optional<Round> round_;
  Tensors weights_;
  // The weights as far as the Worker has announced their blocks.
  Tensors announced_;
  // All gradients stay, since a frame that is in flight may borrow them.
  std::deque<Tensors> lent_;
  std::deque<TableRows> lent_rows_;
};

// Loads the newest checkpoint into one process, with another block size. Returns its step, or an
// error unless it has that step's exact weights and rows.
absl::StatusOr<uint64_t> CheckNewestCheckpoint(const Scenario& scenario,
                                               const CheckpointFolder& folder);

}  // namespace gradwire::simulation
