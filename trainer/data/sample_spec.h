#pragma once

#include <string>
#include <vector>

#include "common/rows/pooling.h"
#include "common/tensor/shape.h"
#include "proto/program.pb.h"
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
    // Its ids reach no dense table, so any 64 bits will do.
    bool any_id = false;
    bool list = false;
    // The rest is as in program.proto.
    v1::Input::Transform transform = v1::Input::NONE;
    double mean = 0;
    double deviation = 0;
    std::string separators;
    uint32_t extension = 0;

    // These two leave out `id_limit` and `any_id`, which follow from the rest of the model.
    static Input Of(const v1::Input& input);
    v1::Input ToProto() const;

    int64_t size() const { return ElementCount(shape); }
    // Reads a whole number exactly.
    std::optional<int64_t> ParseId(absl::string_view text) const;
  };

  enum Label { kClass, kProbabilities, kNumbers };

  std::vector<Input> inputs;
  Label label = kClass;
  // Of one sample; for kClass, the classes.
  int64_t outputs = 0;
  // If false, labels are neither needed nor read.
  bool labelled = true;
  // Whether the samples' weights count.
  bool weighted = false;

  // Null if it has none.
  const Input* FirstList() const;
  int64_t label_size() const { return label == kClass ? 1 : outputs; }
  // Each says what is wrong with a value, without saying where it is.
  absl::Status CheckLabel(double value) const;
  static absl::Status CheckFloat(double value);
  static absl::Status CheckId(double value);
  // Checks a row's one label, and puts it where the loss takes it.
  absl::Status PutLabel(double value, Sample& sample) const;
  // Where there are two classes, they may be written as -1 and 1.
  double MinusOneAsZero(double value) const;
};

// Reads samples into one array for each input and one for the labels, of floats or of int64.
class SampleWriter {
 public:
  // `spec`, the arrays and the lists, of which there is one for each input, must outlive it.
  SampleWriter(const SampleSpec& spec, std::vector<void*> inputs, void* labels,
               absl::Span<IdLists> lists);

  // Makes the source's `row` sample `index` of the arrays, and checks its label. `index` counts up
  // from 0.
  absl::Status Read(const DataSource& source, int64_t row, int64_t index);
  // The last row's entries, for each input.
  const std::vector<std::vector<WeightedId>>& last_lists() const { return own_lists_; }
  float last_weight() const { return weight_; }

 private:
  absl::Status AppendLists();

  const SampleSpec& spec_;
  const std::vector<void*> inputs_;
  void* const labels_;
  const absl::Span<IdLists> lists_;
  std::vector<std::vector<WeightedId>> own_lists_;
  std::vector<absl::Span<float>> floats_;
  std::vector<absl::Span<int64_t>> ids_;
  // The positions of the inputs that are lists, and of the others with their sizes.
  std::vector<size_t> list_inputs_;
  std::vector<std::pair<size_t, size_t>> array_inputs_;
  float weight_ = 1;
};

// Reads one row at a time into memory of its own.
class RowReader {
 public:
  // `spec` must outlive it.
  explicit RowReader(const SampleSpec& spec);

  absl::Status Read(const DataSource& source, int64_t row) { return writer_.Read(source, row, 0); }
  // These two give the last row's values of an input of floats, and its class or its first target.
  absl::Span<const float> floats(size_t input) const;
  double label() const;

 private:
  std::vector<void*> Allocate();

  const SampleSpec& spec_;
  // One for each input, and then one for the labels. Only one of each pair is used.
  std::vector<std::vector<float>> floats_;
  std::vector<std::vector<int64_t>> ids_;
  std::vector<void*> memory_;
  SampleWriter writer_;
};

}  // namespace gradwire
