#include "trainer/job/evaluation.h"

#include <algorithm>
#include <numeric>

#include "trainer/data/batches.h"
#include "trainer/job/batch_loader.h"

namespace gradwire {
namespace {

class Tally {
 public:
  explicit Tally(const SampleSpec& spec) : spec_(spec) {}

  void Add(const Batch& batch, const Executor::Result& result) {
    loss_sum_ += result.loss_sum;
    rows_ += batch.step.rows;
    if (spec_.label == SampleSpec::kClass) {
      for (int64_t row = 0; row < batch.step.rows; ++row) {
        const auto logits = result.output.subspan(row * spec_.outputs, spec_.outputs);
        const int64_t label = reinterpret_cast<const int64_t*>(batch.labels.get())[row];
        correct_ += PredictedClass(logits) == label;
        if (spec_.outputs == 2) AddScore(logits[1] - logits[0], label == 1);
      }
    } else if (spec_.label == SampleSpec::kProbabilities) {
      for (size_t i = 0; i < result.output.size(); ++i) {
        const bool positive = batch.labels[i] > 0.5f;
        correct_ += (result.output[i] > 0) == positive;
        if (spec_.outputs == 1) AddScore(result.output[i], positive);
      }
    }
  }

  Scores Finish() {
    Scores scores{static_cast<float>(loss_sum_ / rows_)};
    if (spec_.label != SampleSpec::kNumbers)
      scores.accuracy = 1.0 * correct_ / rows_ / spec_.label_size();
    if (!positives_.empty() && !negatives_.empty()) scores.auc = unordered_ ? NAN : Auc();
    return scores;
  }

 private:
  void AddScore(float score, bool positive) {
    unordered_ |= std::isnan(score);
    (positive ? positives_ : negatives_).push_back(score);
  }

  // The share of pairs in which the positive has the higher score. A tie counts half.
  double Auc() {
    std::sort(negatives_.begin(), negatives_.end());
    double pairs = 0;
    for (const float score : positives_) {
      const auto [low, high] = std::equal_range(negatives_.begin(), negatives_.end(), score);
      pairs += (low - negatives_.begin()) + (high - low) / 2.0;
    }
    return pairs / positives_.size() / negatives_.size();
  }

  const SampleSpec& spec_;
  double loss_sum_ = 0;
  int64_t rows_ = 0;
  int64_t correct_ = 0;
  std::vector<float> positives_, negatives_;
  bool unordered_ = false;
};

}  // namespace

int64_t PredictedClass(absl::Span<const float> logits) {
  return std::max_element(logits.begin(), logits.end()) - logits.begin();
}

absl::Status Inference::ForEachBatch(Executor::Pass pass, const Visit& visit) const {
  const BatchOrder order{data.size(), batch_size};
  const auto choose = [&order, step = int64_t{0}](Batches room) mutable {
    if (step == order.steps_per_epoch()) return 0;
    Batch& batch = room[0];
    const int64_t size = order.SizeOf(++step);
    batch.step = {.rows = size, .global_rows = size};
    batch.rows.resize(size);
    std::iota(batch.rows.begin(), batch.rows.end(), order.RowOf(step, 0));
    return 1;
  };
  BatchLoader loader({executor, spec, data, choose});
  GW_RETURN_IF_ERROR(loader.Begin(1, batch_size));
  while (true) {
    GW_RETURN_IF_ERROR(interruption());
    GW_ASSIGN_OR_RETURN(const Batches batches, loader.Next());
    if (batches.empty()) return absl::OkStatus();
    loader.Prefetch();
    GW_ASSIGN_OR_RETURN(const Executor::Result result, executor.Forward(batches[0], pass));
    GW_RETURN_IF_ERROR(visit(batches[0], result));
  }
}

absl::StatusOr<Scores> Inference::Evaluate() const {
  Tally tally(spec);
  GW_RETURN_IF_ERROR(ForEachBatch(Executor::kEvaluate, [&](const Batch& batch, const auto& result) {
    tally.Add(batch, result);
    return absl::OkStatus();
  }));
  return tally.Finish();
}

}  // namespace gradwire
