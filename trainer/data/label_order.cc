#include "trainer/data/label_order.h"

#include <algorithm>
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

}  // namespace

bool IsSortedByLabel(std::vector<RowLabel> sample, bool classes, int64_t rows, int64_t window) {
  const int64_t size = sample.size();
  if (size < 2 * kRowsPerStretch) return false;
  if (!classes) Bin(sample);
  // A stretch is as many windows as it takes to have enough of the sample.
  const int64_t stretch = (rows / (size / kRowsPerStretch) / window + 1) * window;
  std::map<int64_t, double> by_stretch;
  std::map<double, double> by_label;
  std::map<std::pair<int64_t, double>, double> by_both;
  for (const auto& [row, label] : sample) {
    ++by_stretch[row / stretch];
    ++by_label[label];
    ++by_both[{row / stretch, label}];
  }
  const double stretches = by_stretch.size() - 1, labels = by_label.size() - 1;
  double phi_squared = -1;
  for (const auto& [cell, count] : by_both)
    phi_squared += count * count / by_stretch[cell.first] / by_label[cell.second];
  // Chance alone gives this much.
  phi_squared -= stretches * labels / (size - 1);
  return stretches * labels > 0 && phi_squared > kMaxAssociation * std::min(stretches, labels);
}

}  // namespace gradwire
