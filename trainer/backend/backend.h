// What the executor needs of a device: memory, one stream of work, and kernels.

#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "common/optimizer/updater.h"
#include "common/tensor/host_memory.h"
#include "trainer/ops/ops.h"

namespace gradwire {

// All in device memory, in the order that trainer/ops/ops.h gives. An absent operand is null. An
// output may lie where an input does if MayOverwrite allows it; no others overlap.
struct KernelArgs {
  std::vector<const void*> inputs;
  std::vector<void*> outputs;
  // Keeps nothing between calls.
  float* scratch = nullptr;
  StepInfo step;
  // What the kernel was prepared for.
  const Signature* signature = nullptr;

  template <typename T = float>
  const T* in(size_t index) const {
    return static_cast<const T*>(inputs[index]);
  }
  template <typename T = float>
  T* out(size_t index = 0) const {
    return static_cast<T*>(outputs[index]);
  }
};

// One operator at one shape.
class Kernel {
 public:
  // In floats.
  struct Needs {
    size_t scratch = 0;
    // The size of a MaxPoolOp's second output.
    size_t saved = 0;
  };

  // What does the work, for a profile.
  struct Implementation {
    // A library's kernel, or empty for ours.
    std::string name;
    // It is a slow stand-in for a library's kernel.
    bool fallback = false;
  };

  virtual ~Kernel() = default;
  virtual Needs needs() const { return {}; }
  virtual Implementation implementation() const { return {}; }
  // Adds work to the back end's stream.
  virtual void Run(const KernelArgs& args) = 0;
};

// A kernel that calls `run(op, args)`.
template <typename T, typename Body>
std::unique_ptr<Kernel> PlainKernel(const T& op, Body run, Kernel::Needs needs = {},
                                    Kernel::Implementation implementation = {}) {
  struct Plain : Kernel {
    Plain(T op, Body run) : op(std::move(op)), run(std::move(run)) {}
    Needs needs() const override { return wanted; }
    Implementation implementation() const override { return named; }
    void Run(const KernelArgs& args) override { run(op, args); }

    const T op;
    Body run;
    Needs wanted;
    Implementation named;
  };
  auto kernel = std::make_unique<Plain>(op, std::move(run));
  kernel->wanted = needs;
  kernel->named = std::move(implementation);
  return kernel;
}

// Used from one thread. Work on the stream runs in order, at any time until it is waited for,
// and what it refers to must stay alive and unchanged until it has run.
class Backend {
 public:
  virtual ~Backend() = default;

  // If true, the host can use device memory directly, and nothing needs staging.
  virtual bool shares_host_memory() const = 0;
  virtual absl::StatusOr<Floats> Allocate(size_t count) = 0;
  // Zeros in host memory that copies can use.
  virtual absl::StatusOr<Floats> AllocateStaging(size_t count) = 0;

  virtual absl::StatusOr<std::unique_ptr<Kernel>> Prepare(const Op& op,
                                                          const Signature& signature) = 0;
  // An optimizer for device memory, whose work follows the stream's. It must not outlive the back
  // end. `threads` is for one that runs on the host.
  virtual std::unique_ptr<Updater> NewUpdater(int threads) = 0;

  // These add work to the stream.
  virtual void Upload(float* device, const float* staging, size_t count) = 0;
  virtual void Download(float* staging, const float* device, size_t count) = 0;

  // Copies beside the stream. An upload may start at once, so no work may be using its destination.
  // The stream sees it from the next AwaitUploads on.
  virtual void UploadAhead(float* device, const float* staging, size_t count) = 0;
  virtual void AwaitUploads() = 0;
  // It follows the stream's work so far, and later work must leave its source alone. Then `done`
  // runs, perhaps on another thread, and must not call the back end.
  virtual void DownloadBehind(float* staging, const float* device, size_t count,
                              std::function<void()> done) = 0;

  // The seconds that the device takes for what `work` adds to the stream. It waits for that.
  virtual double Time(const std::function<void()>& work) = 0;

  // Each returns the first error of any work. Wait is for the stream, and Synchronize for the
  // copies beside it too.
  virtual absl::Status Wait() = 0;
  virtual absl::Status Synchronize() = 0;
};

}  // namespace gradwire
