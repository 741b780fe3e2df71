#include "trainer/data/label_order.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace gradwire {
namespace {

constexpr int64_t kRowsPerStretch = 50, kBins = 10;
// Of Cramer's V squared, which is 0 for shuffled rows and 1 for sorted ones.
constexpr double kMaxAssociation = 0.1;

// Replaces each label by the number of its decile, unless there are only a few different ones.
void Bin(std::vector<RowLabel>& sample) {
  std::ranges::sort(sample, {}, &RowLabel::label);
  std::map<double, int64_t> bins;
  for (size_t i = 0; i < sample.size(); ++i)
    bins.emplace(sample[i].label, i * kBins / sample.size());
  if (bins.size() <= kBins) return;
  for (RowLabel& each : sample) each.label = bins[each.label];
}

// The sample's rows by label and by stretch of the data.
struct Counts {
  std::map<int64_t, double> by_stretch;
  std::map<double, double> by_label;
  std::map<std::pair<int64_t, double>, double> by_both;
  double all = 0;
};

bool AreAssociated(const Counts& counts) {
  const double stretches = counts.by_stretch.size() - 1, labels = counts.by_label.size() - 1;
  double phi_squared = -1;
  for (const auto& [cell, count] : counts.by_both)
    phi_squared +=
        count * count / counts.by_stretch.at(cell.first) / counts.by_label.at(cell.second);
  // Chance alone gives this much.
  phi_squared -= stretches * labels / (counts.all - 1);
  return stretches * labels > 0 && phi_squared > kMaxAssociation * std::min(stretches, labels);
}

// Rare labels hardly move the association, even if they all lie together. So this asks how many
// pairs of them share a stretch, against how many would by chance.
bool RareLabelsLieTogether(const Counts& counts) {
  constexpr double kMinPairs = 20, kMinExcess = 3;
  const double commonest = std::ranges::max_element(counts.by_label, {}, [](const auto& each) {
                             return each.second;
                           })->first;
  double chance = 0, pairs = 0, together = 0;
  for (const auto& [stretch, count] : counts.by_stretch) chance += std::pow(count / counts.all, 2);
  for (const auto& [label, count] : counts.by_label)
    pairs += label == commonest ? 0 : count * (count - 1) / 2;
  for (const auto& [cell, count] : counts.by_both)
    together += cell.second == commonest ? 0 : count * (count - 1) / 2;
  return together >= kMinPairs && together >= kMinExcess * chance * pairs;
}

}  // namespace

bool IsSortedByLabel(std::vector<RowLabel> sample, bool classes, int64_t rows, int64_t window) {
  const int64_t size = sample.size();
  if (size < 2 * kRowsPerStretch) return false;
  if (!classes) Bin(sample);
  // A stretch is as many windows as it takes to have enough of the sample.
  const int64_t stretch = (rows / (size / kRowsPerStretch) / window + 1) * window;
  Counts counts{.all = double(size)};
  for (const auto& [row, label] : sample) {
    ++counts.by_stretch[row / stretch];
    ++counts.by_label[label];
    ++counts.by_both[{row / stretch, label}];
  }
  return AreAssociated(counts) || RareLabelsLieTogether(counts);
}

}  // namespace gradwire
