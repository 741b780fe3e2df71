#include "trainer/job/tally.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "common/base/fingerprint.h"

namespace gradwire {

int64_t PredictedClass(absl::Span<const float> logits) {
  return std::max_element(logits.begin(), logits.end()) - logits.begin();
}

void Tally::Add(const Batch& batch, const Executor::Result& result) {
  const int64_t outputs = spec_->outputs;
  sums_.loss += result.loss_sum;
  for (int64_t row = 0; row < batch.step.rows; ++row) {
    const float weight = batch.weights.empty() ? 1 : batch.weights[row];
    const absl::Span<const float> logits = result.output.subspan(row * outputs, outputs);
    sums_.weight += weight;
    if (spec_->label == SampleSpec::kClass) {
      const int64_t label = reinterpret_cast<const int64_t*>(batch.labels.get())[row];
      if (PredictedClass(logits) == label) sums_.correct += weight;
      if (outputs == 2) ranked_.push_back({logits[1] - logits[0], label == 1 ? weight : -weight});
    }
    for (int64_t i = 0; spec_->label == SampleSpec::kProbabilities && i < outputs; ++i) {
      const bool positive = batch.labels[row * outputs + i] > 0.5f;
      if ((logits[i] > 0) == positive) sums_.correct += weight;
      if (outputs == 1) ranked_.push_back({logits[0], positive ? weight : -weight});
    }
  }
}

std::string Tally::Serialize() const {
  return absl::StrCat(AsBytes(absl::MakeSpan(&sums_, 1)), AsBytes(absl::MakeSpan(ranked_)));
}

absl::Status Tally::Merge(absl::string_view serialized) {
  Sums sums;
  if (serialized.size() < sizeof sums || (serialized.size() - sizeof sums) % sizeof(Ranked) != 0)
    return Invalid("a part of an evaluation cannot have ", serialized.size(), " bytes");
  std::memcpy(&sums, serialized.data(), sizeof sums);
  serialized.remove_prefix(sizeof sums);
  sums_ = {sums_.loss + sums.loss, sums_.weight + sums.weight, sums_.correct + sums.correct};
  const size_t before = ranked_.size();
  ranked_.resize(before + serialized.size() / sizeof(Ranked));
  std::ranges::copy(serialized, reinterpret_cast<char*>(ranked_.data() + before));
  return absl::OkStatus();
}

// The share of pairs in which the positive has the higher score. A tie counts half.
std::optional<float> Tally::Auc() {
  double positives = 0, negatives = 0;
  bool unordered = false;
  for (const auto& [score, weight] : ranked_) {
    (weight > 0 ? positives : negatives) += std::abs(weight);
    unordered |= std::isnan(score);
  }
  if (positives == 0 || negatives == 0) return std::nullopt;
  if (unordered) return NAN;
  std::ranges::sort(ranked_, {}, &Ranked::score);
  double pairs = 0, negatives_below = 0;
  for (auto row = ranked_.begin(); row != ranked_.end();) {
    double tied_positives = 0, tied_negatives = 0;
    for (const float score = row->score; row != ranked_.end() && row->score == score; ++row)
      (row->weight > 0 ? tied_positives : tied_negatives) += std::abs(row->weight);
    pairs += tied_positives * (negatives_below + tied_negatives / 2);
    negatives_below += tied_negatives;
  }
  return pairs / positives / negatives;
}

Scores Tally::Finish() {
  Scores scores{.loss = static_cast<float>(sums_.loss / sums_.weight), .auc = Auc()};
  if (spec_->label != SampleSpec::kNumbers)
    scores.accuracy = sums_.correct / sums_.weight / spec_->label_size();
  return scores;
}

}  // namespace gradwire
