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
  void UploadAhead(float* device, const float* staging, size_t count) override {
    Upload(device, staging, count);
  }
  void AwaitUploads() override {}
  void DownloadBehind(float* staging, const float* device, size_t count,
                      std::function<void()> done) override;
  std::unique_ptr<Updater> NewUpdater(int threads) override;
  double Time(const std::function<void()>& work) override;
  absl::Status Wait() override { return Synchronize(); }
  absl::Status Synchronize() override { return absl::OkStatus(); }
};

}  // namespace gradwire
