// Gradwire's C++ API. It is this file, the four of Gradwire's that it includes, and the messages
// in proto/; everything else is internal. docs/own-models.md has an example.

#pragma once

#include <memory>

#include "common/job/job_options.h"
#include "common/plan/transpiler.h"
#include "trainer/data/data_source.h"
#include "trainer/models/builder.h"

namespace gradwire {

// What a trainer program does unless its flags say otherwise.
struct Job {
  // Without one, `--model` is required. An error here is reported as the program's own.
  absl::StatusOr<v1::Program> program = v1::Program();
  // Without one, `--data` is required.
  std::shared_ptr<const DataSource> data;
  std::shared_ptr<const DataSource> eval_data;
  // The flags' defaults.
  JobOptions options;
};

// The whole of a trainer program: it reads the flags and the launcher's variables, trains alone or
// in a cluster, reports any error, and returns the exit status. It sets up the process as its own,
// so call it once, from `main`.
int TrainerMain(int argc, char** argv, Job job = {});

}  // namespace gradwire
