#pragma once

#include "trainer/client/runtime.h"

namespace gradwire {

// A store whose partitions are on pservers. The calls that it adds are for mode geo.
class RemoteStore : public ParameterStore {
 public:
  // The new values of the rows that the last step has updated.
  virtual std::vector<OwnedRows> TakeUpdatedRows() = 0;

  struct Rejoined {
    wire::ClusterView view;
    // The pservers have applied the step that was open. Otherwise that must be done again.
    bool step_has_ended = false;
  };
  // Follows an error. If the cause is that the job has given up another trainer, this waits for the
  // next view and fetches its values. Otherwise it returns the cause. No other call may be under
  // way.
  virtual absl::StatusOr<Rejoined> Rejoin(const absl::Status& cause) = 0;
};

// The store of a distributed job, whose calls wait for a Session that `runtime` drives. Each roster
// gets a new Session, and the store then brings `options` and the plan of `contents` up to date.
// Both must outlive it. It must have finished or been aborted before it is destroyed.
std::unique_ptr<RemoteStore> NewRemoteStore(SessionOptions& options, StoreContents& contents,
                                            Runtime& runtime);

}  // namespace gradwire
