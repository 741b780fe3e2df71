#include "trainer/job/model_writer.h"

namespace gradwire {

absl::Status CheckRoomToSave(const v1::Program& program, const std::vector<std::string>& paths) {
  uint64_t elements = 0;
  for (const v1::Parameter& parameter : program.parameters())
    elements += ElementCount({parameter.shape().begin(), parameter.shape().end()});
  for (const std::string& path : paths)
    GW_RETURN_IF_ERROR(Annotate(ReserveRoom(path, elements * sizeof(float)).status(), "--save"));
  return absl::OkStatus();
}

absl::StatusOr<ModelWriter> ModelWriter::Create(const Workload& workload, const Executor& executor,
                                                Worker& worker) {
  GW_RETURN_IF_ERROR(CheckMappedFiles());
  const v1::Program& program = workload.to_save;
  ModelWriter writer(program);
  for (int i = 0; i < program.parameters_size(); ++i)
    writer.weights_.emplace_back(executor.parameter(i));
  writer.rows_.scan = [&worker](const RowScan& scan) { return worker.state().ScanRows(scan); };
  if (program.tables().empty()) return writer;
  GW_ASSIGN_OR_RETURN(const auto by_pserver, worker.state().CountRows());
  for (int i = 0; i < program.tables_size(); ++i) {
    TableRecord& table = writer.tables_.emplace_back(TableRecord{program.tables(i).name()});
    uint64_t& rows = writer.rows_.rows.emplace_back(0);
    for (const std::vector<v1::TableCount>& counts : by_pserver) {
      table.counts.push_back(counts[i]);
      rows += counts[i].rows();
    }
  }
  return writer;
}

absl::Status ModelWriter::Save(const std::string& path) const {
  return Annotate(SaveModel(*program_, weights_, path, rows_), "--save");
}

}  // namespace gradwire
