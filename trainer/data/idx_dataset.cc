#include "trainer/data/idx_dataset.h"

#include <cmath>
#include <filesystem>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "trainer/data/idx.h"

namespace gradwire {
namespace {

namespace fs = std::filesystem;

class IdxDataset : public DataSource {
 public:
  IdxDataset(IdxArray images, IdxArray labels)
      : images_(std::move(images)), labels_(std::move(labels)) {}

  int64_t size() const override { return images_.shape()[0]; }
  std::optional<uint64_t> fingerprint() const override { return images_.Hash(labels_.Hash(0)); }

  absl::Status Read(int64_t row, Sample& sample) const override {
    images_.ToFloats(row * sample.inputs[0].size(), sample.inputs[0]);
    sample.label = labels_.At(row);
    return absl::OkStatus();
  }

 private:
  const IdxArray images_, labels_;
};

// The names in `folder` that `wanted` accepts. A file and its gzipped copy count as one.
template <typename Predicate>
absl::StatusOr<std::set<std::string>> List(const fs::path& folder, Predicate wanted) {
  std::set<std::string> names;
  std::error_code error, ignored;
  for (fs::directory_iterator entry(folder.empty() ? "." : folder, error);
       !error && entry != fs::directory_iterator(); entry.increment(error)) {
    const std::string name = entry->path().filename();
    const absl::string_view plain = absl::StripSuffix(name, ".gz");
    const bool is_idx = absl::EndsWith(plain, "ubyte") || !absl::StrContains(plain, '.') ||
                        absl::EndsWith(plain, ".idx");
    if (name[0] != '.' && is_idx && !entry->is_directory(ignored) && wanted(name))
      names.insert(name);
  }
  if (error) return Invalid("cannot list ", folder.string(), ": ", error.message());
  for (const std::string& name : std::set(names)) names.erase(name + ".gz");
  return names;
}

absl::StatusOr<std::string> TheOnly(const fs::path& folder, const std::set<std::string>& names) {
  if (names.size() == 1) return folder / *names.begin();
  return Invalid(folder.string(), " holds several candidates (", absl::StrJoin(names, ", "),
                 "); name one images file");
}

absl::StatusOr<std::string> FindLabels(const fs::path& images) {
  const std::string name = images.filename();
  const size_t at = name.rfind("images");
  if (at == name.npos) {
    return Invalid(images.string(),
                   ": give a folder of IDX files, or the one with 'images' in its name");
  }
  const std::string prefix = name.substr(0, at) + "labels";
  GW_ASSIGN_OR_RETURN(const auto names, List(images.parent_path(), [&](const std::string& other) {
                        return absl::StartsWith(other, prefix);
                      }));
  if (names.empty())
    return Invalid(images.string(), ": there is no ", prefix, "-idx1-ubyte beside it");
  return TheOnly(images.parent_path(), names);
}

// Axes of size 1 do not matter, and either side may be flat.
bool Fits(Shape sample, Shape input) {
  std::erase(sample, 1);
  std::erase(input, 1);
  return sample == input ||
         ((sample.size() == 1 || input.size() == 1) && ElementCount(sample) == ElementCount(input));
}

absl::Status CheckLabels(const IdxArray& labels, int64_t rows, int64_t classes) {
  if (labels.shape()[0] != rows || ElementCount(labels.shape()) != rows) {
    return Invalid("its shape is ", FormatShape(labels.shape()), ", but there are ", rows,
                   " images");
  }
  for (int64_t row = 0; row < rows; ++row) {
    const double label = labels.At(row);
    if (!(label >= 0 && label < classes && label == std::floor(label))) {
      return LabelOutOfRange(row, label, classes);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> FindIdxImages(const std::string& folder, Split split) {
  const auto in_split = [split](const std::string& name, absl::string_view kind) {
    const size_t at = name.rfind(std::string(kind));
    const absl::string_view stem = absl::string_view(name).substr(0, at - 1);
    return at != name.npos && at > 0 &&
           (split == Split::kTrain ? absl::EndsWith(stem, "train")
                                   : absl::EndsWith(stem, "t10k") || absl::EndsWith(stem, "test"));
  };
  GW_ASSIGN_OR_RETURN(const auto images,
                      List(folder, [&](auto& name) { return in_split(name, "images"); }));
  if (!images.empty()) return TheOnly(folder, images);
  GW_ASSIGN_OR_RETURN(const auto labels,
                      List(folder, [&](auto& name) { return in_split(name, "labels"); }));
  return absl::Status(
      labels.empty() ? absl::StatusCode::kNotFound : absl::StatusCode::kInvalidArgument,
      absl::StrCat(folder, " holds no ", split == Split::kTrain ? "train" : "t10k",
                   "-images-idx3-ubyte, gzipped or not"));
}

absl::StatusOr<std::shared_ptr<DataSource>> OpenIdxPair(const std::string& images_path,
                                                        const SampleSpec& spec) {
  GW_ASSIGN_OR_RETURN(IdxArray images, IdxArray::Read(images_path));
  GW_ASSIGN_OR_RETURN(const std::string labels_path, FindLabels(images_path));
  if (spec.inputs.size() != 1) {
    return Invalid(images_path, ": IDX files feed one input, and the model has ",
                   spec.inputs.size());
  }
  const Shape sample(images.shape().begin() + 1, images.shape().end());
  if (!Fits(sample, spec.inputs[0])) {
    return Invalid(images_path, ": its samples have the shape ", FormatShape(sample),
                   ", but the model takes ", FormatShape(spec.inputs[0]));
  }
  GW_ASSIGN_OR_RETURN(IdxArray labels, IdxArray::Read(labels_path));
  GW_RETURN_IF_ERROR(Annotate(CheckLabels(labels, images.shape()[0], spec.classes), labels_path));
  return std::make_shared<IdxDataset>(std::move(images), std::move(labels));
}

}  // namespace gradwire
