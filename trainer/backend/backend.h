// What the executor needs of a device: memory, one stream of work, and kernels.

#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "common/tensor/host_memory.h"
#include "trainer/ops/ops.h"

namespace gradwire {

// How an activation is arranged in device memory. Any value but kPlain, which is row-major, has a
// meaning only to the back end that chose it. A layout never changes a tensor's size, and a
// gradient has the layout of its value. Inputs, parameters and the program's output are plain.
enum class Layout : int { kPlain = 0 };

struct KernelSpec {
  Op op;
  // Of the first input.
  Layout input_layout = Layout::kPlain;
  // Whether Backward may be asked for the first input's gradient.
  bool wants_input_gradient = false;
};

// All in device memory.
struct KernelArgs {
  std::vector<const float*> inputs;
  float* output = nullptr;
  // Keeps its contents from Forward to Backward.
  float* saved = nullptr;
  // Keeps nothing between calls.
  float* scratch = nullptr;

  const float* output_gradient = nullptr;
  // Backward overwrites these. The first is null if it is not wanted.
  std::vector<float*> input_gradients;
};

// One operator at one shape. Forward and Backward add work to the back end's stream.
class Kernel {
 public:
  struct Needs {
    Layout output_layout = Layout::kPlain;
    // In floats.
    size_t saved = 0;
    size_t scratch = 0;
  };

  virtual ~Kernel() = default;
  virtual Needs needs() const { return {}; }
  virtual void Forward(const KernelArgs& args) = 0;
  virtual void Backward(const KernelArgs& args) = 0;
};

// Used from one thread. Work on the stream runs in order, at any time until Synchronize returns,
// and what it refers to must stay alive and unchanged until it has run.
class Backend {
 public:
  virtual ~Backend() = default;

  // If true, the host can use device memory directly, and nothing needs staging.
  virtual bool shares_host_memory() const = 0;
  virtual absl::StatusOr<Floats> Allocate(size_t count) = 0;
  // Host memory that Upload and Download can use.
  virtual absl::StatusOr<Floats> AllocateStaging(size_t count) = 0;

  virtual absl::StatusOr<std::unique_ptr<Kernel>> Prepare(const KernelSpec& spec) = 0;

  // These add work to the stream.
  virtual void Upload(float* device, const float* staging, size_t count) = 0;
  virtual void Download(float* staging, const float* device, size_t count) = 0;
  virtual void Accumulate(float* sum, const float* term, size_t count) = 0;
  // `callback` may run on another thread, and must not call the back end.
  virtual void Then(std::function<void()> callback) = 0;

  // Waits for the stream, and returns the first error of any work on it.
  virtual absl::Status Synchronize() = 0;
};

}  // namespace gradwire
