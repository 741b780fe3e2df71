#include "trainer/data/open.h"

#include <filesystem>

#include "trainer/data/idx_dataset.h"
#include "trainer/data/synthetic.h"

namespace gradwire {
namespace {

constexpr char kSynthetic[] = "synthetic";

bool IsFolder(const std::string& name) {
  std::error_code ignored;
  return name != kSynthetic && std::filesystem::is_directory(name, ignored);
}

}  // namespace

absl::StatusOr<std::shared_ptr<DataSource>> OpenData(const std::string& name, Split split,
                                                     const SampleSpec& spec) {
  if (name == kSynthetic) return NewSyntheticData(spec.classes, split);
  if (!IsFolder(name)) return OpenIdxPair(name, spec);
  GW_ASSIGN_OR_RETURN(const std::string images, FindIdxImages(name, split));
  return OpenIdxPair(images, spec);
}

absl::StatusOr<std::shared_ptr<DataSource>> OpenDefaultTestData(const std::string& name,
                                                                const SampleSpec& spec) {
  if (!IsFolder(name) || absl::IsNotFound(FindIdxImages(name, Split::kTest).status()))
    return nullptr;
  return OpenData(name, Split::kTest, spec);
}

absl::Status LabelOutOfRange(int64_t row, double label, int64_t classes) {
  return Invalid("label ", label, " of row ", row,
                 " is out of range: the model's classes are 0 to ", classes - 1);
}

}  // namespace gradwire
