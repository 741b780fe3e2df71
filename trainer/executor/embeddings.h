#pragma once

#include <functional>

#include "common/rows/rows.h"
#include "common/tensor/scratch.h"
#include "trainer/executor/batch.h"
#include "trainer/ops/graph.h"

namespace gradwire {

// As ParameterStore::ReadRows.
using ReadRows = std::function<absl::Status(absl::Span<const RowQuery>, bool training)>;

// Reads a prepared batch's rows for training now, so that its pass will not.
absl::Status ReadAhead(const v1::Program& program, const ReadRows& read, Batch& batch);

// The tables' rows for one prepared batch, and their gradients, on the host. It holds no more than
// the largest batch has needed.
class Embeddings {
 public:
  // `program` must outlive it.
  explicit Embeddings(const v1::Program& program)
      : program_(program), tables_(program.tables_size()) {}

  // `graph` and `batch` must stay as they are for the other calls.
  absl::Status Read(const Graph& graph, const Batch& batch, bool training, const ReadRows& read);
  void Pool(size_t lookup, float* output) const;
  void AddGradient(size_t lookup, const float* gradient);
  // Of the tables that have been given any since Read.
  std::vector<Rows> Gradients() const;

 private:
  struct Table {
    Scratch values;
    Scratch gradients;
    bool has_gradients = false;
  };

  Bags BagsOf(size_t lookup) const;
  const float* ValuesOf(int table) const;

  const v1::Program& program_;
  std::vector<Table> tables_;
  const Graph* graph_ = nullptr;
  const Batch* batch_ = nullptr;
};

}  // namespace gradwire
