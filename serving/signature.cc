#include "serving/signature.h"

#include <charconv>
#include <cmath>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/base/report.h"
#include "trainer/data/cell_source.h"
#include "trainer/data/column_roles.h"
#include "trainer/data/log.h"
#include "trainer/data/pixels.h"

namespace gradwire {
namespace {

using Json = nlohmann::json;

std::string Quoted(const std::string& name) { return "input '" + Printable(name) + "'"; }

// The text that a log's cell would have for a value.
absl::StatusOr<std::string> CellOf(const Json& value, const InputTensor& tensor, bool is_id) {
  if (value.is_string()) return value.get<std::string>();
  if (!value.is_number_float()) return value.is_null() ? "" : value.dump();
  const double number = tensor.is_float32 ? value.get<float>() : value.get<double>();
  if (std::isnan(number)) return "";
  if (is_id && std::abs(number) > (tensor.is_float32 ? 0x1p24 : 0x1p53)) {
    return Invalid(Quoted(tensor.name), ": the id ", number,
                   " is a float, and so has lost digits; send it as BYTES or INT64");
  }
  char text[32];
  if (std::abs(number) < 0x1p53 && number == std::floor(number))
    return absl::StrCat(int64_t(number));
  return std::string(text, tensor.is_float32
                               ? std::to_chars(text, std::end(text), float(number)).ptr
                               : std::to_chars(text, std::end(text), number).ptr);
}

// Finds a request's tensor by its name. Case matters only where it tells tensors apart.
class TensorNames {
 public:
  explicit TensorNames(const InferRequest& request) {
    for (const InputTensor& tensor : request.inputs)
      by_lower_name_.emplace(absl::AsciiStrToLower(tensor.name), &tensor);
  }

  absl::StatusOr<const InputTensor*> Find(const std::string& name) const {
    const auto [begin, end] = by_lower_name_.equal_range(absl::AsciiStrToLower(name));
    const auto is_exact = [&](const auto& entry) { return entry.second->name == name; };
    const auto exact = std::find_if(begin, end, is_exact);
    const int64_t count =
        exact == end ? std::distance(begin, end) : std::count_if(exact, end, is_exact);
    if (count > 1) return Invalid("several inputs are named '", Printable(name), "'");
    return count == 0 ? nullptr : (exact == end ? begin : exact)->second;
  }

 private:
  std::multimap<std::string, const InputTensor*> by_lower_name_;
};

class ArraySource : public DataSource {
 public:
  ArraySource(std::vector<std::vector<const InputTensor*>> given, int64_t rows,
              const std::unordered_map<std::string, int64_t>& vocabulary)
      : given_(std::move(given)), rows_(rows), vocabulary_(vocabulary) {}

  int64_t size() const override { return rows_; }

  absl::Status Read(int64_t row, Sample& sample) const override {
    for (size_t input = 0; input < given_.size(); ++input) {
      size_t offset = 0;
      for (const InputTensor* tensor : given_[input]) {
        const size_t size = tensor->row_size();
        for (const Json& value : absl::MakeSpan(tensor->values).subspan(row * size, size)) {
          const absl::Status put = sample.ids[input].empty()
                                       ? PutFloat(value, sample.inputs[input][offset++])
                                       : PutId(value, sample.ids[input][offset++]);
          if (!put.ok()) return Annotate(put, Quoted(tensor->name));
        }
      }
    }
    return absl::OkStatus();
  }

 private:
  static absl::Status PutFloat(const Json& value, float& place) {
    if (value.is_null() || value.is_string())
      return Invalid("it takes numbers, and not ", value.is_null() ? "null" : "text");
    const double number = value.is_boolean() ? value.get<bool>() : value.get<double>();
    GW_RETURN_IF_ERROR(SampleSpec::CheckFloat(number));
    place = number;
    return absl::OkStatus();
  }

  absl::Status PutId(const Json& value, int64_t& place) const {
    if (value.is_string() && !vocabulary_.empty()) {
      const auto word = vocabulary_.find(value.get_ref<const std::string&>());
      place = word == vocabulary_.end() ? 0 : word->second;
      return absl::OkStatus();
    }
    if (!value.is_number()) return Invalid("it takes ids, which are whole numbers");
    if (value.is_number_float()) GW_RETURN_IF_ERROR(SampleSpec::CheckId(value.get<double>()));
    place = value.get<int64_t>();
    return absl::OkStatus();
  }

  const std::vector<std::vector<const InputTensor*>> given_;
  const int64_t rows_;
  const std::unordered_map<std::string, int64_t>& vocabulary_;
};

Shape WithoutOnes(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace

absl::StatusOr<ModelSignature> ModelSignature::Of(const Workload& workload) {
  ModelSignature signature;
  const SampleSpec& spec = signature.spec_ = workload.spec;
  signature.reading_ = workload.reading;
  signature.columns_.resize(spec.inputs.size());
  GW_ASSIGN_OR_RETURN(const auto table, ColumnRoles::Of(signature.layout(), spec));
  if (!table) signature.format_ = workload.program.format();
  if (signature.format_.empty() && spec.FirstList()) signature.format_ = kSlots;
  size_t value = 0;
  for (size_t i = 0; i < spec.inputs.size(); ++i) {
    const SampleSpec::Input& input = spec.inputs[i];
    for (int64_t j = 0; j < input.size(); ++j) {
      if (table && !table->names.empty()) {
        signature.columns_[i].push_back(table->names[table->values[value++]]);
      } else if (signature.format_ == kCriteo && input.name == "dense") {
        signature.columns_[i].push_back(absl::StrCat("I", j + 1));
      }
    }
    for (size_t id = 0; id < input.vocabulary.size(); ++id)
      signature.vocabulary_.emplace(input.vocabulary[id], id);
  }
  return signature;
}

std::vector<ModelSignature::Tensor> ModelSignature::Inputs() const {
  std::vector<Tensor> tensors;
  for (size_t i = 0; i < spec_.inputs.size(); ++i) {
    const SampleSpec::Input& input = spec_.inputs[i];
    if (!format_.empty() && !NeedsColumn(layout(), input.name)) continue;
    const char* datatype = input.list || !input.vocabulary.empty() ? "BYTES"
                           : input.ids                             ? "INT64"
                           : format_.empty()                       ? "FP32"
                                                                   : "FP64";
    for (const std::string& column : columns_[i]) tensors.push_back({column, datatype, {-1}});
    if (!columns_[i].empty()) continue;
    Shape& shape = tensors.emplace_back(Tensor{input.name, datatype, {-1}}).shape;
    if (input.size() > 1) shape.insert(shape.end(), input.shape.begin(), input.shape.end());
  }
  return tensors;
}

absl::Status ModelSignature::CheckShape(size_t index, const InputTensor& tensor) const {
  const SampleSpec::Input& input = spec_.inputs[index];
  const Shape shape = WithoutOnes({tensor.shape.begin() + 1, tensor.shape.end()});
  const bool is_list = input.list && (format_ != kCsv || !input.separators.empty());
  if (shape == WithoutOnes(input.shape) || shape == Shape{input.size()} ||
      (shape.size() <= 1 && is_list)) {
    return absl::OkStatus();
  }
  return Invalid(Quoted(tensor.name), " has the shape ", FormatShape(tensor.shape),
                 ", but after the rows the model takes ",
                 input.size() == 1 ? "one value" : FormatShape(input.shape));
}

absl::StatusOr<ModelSignature::Given> ModelSignature::Match(const InferRequest& request) const {
  const TensorNames names(request);
  Given given(spec_.inputs.size());
  Names lacking;
  for (size_t i = 0; i < given.size(); ++i) {
    const std::string& name = spec_.inputs[i].name;
    const bool is_needed = format_.empty() || NeedsColumn(layout(), name);
    GW_ASSIGN_OR_RETURN(const InputTensor* whole, names.Find(name));
    // A table's column may have the name of the input that it is a part of.
    if (whole != nullptr && std::ranges::count(columns_[i], name) == 0) {
      GW_RETURN_IF_ERROR(CheckShape(i, *whole));
      given[i] = {whole};
      continue;
    }
    if (is_needed && columns_[i].empty()) lacking.push_back(name);
    for (size_t j = 0; is_needed && j < columns_[i].size(); ++j) {
      GW_ASSIGN_OR_RETURN(const InputTensor* column, names.Find(columns_[i][j]));
      if (column != nullptr && column->row_size() != 1)
        return Invalid(Quoted(column->name), " takes one value for each row");
      column == nullptr ? lacking.push_back(columns_[i][j]) : given[i].push_back(column);
    }
  }
  if (lacking.empty()) return given;
  return Invalid("there is no input for ", ListSome(lacking), ", which the model takes");
}

absl::StatusOr<Source> ModelSignature::BindCells(const Given& given, int64_t rows) const {
  CellColumns columns(given.size());
  int64_t items = 0;
  for (size_t input = 0; input < given.size(); ++input) {
    const std::string ends = spec_.inputs[input].separators + kListSeparator;
    if (!given[input].empty()) columns[input].resize(rows);
    for (size_t row = 0; row < columns[input].size(); ++row) {
      std::string& cell = columns[input][row];
      for (const InputTensor* tensor : given[input]) {
        const size_t size = tensor->row_size();
        for (const Json& value : absl::MakeSpan(tensor->values).subspan(row * size, size)) {
          GW_ASSIGN_OR_RETURN(const std::string text,
                              CellOf(value, *tensor, spec_.inputs[input].ids));
          (cell += text) += kListSeparator;
        }
      }
      if (spec_.inputs[input].list)
        items += std::ranges::count_if(cell, [&](char c) { return absl::StrContains(ends, c); });
      if (items > kMaxRequestValues) {
        return absl::OutOfRangeError(
            absl::StrCat("a request's lists have at most ", kMaxRequestValues, " values"));
      }
      if (!cell.empty()) cell.pop_back();
    }
  }
  return NewCellSource(std::move(columns), rows, spec_, format_, layout());
}

absl::StatusOr<Source> ModelSignature::BindArrays(Given given, int64_t rows) const {
  auto source = std::make_shared<ArraySource>(std::move(given), rows, vocabulary_);
  if (rows == 0) return source;
  Reading reading = reading_;
  return ScalePixels({"the request", source, Split::kTest}, spec_, reading);
}

absl::StatusOr<Source> ModelSignature::Bind(const InferRequest& request) const {
  GW_ASSIGN_OR_RETURN(Given given, Match(request));
  const InputTensor& first = request.inputs[0];
  for (const InputTensor& tensor : request.inputs) {
    if (tensor.shape[0] == first.shape[0]) continue;
    return Invalid(Quoted(first.name), " has ", Count(first.shape[0], "row"), ", but ",
                   Quoted(tensor.name), " has ", tensor.shape[0]);
  }
  const int64_t rows = first.shape[0];
  if (rows * spec_.outputs > kMaxRequestValues) {
    return absl::OutOfRangeError(absl::StrCat("a request to this model has at most ",
                                              kMaxRequestValues / spec_.outputs, " rows"));
  }
  return format_.empty() ? BindArrays(std::move(given), rows) : BindCells(given, rows);
}

}  // namespace gradwire
