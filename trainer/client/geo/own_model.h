#pragma once

#include "trainer/client/geo/exchanger.h"
#include "trainer/client/geo/row_drift.h"
#include "trainer/client/geo/tensor_drift.h"

namespace gradwire {

// A geo trainer's own copy of the model, with its optimizer's state and all that it has learnt
// since it last sent each fragment. It knows nothing of steps or of the other trainers.
class OwnModel {
 public:
  // The weights stay in the tensors of `contents`. An error names what mode geo cannot train.
  static absl::StatusOr<std::unique_ptr<OwnModel>> Create(const StoreContents& contents,
                                                          const GeoSchedule& schedule,
                                                          std::unique_ptr<Updater> updater,
                                                          uint32_t trainer);

  const v1::Plan& plan() const { return plan_; }
  const GeoSchedule& schedule() const { return schedule_; }
  LocalModel& local() { return local_; }
  // Where a tensor's shared weights are to land. At first they are the trainer's own.
  float* shared(uint32_t tensor) { return tensors_->shared(tensor); }
  absl::Status AdoptSharedWeights() { return tensors_->AdoptSharedWeights(); }

  // As LocalModel's. The step weighs as much as the commit's samples, or else as its weight.
  absl::StatusOr<wire::StepTotals> Update(const wire::Commit& commit, uint64_t step);
  // Whether every step has been sent.
  bool IsMerged() const;
  absl::Status SetBase(const v1::TensorPage& page, const Payload& payload) {
    return tensors_->SetBase(page, payload);
  }

  // Returns a fragment's drift, with a commit that has its blocks and its weight.
  absl::StatusOr<Exchanger::Offer> Take(uint32_t fragment);
  // Keeps the shared values of these rows for Merge.
  void Receive(std::vector<OwnedRows> rows);
  // Merges the shared weights and those rows into the trainer's own.
  absl::Status Merge();

  // The pages of all its state, as v1::GeoPage orders them. They must be read before it changes.
  absl::StatusOr<PageSource> Save(std::optional<uint64_t> steps_until_merge);
  struct Restored {
    std::optional<uint64_t> steps_until_merge;
    // The pages of carried errors that were among the others.
    std::vector<Page> errors;
  };
  // Follows AdoptSharedWeights.
  absl::StatusOr<Restored> Restore(const PageSource& pages);

 private:
  OwnModel(const StoreContents& contents, const GeoSchedule& schedule,
           std::unique_ptr<Updater> updater, uint32_t trainer);

  absl::Status RestoreSamples(const v1::GeoPage& page);

  const v1::Plan plan_;
  const GeoSchedule schedule_;
  LocalModel local_;
  std::unique_ptr<TensorDrift> tensors_;
  std::unique_ptr<RowDrift> rows_;
  // By fragment: its blocks' ids, and the samples that have been trained since it was last sent.
  const std::vector<std::vector<uint32_t>> blocks_ = schedule_.BlocksByFragment(plan_.trainer());
  std::vector<double> samples_;
};

}  // namespace gradwire
