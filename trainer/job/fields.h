// The fields of a built-in click model. A new model takes those of its data. One that goes on from
// a checkpoint or from saved weights keeps theirs, with their kinds and their scaling.

#pragma once

#include "common/job/job_options.h"
#include "trainer/data/dataset.h"

namespace gradwire {

// The programs that a job has from earlier training. Each is empty if there is none.
struct EarlierPrograms {
  // That of the checkpoint from which it resumes or continues.
  v1::Program checkpointed;
  // That of --init_from.
  v1::Program initial;
};

// Returns a program with nothing but the fields as its inputs, and their format.
absl::StatusOr<v1::Program> FieldsOf(const Dataset& dataset, const JobOptions& options,
                                     const EarlierPrograms& earlier);

}  // namespace gradwire
