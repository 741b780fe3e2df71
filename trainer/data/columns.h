// Tables, whose columns hold the labels and, in order, the model's inputs.

#pragma once

#include <optional>

#include "trainer/data/array_source.h"

namespace gradwire {

// The flags of the same names.
struct DataOptions {
  std::vector<std::string> label_column;
  std::vector<std::string> ignore_columns;
  std::optional<bool> header;
  std::optional<int64_t> shuffle_window;
  // Empty if it is to be worked out.
  std::string format;
  std::vector<std::string> dense_slots;
};

class Columns {
 public:
  // `names` is the header, if there is one.
  static absl::StatusOr<Columns> Map(int64_t count, const std::vector<std::string>& names,
                                     const SampleSpec& spec, const DataOptions& options);

  bool Ignores(size_t column) const { return cells_[column].input == kIgnored; }
  bool HoldsIds(size_t column) const { return cells_[column].ids; }
  // Nothing unless the column holds ids and the text is exactly one.
  std::optional<int64_t> ParseId(size_t column, absl::string_view text) const {
    return HoldsIds(column) ? spec_.inputs[cells_[column].input].ParseId(text) : std::nullopt;
  }
  // Checks a value, and puts it where its column belongs.
  absl::Status Put(size_t column, double value, Sample& sample) const;
  void PutId(size_t column, int64_t id, Sample& sample) const {
    sample.ids[cells_[column].input][cells_[column].offset] = id;
  }
  // The first column of the labels, if they were taken to be last because nothing said otherwise.
  std::optional<size_t> guessed() const { return guessed_; }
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
  std::optional<size_t> guessed_;
};

// An array of two axes as a table.
absl::StatusOr<Source> BindTable(const Array& table, const SampleSpec& spec,
                                 const DataOptions& options);

}  // namespace gradwire
