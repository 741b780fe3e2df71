#pragma once

#include <functional>

#include "common/rows/row_union.h"
#include "common/tensor/buffer_pool.h"
#include "trainer/job/batch_loader.h"

namespace gradwire {

// Adds the gradients of a trainer's slices into its shares, in the order of
// common/optimizer/sum_tree.h. The pservers add the shares in the same order, so the sum has the
// same bits however the slices are divided. A part with one batch costs it no copy.
//
// A batch goes by its position in the part, and the batches come in order. All that it returns
// stays as it is until it is given the next part's gradients.
class ShareSums {
 public:
  // `program` must outlive it. The sums of dense gradients lie in `buffers`.
  ShareSums(const v1::Program& program, BufferPool buffers)
      : program_(program), buffers_(std::move(buffers)), tables_(program.tables_size()) {}

  // Begins a part that has these shares. Its first `batches` slices have a batch.
  void Begin(std::vector<SliceRun> shares, size_t batches);

  // Makes the memory resident in which the part's gradients of one parameter will be added.
  absl::Status Reserve(int parameter, size_t size);

  const std::vector<SliceRun>& shares() const { return shares_; }
  uint32_t ShareOf(size_t batch) const { return terms_[batch].share; }
  bool HasBatch(uint32_t share) const { return share <= terms_.back().share; }
  bool EndsShare(size_t batch) const {
    return batch + 1 == terms_.size() || terms_[batch + 1].share != terms_[batch].share;
  }

  // Reads the rows of several batches at once, so that an id that they share travels once.
  absl::Status ReadRows(Batches batches, const gradwire::ReadRows& read);

  // A share's sum of the batches' losses.
  double LossOf(uint32_t share, absl::Span<const double> losses) const;

  // Whether a batch's gradients are its share's, and stay where they are until the step ends.
  bool NeedsNoSum(size_t batch) const { return batch + 1 == terms_.size() && terms_[batch].begins; }
  // Adds a batch's gradient for one parameter. Returns its share's sum so far.
  absl::StatusOr<const float*> Add(size_t batch, int parameter, absl::Span<const float> gradient);
  // Adds a batch's gradients for the tables. Returns its share's sums, if that batch ends it.
  std::vector<Rows> AddRows(size_t batch, const std::vector<Rows>& gradients);

 private:
  // A batch's place in the sum of its share.
  struct Term {
    uint32_t share = 0;
    // It is the share's first, and how many brackets are open around it.
    bool begins = false;
    int depth = 0;
    Brackets brackets;
  };

  struct Table {
    RowUnion ids;
    RawVector<float> rows_read;
    // The terms of the open share, and by batch the copies of their gradients.
    std::vector<RowTerm> terms;
    std::vector<RawVector<float>> gradients;
    // By share.
    std::vector<OwnedRows> sums;
  };

  // The sum within `depth` brackets, which at depth 0 is the share's own.
  absl::StatusOr<float*> Buffer(uint32_t share, int depth, int parameter, size_t size);

  const v1::Program& program_;
  BufferPool buffers_;
  std::vector<SliceRun> shares_;
  std::vector<Term> terms_;
  // By parameter, and then by share or by minus the depth.
  std::map<std::pair<int, int>, Floats> sums_;
  std::vector<Table> tables_;
};

// Leaves resident buffers in the pool, in which the last of so many trainers adds up its slices.
absl::Status ReserveSums(Executor& executor, uint32_t slices, uint32_t trainers,
                         const BufferPool& buffers);

}  // namespace gradwire
