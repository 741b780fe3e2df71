#pragma once

#include "trainer/client/system_runtime.h"
#include "trainer/client/worker.h"

namespace gradwire {

// A Worker whose steps have no data.
struct BenchWorker {
  BenchWorker(const JobOptions& job, const SessionOptions& cluster, StoreContents contents)
      : worker({job, cluster, std::move(contents)}, split, SystemRuntime()) {}

  absl::Status Step(const wire::Commit& commit, absl::FunctionRef<void()> push) {
    GW_ASSIGN_OR_RETURN(const std::optional<Part> part, worker.NextPart());
    GW_RETURN_IF_ERROR(worker.BeginStep(part.value_or(Part())).status());
    GW_RETURN_IF_ERROR(worker.Commit(commit));
    push();
    return worker.EndStep();
  }

  TimeSplit split{nullptr, false};
  Worker worker;
};

}  // namespace gradwire
