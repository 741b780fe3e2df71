// The cells that `gradwire predict --keep_columns` copies from its data to its output.

#pragma once

#include "trainer/data/log_files.h"

namespace gradwire {

class KeptColumns {
 public:
  // `wanted` has names or positions.
  static absl::StatusOr<std::unique_ptr<KeptColumns>> Open(std::shared_ptr<const LogFiles> log,
                                                           const Names& wanted);
  explicit KeptColumns(std::shared_ptr<const LogFiles> log)
      : log_(std::move(log)), files_(log_->files) {}

  int64_t rows() const { return log_->survey().summary.rows; }
  const Names& names() const { return names_; }
  // Appends the next row's cells as CSV, each with a comma after it.
  absl::Status AppendNext(std::string& text);

 private:
  const std::shared_ptr<const LogFiles> log_;
  TextFiles files_;
  Names names_;
  // By file.
  std::vector<std::vector<size_t>> positions_;
};

}  // namespace gradwire
