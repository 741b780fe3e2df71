// Guesses from a sample of a log's cells whether a column holds ids, lists of ids, or numbers.

#pragma once

#include <map>

#include "trainer/data/cells.h"

namespace gradwire {

enum class FieldKind { kIds, kList, kNumber };

FieldKind KindOf(const SampleSpec::Input& input);

class FieldGuess {
 public:
  explicit FieldGuess(std::string name) : name_(std::move(name)) {}

  void Add(absl::string_view cell, char decimal);

  bool has_values() const { return filled_ > 0; }
  FieldKind Kind() const;
  // The model's input for the column. A number gets the mean and the deviation of the sample.
  SampleSpec::Input InputOf(FieldKind kind) const;

 private:
  std::string name_;
  // How many cells have anything, and how many of those are of each sort.
  int64_t filled_ = 0;
  int64_t bracketed_ = 0;
  int64_t fractions_ = 0;
  int64_t whole_numbers_ = 0;
  bool has_leading_zeros_ = false;
  bool has_decimal_marks_ = false;
  double lowest_ = 0;
  // How many cells have each of the characters that may divide a list.
  std::map<char, int64_t> separators_;
  // Of the numbers' SignedLog, by Welford's method.
  int64_t count_ = 0;
  double mean_ = 0;
  double squares_ = 0;
};

}  // namespace gradwire
