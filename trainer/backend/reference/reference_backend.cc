#include "trainer/backend/reference/reference_backend.h"

#include "trainer/backend/converting_kernel.h"
#include "trainer/backend/host_backend.h"
#include "trainer/backend/reference/kernels.h"

namespace gradwire {
namespace {

class ReferenceBackend : public HostBackend {
 public:
  absl::StatusOr<std::unique_ptr<Kernel>> Prepare(const Op& op,
                                                  const Signature& signature) override {
    return Converting(reference::MakeFloatKernel(op), Widened(signature), signature,
                      ConvertInOneLoop);
  }
};

}  // namespace

std::unique_ptr<Kernel> reference::MakeFloatKernel(const Op& op) {
  return PlainKernel(op, [](const Op& any, const KernelArgs& args) {
    std::visit([&](const auto& known) { Run(known, args); }, any);
  });
}

std::unique_ptr<Backend> NewReferenceBackend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace gradwire
