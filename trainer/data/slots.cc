#include <algorithm>
#include <cstring>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/base/report.h"
#include "trainer/data/record_format.h"

namespace gradwire {
namespace {

constexpr size_t kMaxSlotsInData = 2000;

bool Has(const Names& names, absl::string_view name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

bool Mentions(absl::string_view line, const std::string& slot) {
  for (absl::string_view word = NextWord(line); !word.empty(); word = NextWord(line)) {
    if (word.substr(0, word.find(':')) == slot) return true;
  }
  return false;
}

class Slots : public RecordFormat {
 public:
  Slots(const Paths& paths, const SampleSpec& spec, const DataOptions& options)
      : RecordFormat(paths, spec),
        labels_(options.label_column.empty() ? Names{"label", "click"} : options.label_column),
        ignored_(options.ignore_columns) {
    for (size_t i = 0; i < spec_.inputs.size(); ++i) inputs_[spec_.inputs[i].name] = i;
  }

  // Calls `visit(name, value)` for each word but the label, which it returns.
  template <typename Visit>
  absl::StatusOr<absl::string_view> Split(absl::string_view text, Visit visit) const {
    absl::string_view label;
    bool first = true;
    for (absl::string_view word = NextWord(text); !word.empty(); word = NextWord(text)) {
      const size_t colon = word.find(':');
      if (std::exchange(first, false) && colon == word.npos) {
        label = word;
        continue;
      }
      if (colon == 0 || colon == word.npos)
        return Invalid("'", Printable(word), "' is not name:value");
      const absl::string_view name = word.substr(0, colon), value = word.substr(colon + 1);
      if (Has(ignored_, name)) continue;
      if (Has(labels_, name)) {
        if (!std::exchange(label, value).empty()) {
          return Invalid("it has two labels; see --label_column and --ignore_columns");
        }
      } else if (const absl::Status status = visit(name, value); !status.ok()) {
        return Annotate(status, "slot '" + Printable(name) + "'");
      }
    }
    return label;
  }

  absl::Status Parse(const Line& line, Sample& sample) const override {
    thread_local std::vector<size_t> counts;
    counts.assign(spec_.inputs.size(), 0);
    const auto put = [&](absl::string_view name, absl::string_view value) {
      const auto found = inputs_.find(name);
      if (found == inputs_.end()) {
        return Invalid("the model has no such input; see --ignore_columns and --label_column");
      }
      return Put(found->second, value, counts[found->second], sample);
    };
    GW_ASSIGN_OR_RETURN(const absl::string_view label, Split(line.text, put));
    for (size_t i = 0; i < counts.size(); ++i) {
      const SampleSpec::Input& input = spec_.inputs[i];
      if (input.list || counts[i] == size_t(input.size())) continue;
      if (input.ids || counts[i] > 0) {
        return Invalid("slot '", Printable(input.name), "' has ", Count(counts[i], "value"),
                       ", but the model takes ", input.size());
      }
      std::fill(sample.inputs[i].begin(), sample.inputs[i].end(), 0.0f);
    }
    if (label.empty() && spec_.labelled) {
      return Invalid("it has no label, as its first word or in the slot ", ListSome(labels_),
                     "; see --label_column");
    }
    return PutLabel(label, sample);
  }

 private:
  absl::Status Put(size_t index, absl::string_view value, size_t& count, Sample& sample) const {
    const SampleSpec::Input& input = spec_.inputs[index];
    if (input.ids && value.empty()) return absl::OkStatus();
    const size_t offset = count++;
    if (!input.list && offset >= size_t(input.size())) return absl::OkStatus();
    if (!input.ids) return PutNumber(index, offset, value, sample);
    const size_t colon = input.list ? value.find(':') : value.npos;
    const std::optional<int64_t> id = input.ParseId(value.substr(0, colon));
    if (!id) {
      return Invalid("'", Printable(value), "' is not an id, which is a whole number below 2^64; ",
                     "see --dense_slots");
    }
    if (!input.list) {
      sample.ids[index][offset] = *id;
      return absl::OkStatus();
    }
    WeightedId& added = sample.lists[index].emplace_back(WeightedId{static_cast<uint64_t>(*id)});
    if (colon == value.npos) return absl::OkStatus();
    GW_ASSIGN_OR_RETURN(added.weight, ParseFloat(value.substr(colon + 1)));
    return absl::OkStatus();
  }

  const Names labels_;
  const Names ignored_;
  std::map<absl::string_view, size_t> inputs_;
};

}  // namespace

absl::StatusOr<std::vector<SampleSpec::Input>> SlotInputs(const Paths& paths,
                                                          const DataOptions& options) {
  struct Slot {
    int64_t first_row = 0;
    // How many values it has there.
    int64_t size = 0;
  };
  std::map<std::string, Slot, std::less<>> slots;
  int64_t row = 0;
  const auto count = [&](absl::string_view name, absl::string_view) {
    auto found = slots.find(name);
    if (found == slots.end()) {
      if (!std::all_of(name.begin(), name.end(), absl::ascii_isgraph)) {
        return Invalid("its name is not plain ASCII");
      }
      if (name.size() >= 10 && std::ranges::all_of(name, absl::ascii_isdigit))
        return Invalid("its name looks like an id; write slots as slot:id, not id:slot");
      if (slots.size() == kMaxSlotsInData) {
        return Invalid("there are more than ", kMaxSlotsInData,
                       " slots; is --format=libsvm meant, or are they written id:slot?");
      }
      found = slots.emplace(name, Slot{row}).first;
    }
    found->second.size += found->second.first_row == row;
    return absl::OkStatus();
  };
  const Slots format(paths, {}, options);
  Names unseen = options.ignore_columns;
  GW_RETURN_IF_ERROR(ForEachRow(format, [&](const Line& line) {
    ++row;
    std::erase_if(unseen, [&](auto& name) { return Mentions(line.text, name); });
    return format.Split(line.text, count).status();
  }));
  if (!unseen.empty()) return Invalid("--ignore_columns: the data has no slot ", ListSome(unseen));
  for (const std::string& name : options.dense_slots) {
    if (!slots.contains(name)) return Invalid("--dense_slots: the data has no slot '", name, "'");
  }
  std::vector<SampleSpec::Input> inputs;
  for (const auto& [name, slot] : slots) {
    const bool dense = options.dense_slots.empty() ? absl::StartsWith(name, "dense")
                                                   : Has(options.dense_slots, name);
    inputs.push_back(dense ? SampleSpec::Input{name, {slot.size}} : ListInput(name));
  }
  std::sort(inputs.begin(), inputs.end(),
            [](auto& a, auto& b) { return strverscmp(a.name.c_str(), b.name.c_str()) < 0; });
  return inputs;
}

Format NewSlots(const Paths& paths, const SampleSpec& spec, const DataOptions& options) {
  return std::make_shared<Slots>(paths, spec, options);
}

}  // namespace gradwire
