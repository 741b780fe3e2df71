#pragma once

#include <string>
#include <vector>

#include "trainer/data/folders.h"
#include "trainer/data/kept_columns.h"
#include "trainer/data/records.h"
#include "trainer/data/text_sources.h"

namespace gradwire {

// The fields of some data, as the inputs of a model that takes them all.
struct Schema {
  std::string format;
  std::vector<SampleSpec::Input> inputs;
};

// What `--data` or `--eval_data` names, before it is matched with a model.
class Dataset {
 public:
  // `name` is `synthetic`, `-` for standard input, a file, a glob or a folder. Arrays are read into
  // memory here.
  static absl::StatusOr<Dataset> Open(const std::string& name, Split split,
                                      DataOptions options = {});
  // Whether the training data `name` comes with a test set, which Open(name, kTest) gives.
  static bool HasTestSet(const std::string& name);
  // Every file that Open(name) may read, as far as they can be listed.
  static Paths FilesOf(const std::string& name);

  // For the models that take their sizes from the data. Synthetic data gives empty ones.
  absl::StatusOr<Shape> ImageShape() const;
  absl::StatusOr<std::vector<std::string>> Vocabulary(int64_t size) const;
  // Synthetic data has Criteo's. For a model that has been trained with the `known` fields and that
  // `layout`, they are those, and then the data's others as a further extension.
  absl::StatusOr<Schema> FindFields(Schema known = {}, const v1::DataLayout& layout = {}) const;
  bool is_synthetic() const { return sets_.empty() && texts_.empty(); }
  // Unless the options name one.
  void PreferFormat(const std::string& format);

  // Call it once.
  absl::StatusOr<Source> Bind(const SampleSpec& spec, Reading& reading) const;
  // The cells of these columns, for data that is CSV or Parquet. `layout` is the model's.
  absl::StatusOr<std::unique_ptr<KeptColumns>> Keep(const Names& columns,
                                                    const v1::DataLayout& layout) const;

 private:
  absl::Status AddFolder(const std::string& folder);
  // OUT_OF_RANGE if it is empty.
  absl::Status AddFile(const std::string& path);
  absl::Status AddIdx(const std::string& images);
  absl::StatusOr<Source> BindText(const SampleSpec& spec, Reading& reading) const;
  absl::StatusOr<Source> BindSet(ArraySet set, const SampleSpec& spec, Reading& reading) const;
  std::string LabelName() const;
  absl::StatusOr<std::shared_ptr<LogFiles>> AsLog(const v1::DataLayout& layout) const;

  std::string name_;
  Split split_ = Split::kTrain;
  DataOptions options_;
  // One of these holds the files, or none if the data is synthetic.
  std::vector<ArraySet> sets_;
  Paths texts_;
  IdxLabelFinder idx_labels_;
  // The texts once they have been opened as a log, which takes a pass over them.
  mutable std::shared_ptr<LogFiles> log_;
};

}  // namespace gradwire
