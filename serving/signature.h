#pragma once

#include <unordered_map>

#include "serving/infer_request.h"
#include "trainer/job/predictor.h"

namespace gradwire {

// The tensors that a served model takes, and how they become its samples. A model that was trained
// on a log takes each column's raw values, and any other takes arrays. It never changes.
class ModelSignature {
 public:
  // A tensor as the model's metadata describes it. -1 stands for any size.
  struct Tensor {
    std::string name;
    const char* datatype;
    Shape shape;
  };

  static absl::StatusOr<ModelSignature> Of(const Workload& workload);

  // The tensors that a request needs.
  std::vector<Tensor> Inputs() const;
  // The request's rows. `request` and the signature must outlive them. Tensors that the model does
  // not take are passed over, as a log's columns are.
  absl::StatusOr<Source> Bind(const InferRequest& request) const;

  const SampleSpec& spec() const { return spec_; }
  const v1::DataLayout& layout() const { return reading_.layout; }

 private:
  // For each of the model's inputs: its own tensor, one for each of its columns, or none.
  using Given = std::vector<std::vector<const InputTensor*>>;

  absl::StatusOr<Given> Match(const InferRequest& request) const;
  absl::Status CheckShape(size_t input, const InputTensor& tensor) const;
  absl::StatusOr<Source> BindCells(const Given& given, int64_t rows) const;
  absl::StatusOr<Source> BindArrays(Given given, int64_t rows) const;

  SampleSpec spec_;
  Reading reading_;
  // As Program.format, or empty if the model takes arrays.
  std::string format_;
  // By input: the names of the columns that have filled it, if it has had one for each value.
  std::vector<Names> columns_;
  // The ids of the words of a model that reads running text.
  std::unordered_map<std::string, int64_t> vocabulary_;
};

}  // namespace gradwire
