#include "trainer/job/share_sums.h"

#include <algorithm>
#include <numeric>

#include "common/job/shares.h"
#include "common/optimizer/kernels.h"

namespace gradwire {

void ShareSums::Begin(std::vector<SliceRun> shares, size_t batches) {
  shares_ = std::move(shares);
  terms_.clear();
  for (uint32_t share = 0; terms_.size() < batches; ++share) {
    std::vector<uint32_t> slices(std::min<size_t>(shares_[share].count, batches - terms_.size()));
    std::iota(slices.begin(), slices.end(), shares_[share].first);
    int depth = 0;
    for (bool begins = true; const Brackets& brackets : BracketsOf(shares_[share], slices)) {
      terms_.push_back({share, std::exchange(begins, false), depth += brackets.opens, brackets});
      depth -= brackets.closes;
    }
  }
  for (Table& table : tables_) {
    table.gradients.resize(std::max(table.gradients.size(), batches));
    table.sums.resize(shares_.size());
  }
}

absl::Status ShareSums::ReadRows(Batches batches, const gradwire::ReadRows& read) {
  if (batches.size() == 1 || tables_.empty()) return absl::OkStatus();
  std::vector<RowQuery> queries;
  for (uint32_t i = 0; i < tables_.size(); ++i) {
    Table& table = tables_[i];
    std::vector<RowTerm> lists;
    for (const Batch& batch : batches) lists.push_back({{i, batch.tables[i].distinct.ids()}});
    table.ids.Unite(lists);
    table.ids.SortByBucket();
    table.rows_read.resize(table.ids.ids().size() * program_.tables(i).width());
    queries.push_back({i, table.ids.ids(), table.rows_read.data()});
  }
  GW_RETURN_IF_ERROR(read(queries, true));
  for (size_t b = 0; b < batches.size(); ++b) {
    batches[b].read_ahead = true;
    for (size_t i = 0; i < tables_.size(); ++i) {
      const Bags bags{size_t(program_.tables(i).width()), tables_[i].ids.PositionsOf(b)};
      Scratch& values = batches[b].tables[i].values;
      GW_RETURN_IF_ERROR(values.Resize(bags.positions.size() * bags.width));
      PoolRows(bags, tables_[i].rows_read.data(), values.data());
    }
  }
  return absl::OkStatus();
}

double ShareSums::LossOf(uint32_t share, absl::Span<const double> losses) const {
  std::vector<double> own;
  std::vector<Brackets> brackets;
  for (size_t batch = 0; batch < terms_.size(); ++batch) {
    if (terms_[batch].share != share) continue;
    own.push_back(losses[batch]);
    brackets.push_back(terms_[batch].brackets);
  }
  return SumInBrackets(own, brackets);
}

absl::StatusOr<float*> ShareSums::Buffer(uint32_t share, int depth, int parameter, size_t size) {
  Floats& buffer = sums_[{parameter, depth == 0 ? int(share) : -depth}];
  if (!buffer) {
    GW_ASSIGN_OR_RETURN(buffer, buffers_.Take(size));
  }
  return buffer.get();
}

absl::Status ShareSums::Reserve(int parameter, size_t size) {
  for (size_t batch = 0; batch < terms_.size() && !NeedsNoSum(batch); ++batch) {
    const Term& term = terms_[batch];
    if (!term.begins && !term.brackets.opens) continue;
    GW_ASSIGN_OR_RETURN(float* sum, Buffer(term.share, term.depth, parameter, size));
    std::fill_n(sum, size, 0.0f);
  }
  return absl::OkStatus();
}

absl::StatusOr<const float*> ShareSums::Add(size_t batch, int parameter,
                                            absl::Span<const float> gradient) {
  const auto& [share, begins, depth, brackets] = terms_[batch];
  const size_t size = gradient.size();
  const int outermost = depth - brackets.closes;
  GW_ASSIGN_OR_RETURN(float* sum, Buffer(share, outermost, parameter, size));
  if (begins || brackets.opens) {
    std::ranges::copy(gradient, sum);
    return sum;
  }
  // One pass adds the gradient, and closes all the brackets that it ends.
  std::vector<WeightedGradient> terms = {{sum, 1}};
  for (int inner = outermost + 1; inner <= depth; ++inner) {
    GW_ASSIGN_OR_RETURN(const float* open, Buffer(share, inner, parameter, size));
    terms.push_back({open, 1, {.opens = true}});
  }
  terms.push_back({gradient.data(), 1, brackets});
  Merge(terms, 1, {sum, size});
  return sum;
}

std::vector<Rows> ShareSums::AddRows(size_t batch, const std::vector<Rows>& gradients) {
  if (NeedsNoSum(batch)) return gradients;
  for (Rows rows : gradients) {
    Table& table = tables_[rows.table];
    table.gradients[batch].assign(rows.values.begin(), rows.values.end());
    rows.values = table.gradients[batch];
    table.terms.push_back({rows, 1, terms_[batch].brackets});
  }
  std::vector<Rows> sums;
  for (uint32_t i = 0; EndsShare(batch) && i < tables_.size(); ++i) {
    Table& table = tables_[i];
    if (table.terms.empty()) continue;
    OwnedRows& sum = table.sums[ShareOf(batch)];
    sum.table = i;
    table.ids.Unite(table.terms);
    table.ids.SortByBucket();
    const v1::Table& declared = program_.tables(i);
    table.ids.Sum(table.terms, declared.width(), declared.limits().admit_after() > 1, {}, sum);
    table.terms.clear();
    sums.push_back(sum.view());
  }
  return sums;
}

absl::Status ReserveSums(Executor& executor, uint32_t slices, uint32_t trainers,
                         const BufferPool& buffers) {
  wire::ClusterView view;
  view.set_slices(slices);
  view.mutable_trainers()->Resize(std::min(trainers, slices), 0);
  const std::vector<SliceRun> shares = OwnSharesOf(view, view.trainers_size() - 1, false).slices;
  ShareSums sums(executor.program(), buffers);
  sums.Begin(shares, shares.back().end() - shares.front().first);
  for (int i = 0; i < executor.program().parameters_size(); ++i) {
    if (executor.Contributes(i)) GW_RETURN_IF_ERROR(sums.Reserve(i, executor.parameter(i).size()));
  }
  return absl::OkStatus();
}

}  // namespace gradwire
