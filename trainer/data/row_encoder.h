// Turns the cells of a log's row into a sample. Training and all ways of scoring use this one
// class.

#pragma once

#include "trainer/data/cells.h"

namespace gradwire {

class RowEncoder {
 public:
  // How a list's ids are written. A log's are hashed, and the others are for scoring models that
  // were trained on records. A decimal id may be followed by a colon and its weight.
  enum Ids { kHashed, kDecimal, kHexadecimal };

  // Positions among a row's cells.
  struct Columns {
    // One for each input. An input that has none is empty in every row.
    std::vector<std::optional<size_t>> inputs;
    std::optional<size_t> label;
    std::optional<size_t> weight;
  };

  // `spec` must outlive it.
  RowEncoder(const SampleSpec& spec, Columns columns, char decimal = '.', Ids ids = kHashed)
      : spec_(spec), columns_(std::move(columns)), decimal_(decimal), ids_(ids) {}

  // The cells have no spaces around them. An error names the column.
  absl::Status Encode(Cells cells, Sample& sample) const;

 private:
  absl::Status PutInput(size_t index, absl::string_view cell, Sample& sample) const;
  absl::Status PutList(const SampleSpec::Input& input, absl::string_view cell,
                       std::vector<WeightedId>& list) const;
  absl::Status AddId(absl::string_view text, std::vector<WeightedId>& list) const;
  absl::Status PutNumber(const SampleSpec::Input& input, absl::string_view text,
                         float& value) const;
  absl::Status PutLabel(absl::string_view cell, Sample& sample) const;
  absl::Status PutWeight(absl::string_view cell, Sample& sample) const;

  const SampleSpec& spec_;
  const Columns columns_;
  const char decimal_;
  const Ids ids_;
};

}  // namespace gradwire
