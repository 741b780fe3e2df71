#include "trainer/backend/host_backend.h"

#include <algorithm>

#include "common/base/clock.h"
#include "common/optimizer/host_updater.h"

namespace gradwire {

void HostBackend::Upload(float* device, const float* staging, size_t count) {
  std::copy_n(staging, count, device);
}

void HostBackend::Download(float* staging, const float* device, size_t count) {
  std::copy_n(device, count, staging);
}

void HostBackend::DownloadBehind(float* staging, const float* device, size_t count,
                                 std::function<void()> done) {
  Download(staging, device, count);
  done();
}

std::unique_ptr<Updater> HostBackend::NewUpdater(int threads) { return NewHostUpdater(threads); }

double HostBackend::Time(const std::function<void()>& work) {
  const double start = MonotonicSeconds();
  work();
  return MonotonicSeconds() - start;
}

}  // namespace gradwire
