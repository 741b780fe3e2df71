#include "trainer/data/folders.h"

#include <glob.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"

namespace gradwire {
namespace {

namespace fs = std::filesystem;

bool MayBeIdx(absl::string_view name) {
  name = absl::StripSuffix(name, ".gz");
  return absl::EndsWith(name, "ubyte") || !absl::StrContains(name, '.') ||
         absl::EndsWith(name, ".idx");
}

Paths InNaturalOrder(Paths paths) {
  std::sort(paths.begin(), paths.end(),
            [](auto& a, auto& b) { return strverscmp(a.c_str(), b.c_str()) < 0; });
  return paths;
}

// The names in `folder` that `wanted` accepts. A file and its gzipped copy count as one.
template <typename Predicate>
absl::StatusOr<std::set<std::string>> List(const fs::path& folder, Predicate wanted) {
  std::set<std::string> names;
  std::error_code error, ignored;
  for (fs::directory_iterator entry(folder.empty() ? "." : folder, error);
       !error && entry != fs::directory_iterator(); entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name[0] != '.' && !entry->is_directory(ignored) && wanted(name)) names.insert(name);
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

template <typename Predicate>
absl::StatusOr<Paths> ListPaths(const fs::path& folder, Predicate wanted) {
  GW_ASSIGN_OR_RETURN(const auto names, List(folder, [&](const std::string& name) {
                        return wanted(absl::StripSuffix(name, ".gz"));
                      }));
  Paths paths;
  for (const std::string& name : names) paths.push_back(folder / name);
  return InNaturalOrder(std::move(paths));
}

}  // namespace

absl::StatusOr<Paths> ExpandGlob(const std::string& pattern) {
  std::error_code ignored;
  if (pattern.find_first_of("*?[") == pattern.npos || fs::exists(pattern, ignored)) {
    return Paths{pattern};
  }
  glob_t found{};
  const bool any = glob(pattern.c_str(), GLOB_NOSORT, nullptr, &found) == 0;
  Paths paths = any ? Paths(found.gl_pathv, found.gl_pathv + found.gl_pathc) : Paths();
  globfree(&found);
  if (!any) return Invalid("no file matches ", pattern);
  return InNaturalOrder(std::move(paths));
}

absl::StatusOr<Paths> FindCifar(const std::string& folder, Split split) {
  return ListPaths(folder, [split](absl::string_view name) {
    if (split == Split::kTest) return name == "test_batch.bin" || name == "test.bin";
    return name == "train.bin" ||
           (absl::StartsWith(name, "data_batch_") && absl::EndsWith(name, ".bin"));
  });
}

absl::StatusOr<Paths> FindNpy(const std::string& folder) {
  return ListPaths(folder, [](absl::string_view name) { return absl::EndsWith(name, ".npy"); });
}

absl::StatusOr<Paths> FindParquet(const std::string& folder) {
  return ListPaths(folder, [](absl::string_view name) { return absl::EndsWith(name, ".parquet"); });
}

absl::StatusOr<std::string> IdxLabelFinder::Find(const std::string& images) {
  const fs::path folder = fs::path(images).parent_path();
  const std::string name = fs::path(images).filename();
  const size_t at = name.rfind("images");
  if (at == name.npos) {
    return Invalid("give a folder of IDX files, or the one with 'images' in its name");
  }
  const std::string prefix = name.substr(0, at) + "labels";
  if (!listings_.contains(folder)) {
    GW_ASSIGN_OR_RETURN(listings_[folder], List(folder, MayBeIdx));
  }
  const std::set<std::string>& all = listings_[folder];
  std::set<std::string> names;
  for (auto next = all.lower_bound(prefix); next != all.end() && next->starts_with(prefix); ++next)
    names.insert(*next);
  if (names.empty()) return Invalid("there is no ", prefix, "-idx1-ubyte beside it");
  return TheOnly(folder, names);
}

absl::StatusOr<std::string> FindIdxImages(const std::string& folder, Split split) {
  const auto in_split = [split](const std::string& name, absl::string_view kind) {
    const size_t at = name.rfind(std::string(kind));
    const absl::string_view stem = absl::string_view(name).substr(0, at - 1);
    return MayBeIdx(name) && at != name.npos && at > 0 &&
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
                   "-images-idx3-ubyte, CIFAR batches, .npy or Parquet files; CSV files and those "
                   "in its subfolders need a glob, such as '*.csv' or '*/*.parquet'"));
}

}  // namespace gradwire
