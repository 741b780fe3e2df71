#pragma once

#include <algorithm>
#include <cmath>

#include "trainer/backend/reference/reference_backend.h"

namespace gradwire {

// The reference kernels on a device as awkward as the interface allows: its memory is apart from
// the host's and starts as NaN, and its stream runs nothing until it is waited for.
class DeferredBackend : public Backend {
 public:
  bool shares_host_memory() const override { return false; }

  absl::StatusOr<Floats> Allocate(size_t count) override {
    GW_ASSIGN_OR_RETURN(Floats memory, AllocateHost(count));
    std::fill_n(memory.get(), count, NAN);
    return memory;
  }
  absl::StatusOr<Floats> AllocateStaging(size_t count) override { return AllocateHost(count); }

  absl::StatusOr<std::unique_ptr<Kernel>> Prepare(const Op& op,
                                                  const Signature& signature) override {
    GW_ASSIGN_OR_RETURN(std::unique_ptr<Kernel> kernel, host_->Prepare(op, signature));
    return std::make_unique<DeferredKernel>(*this, std::move(kernel));
  }

  void Upload(float* device, const float* staging, size_t count) override {
    Then([=] { std::copy_n(staging, count, device); });
  }
  void Download(float* staging, const float* device, size_t count) override {
    Upload(staging, device, count);
  }
  void UploadAhead(float* device, const float* staging, size_t count) override {
    uploads_.emplace_back([=] { std::copy_n(staging, count, device); });
  }
  void AwaitUploads() override {
    for (std::function<void()>& upload : std::exchange(uploads_, {})) Then(std::move(upload));
  }
  void DownloadBehind(float* staging, const float* device, size_t count,
                      std::function<void()> done) override {
    Download(staging, device, count);
    Then(std::move(done));
  }

  std::unique_ptr<Updater> NewUpdater(int) override { return nullptr; }
  double Time(const std::function<void()>& work) override { return host_->Time(work); }

  absl::Status Wait() override { return Synchronize(); }
  absl::Status Synchronize() override {
    for (const std::function<void()>& work : std::exchange(stream_, {})) work();
    return absl::OkStatus();
  }

 private:
  class DeferredKernel : public Kernel {
   public:
    DeferredKernel(DeferredBackend& backend, std::unique_ptr<Kernel> kernel)
        : backend_(backend), kernel_(std::move(kernel)) {}

    Needs needs() const override { return kernel_->needs(); }
    void Run(const KernelArgs& args) override {
      backend_.Then([this, args] { kernel_->Run(args); });
    }

   private:
    DeferredBackend& backend_;
    const std::unique_ptr<Kernel> kernel_;
  };

  void Then(std::function<void()> work) { stream_.push_back(std::move(work)); }

  const std::unique_ptr<Backend> host_ = NewReferenceBackend();
  std::vector<std::function<void()>> stream_, uploads_;
};

}  // namespace gradwire
