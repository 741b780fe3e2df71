#pragma once

#include <string>
#include <vector>

#include "common/tensor/shape.h"
#include "trainer/data/data_source.h"

namespace gradwire {

// What a model takes.
struct SampleSpec {
  struct Input {
    std::string name;
    // Without the batch axis.
    Shape shape;
    bool ids = false;
    // As in program.proto.
    bool pixels = false;
    std::vector<std::string> vocabulary;
    // Ids below this fit every table that they reach.
    int64_t id_limit = 1;

    int64_t size() const { return ElementCount(shape); }
  };

  enum Label { kClass, kProbabilities, kNumbers };

  std::vector<Input> inputs;
  Label label = kClass;
  // Of one sample; for kClass, the classes.
  int64_t outputs = 0;
  // If false, labels are neither needed nor read.
  bool labelled = true;

  int64_t label_size() const { return label == kClass ? 1 : outputs; }
  // Each says what is wrong with a value, without saying where it is.
  absl::Status CheckLabel(double value) const;
  static absl::Status CheckFloat(double value);
  static absl::Status CheckId(double value);
};

// Reads samples into one array for each input and one for the labels, of floats or of int64.
class SampleWriter {
 public:
  // Both `spec` and the arrays must outlive it.
  SampleWriter(const SampleSpec& spec, std::vector<void*> inputs, void* labels);

  // Makes the source's `row` sample `index` of the arrays, and checks its label.
  absl::Status Read(const DataSource& source, int64_t row, int64_t index);

 private:
  const SampleSpec& spec_;
  const std::vector<void*> inputs_;
  void* const labels_;
  std::vector<absl::Span<float>> floats_;
  std::vector<absl::Span<int64_t>> ids_;
};

}  // namespace gradwire
