#include "trainer/backend/host_backend.h"

#include <algorithm>

namespace gradwire {

void HostBackend::Upload(float* device, const float* staging, size_t count) {
  std::copy_n(staging, count, device);
}

void HostBackend::Download(float* staging, const float* device, size_t count) {
  std::copy_n(device, count, staging);
}

void HostBackend::DownloadBehind(float* staging, const float* device, size_t count,
                                 std::function<void()> done) {
  if (staging != device) Download(staging, device, count);
  done();
}

}  // namespace gradwire
