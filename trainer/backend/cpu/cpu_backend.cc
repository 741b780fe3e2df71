#include "trainer/backend/cpu/cpu_backend.h"

#include <omp.h>

#include "trainer/backend/cpu/kernels.h"
#include "trainer/backend/host_backend.h"

namespace gradwire {
namespace {

class CpuBackend : public HostBackend {
 public:
  absl::StatusOr<std::unique_ptr<Kernel>> Prepare(const Op& op,
                                                  const Signature& signature) override {
    try {
      return std::visit([&](const auto& known) { return MakeKernel(device_, known, signature); },
                        op);
    } catch (const dnnl::error& error) {
      return absl::UnimplementedError(absl::StrCat("oneDNN: ", error.what()));
    }
  }

  absl::Status Synchronize() override { return device_.status; }

 private:
  cpu::Device device_;
};

}  // namespace

std::unique_ptr<Backend> NewCpuBackend(int threads) {
  omp_set_num_threads(threads);
  return std::make_unique<CpuBackend>();
}

bool CpuMultipliesBFloat16() { return cpu::HasBFloat16(); }

}  // namespace gradwire
