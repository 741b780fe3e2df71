#include "trainer/job/evaluation.h"

#include <algorithm>

#include "common/base/random.h"
#include "trainer/client/posts.h"

namespace gradwire {
namespace {

// Whole batches, so that a row's score does not depend on who computes it.
int64_t RowsPerPart(int64_t rows, int64_t batch_size) {
  constexpr int64_t kParts = 128, kFewestBatches = 4, kMostRows = 1 << 20;
  const int64_t batches = std::max(kFewestBatches, rows / batch_size / kParts);
  return std::min(batches, kMostRows / batch_size + 1) * batch_size;
}

}  // namespace

Evaluation::Evaluation(const Inference::Setup& setup, Worker& worker, uint64_t fingerprint)
    : spec_(setup.spec),
      inference_(setup),
      worker_(worker),
      rows_(setup.data.size()),
      rows_per_part_(RowsPerPart(rows_, setup.batch_size)),
      task_(RandomAt(RandomAt(fingerprint, rows_), setup.batch_size)) {}

wire::PostKey Evaluation::KeyOf(int64_t part) const {
  wire::PostKey key;
  key.set_step(worker_.counts().steps);
  key.set_task(task_);
  key.set_part(part);
  return key;
}

absl::StatusOr<std::string> Evaluation::Compute(int64_t part) {
  Tally tally(spec_);
  const int64_t first = part * rows_per_part_;
  GW_RETURN_IF_ERROR(inference_.ForEachBatch({first, std::min(rows_per_part_, rows_ - first)},
                                             [&](const Batch& batch, const auto& result) {
                                               tally.Add(batch, result);
                                               return absl::OkStatus();
                                             }));
  return tally.Serialize();
}

absl::StatusOr<Scores> Evaluation::Lead() {
  std::vector<std::string> tallies(parts_);
  for (int64_t part = 0; part < parts_; part += trainers_) {
    GW_ASSIGN_OR_RETURN(tallies[part], Compute(part));
  }
  Tally all(spec_);
  for (int64_t part = 0; part < parts_; ++part) {
    std::string tally = std::move(tallies[part]);
    if (tally.empty()) {
      GW_ASSIGN_OR_RETURN(tally, ReadPost(worker_.store(), KeyOf(part)));
    }
    if (tally.empty()) {
      GW_ASSIGN_OR_RETURN(tally, Compute(part));
    }
    GW_RETURN_IF_ERROR(all.Merge(tally));
  }
  return all.Finish();
}

absl::Status Evaluation::Help() {
  for (int64_t part = worker_.rank(); part < parts_; part += trainers_) {
    GW_ASSIGN_OR_RETURN(std::string tally, Compute(part));
    GW_RETURN_IF_ERROR(Post(worker_.store(), KeyOf(part), std::move(tally)));
  }
  return absl::OkStatus();
}

}  // namespace gradwire
