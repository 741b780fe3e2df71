#include "trainer/backend/cuda/plugin.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

#include "absl/strings/str_split.h"
#include "common/base/version.h"

namespace gradwire {
namespace {

namespace fs = std::filesystem;

constexpr char kPlugin[] = "libgradwire_cuda.so";

// A trainer program of a user's own finds it beside `gradwire`.
absl::StatusOr<std::string> FindPlugin() {
  // Loading the plugin maps a gigabyte of libraries, which is in vain without this one.
  if (dlopen("libcuda.so.1", RTLD_LAZY) == nullptr) return Refused("there is no NVIDIA driver");
  std::error_code ignored;
  std::vector<fs::path> folders = {fs::read_symlink("/proc/self/exe", ignored).parent_path()};
  const char* path = std::getenv("PATH");
  for (const absl::string_view folder : absl::StrSplit(path == nullptr ? "" : path, ':')) {
    folders.emplace_back(std::string(folder));
  }
  for (const fs::path& folder : folders) {
    if (folder.is_absolute() && fs::exists(folder / kPlugin, ignored)) return folder / kPlugin;
  }
  return Refused("there is no ", kPlugin,
                 " beside this program or on PATH; it is built where the CUDA toolkit and cuDNN 9 "
                 "are installed");
}

}  // namespace

absl::StatusOr<OpenedDevice> OpenCudaPlugin(const std::string& given, const CudaOptions& options) {
  GW_ASSIGN_OR_RETURN(const std::string path,
                      given.empty() ? FindPlugin() : fs::absolute(given).string());
  // It is never unloaded, since memory that it has handed out may outlive its back end.
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  const auto code =
      given.empty() ? absl::StatusCode::kFailedPrecondition : absl::StatusCode::kInvalidArgument;
  if (library == nullptr) {
    return absl::Status(code,
                        absl::StrCat("the CUDA plugin does not load: ", dlerror(),
                                     "; LD_LIBRARY_PATH can name the folders of cuBLAS and cuDNN"));
  }
  const auto version =
      reinterpret_cast<decltype(&GradwireCudaVersion)>(dlsym(library, "GradwireCudaVersion"));
  const auto open =
      reinterpret_cast<decltype(&GradwireOpenCuda)>(dlsym(library, "GradwireOpenCuda"));
  if (version == nullptr || open == nullptr || absl::string_view(version()) != kVersion) {
    return absl::Status(code, absl::StrCat(path, " is not the CUDA plugin of Gradwire ", kVersion));
  }
  absl::StatusOr<OpenedDevice> opened;
  open(options, &opened);
  return opened;
}

}  // namespace gradwire
