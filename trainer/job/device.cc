#include "trainer/job/device.h"

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "trainer/backend/cpu/cpu_backend.h"
#include "trainer/backend/reference/reference_backend.h"

namespace gradwire {
namespace {

// The N of cuda:N.
std::optional<int> GpuOf(absl::string_view device) {
  int gpu = 0;
  if (absl::ConsumePrefix(&device, "cuda:") && absl::SimpleAtoi(device, &gpu) && gpu >= 0)
    return gpu;
  return {};
}

}  // namespace

absl::Status ValidateDevice(const JobOptions& o) {
  const bool cuda = o.device == "cuda" || GpuOf(o.device);
  if (!cuda && o.device != "auto" && o.device != "cpu") {
    return Invalid("--device=", o.device, " is unknown; use auto, cpu, cuda or cuda:N");
  }
  if (cuda && o.backend == "reference") return Invalid("--backend=reference needs --device=cpu");
  if (o.gpu_memory_fraction > 0 && o.gpu_memory_fraction <= 1) return absl::OkStatus();
  return Invalid("--gpu_memory_fraction must be above 0, and at most 1");
}

absl::StatusOr<OpenedDevice> OpenDevice(const JobOptions& o, int local_rank) {
  if (o.backend == "reference")
    return OpenedDevice{NewReferenceBackend(), "cpu, for --backend=reference"};
  const bool bf16 = o.precision == "bf16";
  std::string name = "cpu";
  if (o.device != "cpu") {
    absl::StatusOr<OpenedDevice> gpu = OpenCudaPlugin(
        o.cuda_plugin,
        {GpuOf(o.device), local_rank, o.gpu_memory_fraction, o.deterministic, o.tf32, bf16});
    if (gpu.ok() && o.device == "auto") gpu->name += ", since it is usable";
    if (gpu.ok()) return gpu;
    // A GPU that is there but full must not turn one trainer of a job into a slow one.
    if (o.device != "auto" || !absl::IsFailedPrecondition(gpu.status()))
      return Annotate(gpu.status(), "--device=" + o.device);
    absl::StrAppend(&name, ", since ", gpu.status().message());
  }
  if (bf16 && !CpuMultipliesBFloat16()) {
    name +=
        "; the processor has no bf16 instructions, so values are rounded to bf16 and multiplied in "
        "float32, which is slower than --precision=float32";
  }
  return OpenedDevice{NewCpuBackend(o.threads.value_or(1)), name};
}

}  // namespace gradwire
