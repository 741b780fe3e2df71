#pragma once

#include "trainer/client/worker.h"
#include "trainer/job/reporter.h"
#include "trainer/job/workload.h"

namespace gradwire {

// Whether there is room for the least that a saved model takes.
absl::Status CheckRoomToSave(const v1::Program& program, const std::vector<std::string>& paths);

// Saves a job's model between two steps: the weights that the executor has on the host, and the
// rows of the Worker's tables.
class ModelWriter {
 public:
  // It counts the rows. All three must outlive it, and no step may come before Save.
  static absl::StatusOr<ModelWriter> Create(const Workload& workload, const Executor& executor,
                                            Worker& worker);

  // What the pservers hold of each table.
  const std::vector<TableRecord>& tables() const { return tables_; }
  absl::Status Save(const std::string& path) const;

 private:
  explicit ModelWriter(const v1::Program& program) : program_(&program) {}

  const v1::Program* program_;
  std::vector<absl::Span<const float>> weights_;
  std::vector<TableRecord> tables_;
  TableSource rows_;
};

}  // namespace gradwire
