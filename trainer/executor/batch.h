#pragma once

#include <vector>

#include "common/rows/id_set.h"
#include "common/rows/pooling.h"
#include "common/tensor/scratch.h"
#include "trainer/ops/id_ops.h"

namespace gradwire {

// The samples of one slice, in host memory that the back end can upload.
struct Batch {
  struct TableIds {
    IdSet distinct;
    // How often each occurs, if the table admits by that.
    std::vector<uint32_t> sightings;
    // Their rows, if they have been read ahead.
    Scratch values;
  };

  // The error of an instruction on these samples' ids.
  absl::Status Explain(const IdError& error, const std::string& node) const {
    const bool known = error.sample && size_t(*error.sample) < rows.size();
    return Invalid(known ? absl::StrCat("row ", rows[*error.sample], ": ") : "", "node '", node,
                   "': ", error.message);
  }

  // How many samples it has room for.
  int64_t capacity = 0;
  StepInfo step;
  // One for each of the program's inputs, as floats or ids, and the labels as LossOp takes them.
  std::vector<Floats> inputs;
  Floats labels;
  // One for each sample, or none if the samples have no weights.
  std::vector<float> weights;
  // The inputs and then the labels on a device with its own memory, and whether they are on their
  // way there. Whoever changes the samples clears the flag.
  std::vector<Floats> on_device;
  bool preloaded = false;
  // One for each input too, which only a list uses.
  std::vector<IdLists> lists;
  // Each sample's row in the data, for errors.
  std::vector<int64_t> rows;
  // Which of a job's batches, or of a relaxed job's parts, it is; from 0.
  int64_t index = 0;

  // What an IdPreparer adds: the ids of each table, and for each lookup, where its ids are there.
  std::vector<TableIds> tables;
  std::vector<std::vector<uint32_t>> positions;
  bool read_ahead = false;
};

}  // namespace gradwire
