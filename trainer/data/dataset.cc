#include "trainer/data/dataset.h"

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "trainer/data/columns.h"
#include "trainer/data/dialect.h"
#include "trainer/data/foreign_formats.h"
#include "trainer/data/log.h"
#include "trainer/data/parquet.h"
#include "trainer/data/pixels.h"
#include "trainer/data/standard_input.h"
#include "trainer/data/synthetic.h"

namespace gradwire {
namespace {

constexpr char kSynthetic[] = "synthetic";
constexpr char kFieldFormats[] = "CSV, Parquet, libsvm, Criteo's TSV or slots";

bool IsFolder(const std::string& name) {
  std::error_code ignored;
  return name != kSynthetic && std::filesystem::is_directory(name, ignored);
}

// A lone .npy has no name.
bool IsTable(const ArraySet& set) {
  return set.arrays.size() == 1 && set.arrays[0].name.empty() && set.arrays[0].shape.size() == 2;
}

// A flat row is a square of one channel or three.
absl::StatusOr<Shape> AsImage(const Shape& sample) {
  if (sample.size() == 2) return Shape{1, sample[0], sample[1]};
  if (sample.size() == 3 && (sample[2] > 4 || sample[0] <= 4)) return sample;
  for (const int64_t channels : {1, 3}) {
    const int64_t side = sample.size() == 1 ? std::llround(std::sqrt(sample[0] / channels)) : 0;
    if (side > 0 && channels * side * side == sample[0]) return Shape{channels, side, side};
  }
  return Invalid("its samples of ", FormatShape(sample),
                 " are not images of [channels, height, width], nor flattened square ones");
}

}  // namespace

absl::StatusOr<Dataset> Dataset::Open(const std::string& name, Split split, DataOptions options) {
  Dataset dataset;
  dataset.name_ = name;
  dataset.split_ = split;
  dataset.options_ = std::move(options);
  if (name == kSynthetic) return dataset;
  GW_ASSIGN_OR_RETURN(const Paths paths, ExpandGlob(name == "-" ? kStandardInput : name));
  absl::Status empty;
  for (const std::string& path : paths) {
    const absl::Status status = IsFolder(path) ? dataset.AddFolder(path) : dataset.AddFile(path);
    // Programs that write their output in parts leave empty ones.
    if (IsFolder(path) || !absl::IsOutOfRange(status)) GW_RETURN_IF_ERROR(status);
    empty.Update(status);
  }
  if (dataset.sets_.empty() && dataset.texts_.empty()) return empty;
  if (!dataset.sets_.empty() && !dataset.texts_.empty()) {
    return Invalid(name, " matches both text, such as ", dataset.texts_[0], ", and arrays");
  }
  return dataset;
}

bool Dataset::HasTestSet(const std::string& name) {
  return IsFolder(name) && (!absl::IsNotFound(FindIdxImages(name, Split::kTest).status()) ||
                            !FindCifar(name, Split::kTest).value_or(Paths()).empty());
}

Paths Dataset::FilesOf(const std::string& name) {
  Paths files;
  const auto add = [&](const Paths& paths) {
    files.insert(files.end(), paths.begin(), paths.end());
  };
  IdxLabelFinder finder;
  const auto add_with_labels = [&](const std::string& path) {
    add({path, finder.Find(path).value_or(path)});
  };
  for (const std::string& path :
       name == kSynthetic ? Paths() : ExpandGlob(name).value_or(Paths())) {
    if (!IsFolder(path)) {
      add_with_labels(path);
      continue;
    }
    add(FindNpy(path).value_or(Paths()));
    add(FindParquet(path).value_or(Paths()));
    for (const Split split : {Split::kTrain, Split::kTest}) {
      add(FindCifar(path, split).value_or(Paths()));
      if (const auto images = FindIdxImages(path, split); images.ok()) add_with_labels(*images);
    }
  }
  return files;
}

absl::Status Dataset::AddFolder(const std::string& folder) {
  const absl::StatusOr<std::string> images = FindIdxImages(folder, split_);
  if (images.ok()) return AddIdx(*images);
  if (!absl::IsNotFound(images.status())) return images.status();
  GW_ASSIGN_OR_RETURN(Paths parts, FindCifar(folder, split_));
  GW_ASSIGN_OR_RETURN(const Paths arrays, FindNpy(folder));
  if (parts.empty() && arrays.empty()) {
    GW_ASSIGN_OR_RETURN(parts, FindParquet(folder));
  }
  for (const std::string& path : parts) GW_RETURN_IF_ERROR(AddFile(path));
  if (!parts.empty()) return absl::OkStatus();
  if (arrays.empty()) return images.status();
  ArraySet& set = sets_.emplace_back(ArraySet{folder});
  for (const std::string& path : arrays) {
    GW_ASSIGN_OR_RETURN(set.arrays.emplace_back(), ReadNpy(path));
    set.arrays.back().name =
        std::filesystem::path(std::string(absl::StripSuffix(path, ".gz"))).stem();
  }
  return absl::OkStatus();
}

absl::Status Dataset::AddIdx(const std::string& images) {
  GW_ASSIGN_OR_RETURN(Array pixels, ReadIdx(images));
  ArraySet& set = sets_.emplace_back(ArraySet{images, {std::move(pixels)}});
  set.arrays.back().name = "image";
  const absl::StatusOr<std::string> labels = idx_labels_.Find(images);
  if (!labels.ok()) {
    set.remarks.emplace_back(labels.status().message());
    return absl::OkStatus();
  }
  const absl::StatusOr<Array> array = ReadIdx(*labels);
  // Labels with no rows do not make the images empty.
  if (!array.ok()) return Invalid(array.status().message());
  set.arrays.emplace_back(*array).name = "label";
  return absl::OkStatus();
}

// The contents decide, except for CIFAR, which has no header.
absl::Status Dataset::AddFile(const std::string& path) {
  if (IsParquet(path)) {
    texts_.push_back(path);
    return absl::OkStatus();
  }
  GW_ASSIGN_OR_RETURN(const auto reader, OpenBytes(path));
  std::string start(kSignatureBytes, ' ');
  const absl::StatusOr<size_t> count = reader->Read(start.data(), start.size());
  if (!count.ok()) return Annotate(count.status(), path);
  if (*count == 0) return absl::OutOfRangeError(path + ": it is empty");
  const bool cifar = absl::EndsWithIgnoreCase(absl::StripSuffix(path, ".gz"), ".bin");
  const bool npy = absl::StartsWith(start, "\x93NUMPY"), idx = start[0] == 0 && start[1] == 0;
  if (!cifar && !npy && !idx) GW_RETURN_IF_ERROR(Annotate(CheckNotForeign(start), path));
  ArraySet set{path};
  if (npy) {
    GW_ASSIGN_OR_RETURN(set.arrays.emplace_back(), ReadNpy(path));
    set.remarks.emplace_back(
        "give a table with the labels as a column, an .npz, or a folder that has label.npy");
  } else if (absl::StartsWith(start, "PK\3\4") || absl::StartsWith(start, "PK\5\6")) {
    if (path == kStandardInput) return Invalid(path, ": an .npz must be given as a file");
    GW_ASSIGN_OR_RETURN(set.arrays, ReadNpz(path, set.remarks));
  } else if (cifar) {
    GW_ASSIGN_OR_RETURN(set.arrays, ReadCifar(path));
  } else if (idx) {
    return AddIdx(path);
  } else {
    texts_.push_back(path);
    return absl::OkStatus();
  }
  sets_.push_back(std::move(set));
  return absl::OkStatus();
}

std::string Dataset::LabelName() const { return absl::StrJoin(options_.label_column, ","); }

absl::StatusOr<Shape> Dataset::ImageShape() const {
  std::vector<Shape> samples;
  if (!texts_.empty()) {
    GW_ASSIGN_OR_RETURN(const Dialect dialect, Dialect::Sniff(texts_[0], options_));
    // Less the label, the rows' numbers, both or neither.
    for (const int64_t others : {1, 0, 2}) samples.push_back({int64_t(dialect.columns) - others});
  } else if (sets_.empty()) {
    return Shape();
  } else if (const ArraySet& set = sets_[0]; IsTable(set)) {
    samples = {{set.arrays[0].shape[1] - 1}, {set.arrays[0].shape[1]}};
  } else {
    GW_ASSIGN_OR_RETURN(const Array images, set.Input("image", true, set.Labels(LabelName())));
    samples.emplace_back(images.shape.begin() + 1, images.shape.end());
  }
  for (const Shape& sample : samples) {
    if (absl::StatusOr<Shape> image = AsImage(sample); image.ok()) return image;
  }
  return Annotate(AsImage(samples[0]).status(), name_);
}

absl::StatusOr<std::vector<std::string>> Dataset::Vocabulary(int64_t size) const {
  if (texts_.empty()) return std::vector<std::string>();
  return CountVocabulary(texts_, size);
}

absl::StatusOr<std::shared_ptr<LogFiles>> Dataset::AsLog(const v1::DataLayout& layout) const {
  if (log_ == nullptr) {
    GW_ASSIGN_OR_RETURN(log_, LogFiles::Open(texts_, options_, layout.log()));
  }
  return log_;
}

absl::StatusOr<Schema> Dataset::FindFields(Schema known, const v1::DataLayout& layout) const {
  if (!sets_.empty()) return Invalid(name_, " holds arrays, but the model takes ", kFieldFormats);
  if (is_synthetic() && !known.inputs.empty()) return known;
  GW_RETURN_IF_ERROR(CheckSameIds(options_.format, known.format));
  std::string format = options_.format.empty() ? known.format : options_.format;
  if (format.empty()) {
    GW_ASSIGN_OR_RETURN(format, is_synthetic() ? kCriteo : FindFormat(texts_, options_));
  }
  std::vector<SampleSpec::Input> found;
  if (format == kCsv) {
    if (is_synthetic()) return Invalid("--format=csv needs a file, whose columns are the fields");
    GW_ASSIGN_OR_RETURN(const std::shared_ptr<LogFiles> log, AsLog(layout));
    GW_ASSIGN_OR_RETURN(found, LogInputs(*log, options_, layout, known.inputs));
  } else {
    GW_ASSIGN_OR_RETURN(found, RecordInputs(texts_, format, options_, layout));
  }
  Schema schema{format, std::move(known.inputs)};
  const uint32_t extension = schema.inputs.empty() ? 0 : schema.inputs.back().extension + 1;
  for (SampleSpec::Input& input : found) {
    input.extension = extension;
    if (std::ranges::count(schema.inputs, input.name, &SampleSpec::Input::name) == 0)
      schema.inputs.push_back(std::move(input));
  }
  return schema;
}

absl::StatusOr<std::unique_ptr<KeptColumns>> Dataset::Keep(const Names& columns,
                                                           const v1::DataLayout& layout) const {
  if (texts_.empty() || options_.format == kLibsvm || options_.format == kSlots)
    return Invalid("the data must be CSV or Parquet");
  GW_ASSIGN_OR_RETURN(const std::shared_ptr<LogFiles> log, AsLog(layout));
  return KeptColumns::Open(log, columns);
}

void Dataset::PreferFormat(const std::string& format) {
  if (options_.format.empty()) options_.format = format;
}

absl::StatusOr<Source> Dataset::BindText(const SampleSpec& spec, Reading& reading) const {
  const bool has_fields = std::ranges::any_of(spec.inputs, [](const SampleSpec::Input& input) {
    return input.list || input.transform == v1::Input::STANDARD_LOG;
  });
  if (!has_fields && (options_.format.empty() || options_.format == kCsv)) {
    GW_RETURN_IF_ERROR(CheckFlagsFit("", options_));
    return spec.inputs[0].vocabulary.empty() ? OpenCsv(texts_, spec, options_, reading)
                                             : OpenWords(texts_, spec, options_);
  }
  GW_ASSIGN_OR_RETURN(const std::string format, FindFormat(texts_, options_));
  GW_RETURN_IF_ERROR(CheckFlagsFit(format, options_));
  if (spec.labelled && spec.label_size() != 1) {
    return Invalid(texts_[0], ": ", format, " rows have one label, but the loss takes ",
                   spec.label_size());
  }
  if (format != kCsv) return OpenRecords(texts_, format, spec, options_, reading);
  GW_ASSIGN_OR_RETURN(const std::shared_ptr<LogFiles> log, AsLog(reading.layout));
  return OpenLog(log, spec, options_, reading);
}

absl::StatusOr<Source> Dataset::BindSet(ArraySet set, const SampleSpec& spec,
                                        Reading& reading) const {
  if (IsTable(set)) {
    GW_ASSIGN_OR_RETURN(const Source rows, BindTable(set.arrays[0], spec, options_, reading));
    return ScalePixels({name_, rows, split_}, spec, reading);
  }
  for (Array& array : set.arrays) array.pixels &= !TakesUndividedBytes(reading.layout);
  const std::string known_label = absl::StrJoin(reading.layout.label_names(), ",");
  const bool as_known = LabelName().empty() && set.Labels(known_label) != nullptr;
  GW_ASSIGN_OR_RETURN(const Source rows,
                      BindArrays(set, spec, as_known ? known_label : LabelName()));
  const Names& flag = options_.label_column;
  if (!as_known) reading.layout.mutable_label_names()->Assign(flag.begin(), flag.end());
  return ScalePixels({name_, rows, split_, set.arrays[0].pixels}, spec, reading);
}

absl::StatusOr<Source> Dataset::Bind(const SampleSpec& spec, Reading& reading) const {
  if (texts_.empty()) GW_RETURN_IF_ERROR(CheckFlagsFit("", options_));
  if (is_synthetic()) return NewSyntheticData(spec, split_);
  if (!texts_.empty()) {
    GW_ASSIGN_OR_RETURN(const Source rows, BindText(spec, reading));
    if (rows->window() < rows->size() && split_ == Split::kTrain) {
      reading.notes.push_back(absl::StrCat(name_, " is streamed, and shuffled only within each ",
                                           rows->window(), " rows; see --shuffle_window"));
    }
    return ScalePixels({name_, rows, split_}, spec, reading);
  }
  if (const SampleSpec::Input* list = spec.FirstList()) {
    return Invalid(name_, " holds arrays, but the model's input '", list->name,
                   "' is a list, which needs ", kFieldFormats);
  }
  std::vector<Source> parts;
  for (const ArraySet& set : sets_) {
    GW_ASSIGN_OR_RETURN(parts.emplace_back(), BindSet(set, spec, reading));
  }
  return Concatenate(std::move(parts));
}

}  // namespace gradwire
