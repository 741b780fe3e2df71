#pragma once

#include "trainer/backend/backend.h"

namespace gradwire {

// The memory and the stream of a back end that computes on the host, as soon as it is asked.
class HostBackend : public Backend {
 public:
  bool shares_host_memory() const override { return true; }
  absl::StatusOr<Floats> Allocate(size_t count) override { return AllocateHost(count); }
  absl::StatusOr<Floats> AllocateStaging(size_t count) override { return AllocateHost(count); }
  void Upload(float* device, const float* staging, size_t count) override;
  void Download(float* staging, const float* device, size_t count) override;
  void Then(std::function<void()> callback) override { callback(); }
  absl::Status Synchronize() override { return absl::OkStatus(); }
};

// A kernel that calls `run(op, args)`.
template <typename T, typename Body>
std::unique_ptr<Kernel> PlainKernel(const T& op, Body run, Kernel::Needs needs = {}) {
  struct Plain : Kernel {
    Plain(T op, Body run, Needs needs) : op(std::move(op)), run(std::move(run)), wanted(needs) {}
    Needs needs() const override { return wanted; }
    void Run(const KernelArgs& args) override { run(op, args); }

    const T op;
    Body run;
    const Needs wanted;
  };
  return std::make_unique<Plain>(op, std::move(run), needs);
}

}  // namespace gradwire
