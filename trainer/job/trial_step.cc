#include "trainer/job/trial_step.h"

#include <numeric>

#include "common/base/fingerprint.h"
#include "common/base/report.h"
#include "common/tensor/random_fill.h"
#include "trainer/job/batch_loader.h"

namespace gradwire {
namespace {

absl::StatusOr<uint64_t> Run(Executor& executor, const Workload& workload, int64_t rows) {
  const auto first_rows = [rows](Batches room) {
    room[0].step = {0, 0, rows, rows};
    room[0].rows.resize(rows);
    std::iota(room[0].rows.begin(), room[0].rows.end(), 0);
    return 1;
  };
  const auto make_up = [&](absl::Span<const RowQuery> queries, bool) {
    for (const RowQuery& query : queries) {
      const size_t size = query.ids.size() * workload.program.tables(query.table).width();
      std::fill_n(query.values, size, 0.0f);
      AddUniform(query.table, 0.1f, {query.values, size});
    }
    return absl::OkStatus();
  };
  BatchLoader loader({executor, workload.spec, *workload.data, first_rows, make_up});
  GW_RETURN_IF_ERROR(loader.Begin(1, rows));
  GW_ASSIGN_OR_RETURN(const Batches batches, loader.Next());
  GW_RETURN_IF_ERROR(executor.Forward(batches[0], Executor::kTrain).status());
  uint64_t fingerprint = 0;
  GW_RETURN_IF_ERROR(executor.Backward([&](int parameter, const float* values, size_t ready) {
    if (ready == executor.parameter(parameter).size())
      fingerprint += Fingerprint(AsBytes(absl::MakeSpan(values, ready)), parameter);
  }));
  GW_ASSIGN_OR_RETURN(const std::vector<Rows> tables, executor.RowGradients());
  for (const Rows& table : tables) fingerprint += Fingerprint(AsBytes(table.values), table.table);
  return fingerprint;
}

}  // namespace

uint64_t TrialStep(Executor& executor, const Workload& workload, int64_t rows) {
  const absl::StatusOr<uint64_t> fingerprint = Run(executor, workload, rows);
  if (!fingerprint.ok())
    Log(absl::StrCat("warning: the trial step has failed: ", fingerprint.status().message()));
  return fingerprint.value_or(0);
}

}  // namespace gradwire
