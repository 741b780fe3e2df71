#pragma once

#include <variant>

#include "common/checkpoint/finder.h"
#include "common/checkpoint/tensors.h"
#include "serving/served_tables.h"

namespace gradwire {

// Finds and reads what a job's checkpoints have that a server's copy lacks. It only reads the
// folder, so the job never waits for it. It is for one thread at a time.
class Follower {
 public:
  // What takes the copy to a newer checkpoint. All of it has been read and checked.
  struct Update {
    // Makes `tables` those of the checkpoint. They are the ones that the last update has left, and
    // nobody may read them meanwhile. What they no longer need stays here, to be freed later. After
    // an error they are of no one step.
    absl::Status ApplyTo(ServedTables& tables);

    v1::Manifest manifest;
    CheckpointTensors tensors;
    // If the checkpoint does not build on the copy's, these are all its rows.
    std::optional<ServedTables> all_rows;
    // Otherwise these are by table the steps between the two, and the changes in their order.
    std::vector<uint64_t> elapsed;
    std::vector<std::variant<v1::TablePage, RowPage>> changes;
  };

  // `warn` gets a line about each damaged checkpoint, once.
  Follower(CheckpointFolder folder, CheckpointFinder::Warn warn)
      : folder_(std::move(folder)), warn_(std::move(warn)) {}

  // Returns the update to the newest whole checkpoint, or nothing if the copy should stay as it is.
  // It assumes that the copy gets each update. A damaged checkpoint is tried again now and then,
  // since it may have been only half copied.
  absl::StatusOr<std::optional<Update>> Next();
  // The copy has not taken the last update, so the next one is to have all rows.
  void Forget() { has_rows_ = false; }

  const std::string& path() const { return folder_.path(); }

 private:
  absl::StatusOr<std::optional<Update>> Search(CheckpointFinder& finder) const;
  // Whether the copy should go to this checkpoint.
  bool IsProgress(CheckpointName name, const CheckpointFinder& finder) const;
  absl::StatusOr<Update> Read(const v1::Manifest& manifest) const;

  const CheckpointFolder folder_;
  const CheckpointFinder::Warn warn_;
  // The checkpoint of the last update, all that the folder had then, and whether the copy took it.
  std::optional<CheckpointName> current_;
  std::vector<CheckpointName> listed_at_update_;
  bool has_rows_ = false;
  // What the last search has found. The next is due when the listing changes, or at `retry_at_`.
  std::vector<CheckpointName> listed_;
  std::set<std::string> warnings_;
  std::optional<double> retry_at_;
};

}  // namespace gradwire
