// Tables, whose columns hold the labels and, in order, the model's inputs.

#pragma once

#include "trainer/data/array_source.h"

namespace gradwire {

class Columns {
 public:
  // `names` is the header, if there is one. `labels` is `--label_column`.
  static absl::StatusOr<Columns> Map(int64_t count, const std::vector<std::string>& names,
                                     const SampleSpec& spec,
                                     const std::vector<std::string>& labels);

  bool Ignores(size_t column) const { return cells_[column].input == kIgnored; }
  bool HoldsIds(size_t column) const { return cells_[column].ids; }
  // Checks a value, and puts it where its column belongs.
  absl::Status Put(size_t column, double value, Sample& sample) const;
  void PutId(size_t column, int64_t id, Sample& sample) const {
    sample.ids[cells_[column].input][cells_[column].offset] = id;
  }
  // "column 3 ('age')", counting from 1.
  std::string Describe(size_t column) const;

 private:
  static constexpr int kLabel = -1, kIgnored = -2;

  struct Cell {
    int input = 0;
    bool ids = false;
    int64_t offset = 0;
  };

  SampleSpec spec_;
  std::vector<std::string> names_;
  std::vector<Cell> cells_;
};

// An array of two axes as a table.
absl::StatusOr<Source> BindTable(const Array& table, const SampleSpec& spec,
                                 const std::vector<std::string>& labels);

}  // namespace gradwire
