#pragma once

#include "trainer/job/workload.h"

namespace gradwire {

// Counts how many of each field's ids have no row in a saved model. A large share means that the
// data is not of the kind that the model has learned.
class UnseenIds {
 public:
  // `workload` must outlive it.
  explicit UnseenIds(const Workload& workload);

  void Add(const Batch& batch);
  // By field, in the model's order. A share is NaN if the field has had no ids.
  std::vector<std::pair<std::string, float>> Shares() const;

 private:
  struct Field {
    const SampleSpec::Input* input;
    size_t index;
    const SavedTable* table;
    uint64_t ids = 0;
    uint64_t unseen = 0;
  };

  std::vector<Field> fields_;
};

}  // namespace gradwire
