#include "trainer/data/row_encoder.h"

#include <cfloat>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/base/report.h"
#include "trainer/data/record_format.h"

namespace gradwire {

absl::Status RowEncoder::Encode(Cells cells, Sample& sample) const {
  for (size_t i = 0; i < columns_.inputs.size(); ++i) {
    const std::optional<size_t> column = columns_.inputs[i];
    const absl::string_view cell = column ? cells[*column] : "";
    const SampleSpec::Input& input = spec_.inputs[i];
    // Most cells of most logs are of this kind.
    if (input.list && input.separators.empty() && ids_ == kHashed) {
      if (!HasNoId(cell)) sample.lists[i].push_back({HashId(cell, decimal_)});
    } else if (const absl::Status status = PutInput(i, cell, sample); !status.ok()) {
      return Annotate(status, "column '" + Printable(input.name) + "'");
    }
  }
  if (columns_.label) GW_RETURN_IF_ERROR(PutLabel(cells[*columns_.label], sample));
  return columns_.weight ? PutWeight(cells[*columns_.weight], sample) : absl::OkStatus();
}

absl::Status RowEncoder::PutInput(size_t index, absl::string_view cell, Sample& sample) const {
  const SampleSpec::Input& input = spec_.inputs[index];
  const absl::Span<float> numbers = sample.inputs[index];
  if (numbers.size() == 1) return PutNumber(input, cell, numbers[0]);
  if (!input.ids && cell.empty()) {
    std::ranges::fill(numbers, 0.0f);
    return absl::OkStatus();
  }
  if (input.list) return PutList(input, cell, sample.lists[index]);
  if (std::ranges::count(cell, kListSeparator) + 1 != input.size())
    return Invalid("the model takes ", Count(input.size(), "value"), " from it");
  size_t offset = 0;
  for (absl::string_view entry : absl::StrSplit(cell, kListSeparator)) {
    entry = absl::StripAsciiWhitespace(entry);
    if (!input.ids) {
      GW_RETURN_IF_ERROR(PutNumber(input, entry, numbers[offset++]));
    } else if (const std::optional<int64_t> id = input.ParseId(entry)) {
      sample.ids[index][offset++] = *id;
    } else {
      return Invalid("'", Printable(entry), "' is not a whole number, and only a list takes text");
    }
  }
  return absl::OkStatus();
}

absl::Status RowEncoder::PutList(const SampleSpec::Input& input, absl::string_view cell,
                                 std::vector<WeightedId>& list) const {
  const bool bracketed = IsBracketed(cell);
  if (bracketed) cell = cell.substr(1, cell.size() - 2);
  absl::string_view separators = input.separators;
  if (separators.empty()) separators = {&kListSeparator, 1};
  if (bracketed) separators = ",";
  for (absl::string_view entry : absl::StrSplit(cell, absl::ByAnyChar(separators))) {
    entry = absl::StripAsciiWhitespace(entry);
    const bool quoted =
        entry.size() > 1 && entry[0] == entry.back() && absl::StrContains("'\"", entry[0]);
    if (bracketed && quoted) entry = absl::StripAsciiWhitespace(entry.substr(1, entry.size() - 2));
    if (!HasNoId(entry)) GW_RETURN_IF_ERROR(AddId(entry, list));
  }
  return absl::OkStatus();
}

absl::Status RowEncoder::AddId(absl::string_view text, std::vector<WeightedId>& list) const {
  WeightedId& added = list.emplace_back();
  const size_t colon = text.find(':');
  if (ids_ == kHashed) {
    added.id = HashId(text, decimal_);
  } else if (ids_ == kHexadecimal) {
    if (!absl::SimpleHexAtoi(text, &added.id))
      return Invalid("'", Printable(text), "' is not a hexadecimal number of up to 16 digits");
  } else if (const std::optional<int64_t> id = ListInput("").ParseId(text.substr(0, colon))) {
    added.id = *id;
    GW_ASSIGN_OR_RETURN(added.weight,
                        ParseFloat(colon == text.npos ? "1" : text.substr(colon + 1)));
  } else {
    return Invalid("'", Printable(text), "' is not an id, which is a whole number below 2^64");
  }
  return absl::OkStatus();
}

absl::Status RowEncoder::PutNumber(const SampleSpec::Input& input, absl::string_view text,
                                   float& value) const {
  value = 0;
  if (HasNoNumber(text)) return absl::OkStatus();
  const std::optional<double> number = NumberOfCell(text, decimal_);
  if (!number) {
    return Invalid("'", Printable(text), "' is not a number; write it like 1234",
                   absl::string_view(&decimal_, 1), "5",
                   absl::StrContains(text, decimal_ == '.' ? ',' : '.') ? " or see --decimal" : "",
                   ", or train with the column among the --id_columns or --list_columns");
  }
  GW_RETURN_IF_ERROR(SampleSpec::CheckFloat(*number));
  value = Transformed(input, *number);
  return absl::OkStatus();
}

absl::Status RowEncoder::PutLabel(absl::string_view cell, Sample& sample) const {
  if (cell.empty()) return Invalid("it has no label");
  // PostgreSQL writes t and f, which in a header would be names.
  const std::optional<double> label =
      cell == "t" || cell == "f" ? cell == "t" : LabelOfCell(cell, decimal_);
  if (!label)
    return Invalid("the label '", Printable(cell), "' is not a number, true, false, yes or no");
  return spec_.PutLabel(spec_.MinusOneAsZero(*label), sample);
}

absl::Status RowEncoder::PutWeight(absl::string_view cell, Sample& sample) const {
  const double weight = NumberOfCell(cell, decimal_).value_or(-1);
  if (!(weight >= 0 && weight <= FLT_MAX))
    return Invalid("the weight '", Printable(cell), "' is not a finite number from 0");
  sample.weight = weight;
  return absl::OkStatus();
}

}  // namespace gradwire
