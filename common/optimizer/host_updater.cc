#include "common/optimizer/host_updater.h"

#include <algorithm>

#include "common/base/thread_pool.h"
#include "common/optimizer/kernels.h"

namespace gradwire {
namespace {

class HostUpdater : public Updater {
 public:
  explicit HostUpdater(int threads) : pool_(threads - 1) {}

  absl::StatusOr<Floats> AllocateZeros(size_t count) override { return AllocateHost(count); }

  absl::StatusOr<absl::Span<const float>> Read(const float* values, size_t count) override {
    return absl::MakeSpan(values, count);
  }

  absl::Status Write(float* values, size_t, const std::function<void(float*)>& fill) override {
    fill(values);
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<double>> SumsOfSquares(absl::Span<const Block> blocks) override {
    std::vector<double> sums(blocks.size());
    pool_.ParallelFor(blocks.size(), [&](size_t i) {
      sums[i] = SumOfSquares({blocks[i].gradient}, blocks[i].buffers.size);
    });
    return sums;
  }

  absl::StatusOr<std::optional<size_t>> Apply(absl::Span<const Block> blocks) override {
    std::vector<char> spoiled(blocks.size());
    pool_.ParallelFor(blocks.size(), [&](size_t i) {
      const auto& [rule, gradient, buffers] = blocks[i];
      if (rule == nullptr) {
        std::copy_n(gradient.values, buffers.size, buffers.new_weights);
      } else {
        spoiled[i] = !ApplyUpdate(*rule, {gradient}, buffers);
      }
    });
    const size_t first = std::find(spoiled.begin(), spoiled.end(), true) - spoiled.begin();
    return first < spoiled.size() ? std::optional(first) : std::nullopt;
  }

 private:
  ThreadPool pool_;
};

}  // namespace

std::unique_ptr<Updater> NewHostUpdater(int threads) {
  return std::make_unique<HostUpdater>(threads);
}

}  // namespace gradwire
