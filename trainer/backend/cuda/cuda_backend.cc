#include <cstring>
#include <deque>

#include "common/base/report.h"
#include "common/base/version.h"
#include "trainer/backend/cuda/kernels.h"
#include "trainer/backend/cuda/updater.h"

namespace gradwire {
namespace cuda {
namespace {

using Event = Handle<cudaEvent_t, cudaEventDestroy>;

absl::StatusOr<int> ChooseGpu(const CudaOptions& options) {
  // A failed call leaves it unwritten.
  int count = 0;
  const cudaError_t code = cudaGetDeviceCount(&count);
  if (code == cudaErrorInsufficientDriver) {
    return Refused("the NVIDIA driver is missing, or older than CUDA ", CUDART_VERSION / 1000,
                   " needs");
  }
  if (code == cudaErrorNoDevice || (code == cudaSuccess && count == 0)) {
    return Refused("no GPU is visible; is CUDA_VISIBLE_DEVICES set?");
  }
  if (code != cudaSuccess) return Refused(ToStatus(code, "CUDA does not start").message());
  const int gpu = options.gpu.value_or(options.local_rank % count);
  if (gpu >= count) return Refused("this process sees only ", Count(count, "GPU"));
  return gpu;
}

// Kernels and the small copies between them run on one stream. Weights go up on a second, and
// gradients come down on a third. None is tied to CUDA's default stream, which would join them.
class CudaBackend : public Backend {
 public:
  // Returns the device's name.
  absl::StatusOr<std::string> Open(const CudaOptions& options) {
    GW_ASSIGN_OR_RETURN(const int gpu, ChooseGpu(options));
    cudaDeviceProp properties{};
    GW_RETURN_IF_ERROR(GW_CUDA(cudaGetDeviceProperties, &properties, gpu));
    name_ = absl::StrCat("cuda:", gpu, " (", properties.name, ", ",
                         FormatBytes(properties.totalGlobalMem), ")");
    if (options.bf16 && properties.major < 8) {
      return Invalid(
          name_,
          " cannot multiply bf16, which needs compute capability 8.0; use --precision=float32");
    }
    limit_ = options.memory_fraction * properties.totalGlobalMem;
    device_.options = options;
    GW_RETURN_IF_ERROR(Annotate(Start(gpu), name_));
    return name_;
  }

  // Work that is still under way may use the callbacks.
  ~CudaBackend() override {
    if (downloads_ != nullptr) CudaBackend::Synchronize().IgnoreError();
  }

  bool shares_host_memory() const override { return false; }

  absl::StatusOr<Floats> Allocate(size_t count) override {
    const size_t bytes = std::max<size_t>(count, 1) * sizeof(float);
    const std::string what = absl::StrCat(name_, " is out of memory: ", FormatBytes(bytes),
                                          " are needed beside ", FormatBytes(*allocated_));
    if (*allocated_ + bytes > limit_ && device_.options.memory_fraction < 1) {
      return Exhausted(what, ", and --gpu_memory_fraction allows ", FormatBytes(limit_));
    }
    void* memory = nullptr;
    const absl::Status status = GW_CUDA(cudaMalloc, &memory, bytes);
    if (absl::IsResourceExhausted(status)) return Exhausted(what, "; lower --batch_size");
    GW_RETURN_IF_ERROR(status);
    *allocated_ += bytes;
    return Floats(static_cast<float*>(memory), [bytes, allocated = allocated_](float* data) {
      cudaFree(data);
      *allocated -= bytes;
    });
  }

  // A copy from or to memory that is not pinned would make the host wait.
  absl::StatusOr<Floats> AllocateStaging(size_t count) override {
    const size_t bytes = std::max<size_t>(count, 1) * sizeof(float);
    void* memory = nullptr;
    GW_RETURN_IF_ERROR(Annotate(GW_CUDA(cudaHostAlloc, &memory, bytes, cudaHostAllocDefault),
                                "cannot pin " + FormatBytes(bytes) + " of host memory"));
    return Floats(static_cast<float*>(std::memset(memory, 0, bytes)), cudaFreeHost);
  }

  Made Prepare(const Op& op, const Signature& signature) override {
    return std::visit([&](const auto& known) { return MakeKernel(device_, known, signature); }, op);
  }

  std::unique_ptr<Updater> NewUpdater(int) override { return cuda::NewUpdater(device_, *this); }

  void Upload(float* device, const float* staging, size_t count) override {
    Transfer(device, staging, count, cudaMemcpyHostToDevice, device_.stream);
  }

  void Download(float* staging, const float* device, size_t count) override {
    Transfer(staging, device, count, cudaMemcpyDeviceToHost, device_.stream);
  }

  void UploadAhead(float* device, const float* staging, size_t count) override {
    Transfer(device, staging, count, cudaMemcpyHostToDevice, uploads_);
  }

  void AwaitUploads() override { Follow(uploads_, device_.stream); }

  void DownloadBehind(float* staging, const float* device, size_t count,
                      std::function<void()> done) override {
    Follow(device_.stream, downloads_);
    Transfer(staging, device, count, cudaMemcpyDeviceToHost, downloads_);
    // After a call that was refused, the values may be anything.
    if (!device_.status.ok()) return;
    const auto call = [](void* callback) { (*static_cast<std::function<void()>*>(callback))(); };
    Record(
        GW_CUDA(cudaLaunchHostFunc, downloads_, call, &callbacks_.emplace_back(std::move(done))));
  }

  double Time(const std::function<void()>& work) override {
    Record(GW_CUDA(cudaEventRecord, before_, device_.stream));
    work();
    Record(GW_CUDA(cudaEventRecord, after_, device_.stream));
    Record(GW_CUDA(cudaStreamSynchronize, device_.stream));
    float milliseconds = 0;
    Record(GW_CUDA(cudaEventElapsedTime, &milliseconds, before_, after_));
    return milliseconds / 1e3;
  }

  absl::Status Wait() override {
    Record(GW_CUDA(cudaStreamSynchronize, device_.stream));
    return Annotate(device_.status, name_);
  }

  absl::Status Synchronize() override {
    Record(GW_CUDA(cudaStreamSynchronize, uploads_));
    Record(GW_CUDA(cudaStreamSynchronize, downloads_));
    callbacks_.clear();
    return Wait();
  }

 private:
  absl::Status Start(int gpu) {
    GW_RETURN_IF_ERROR(GW_CUDA(cudaSetDevice, gpu));
    for (Stream* stream : {&device_.stream, &uploads_, &downloads_}) {
      GW_RETURN_IF_ERROR(GW_CUDA(cudaStreamCreateWithFlags, stream->out(), cudaStreamNonBlocking));
    }
    GW_RETURN_IF_ERROR(GW_CUDA(cudaEventCreateWithFlags, event_.out(), cudaEventDisableTiming));
    for (Event* event : {&before_, &after_}) {
      GW_RETURN_IF_ERROR(GW_CUDA(cudaEventCreateWithFlags, event->out(), cudaEventDefault));
    }
    GW_RETURN_IF_ERROR(GW_CUDA(cublasCreate, device_.cublas.out()));
    GW_RETURN_IF_ERROR(GW_CUDA(cublasSetStream, device_.cublas, device_.stream));
    // Otherwise cuBLAS may add up the parts of a bf16 product in bf16.
    GW_RETURN_IF_ERROR(GW_CUDA(cublasSetMathMode, device_.cublas,
                               CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
    GW_RETURN_IF_ERROR(GW_CUDA(cudnnCreate, device_.cudnn.out()));
    GW_RETURN_IF_ERROR(GW_CUDA(cudnnSetStream, device_.cudnn, device_.stream));
    // A GPU for which our kernels have no code is found out now, while another can still be chosen.
    GW_ASSIGN_OR_RETURN(const Floats probe, Allocate(1));
    device_.Zero(probe.get(), sizeof(float));
    RunEpilogue(device_, {1, 1, nullptr, Function{Function::kRelu}}, {probe.get()}, {probe.get()});
    Record(GW_CUDA(cudaStreamSynchronize, device_.stream));
    return device_.status;
  }

  void Record(const absl::Status& status) { device_.status.Update(status); }

  void Transfer(float* to, const float* from, size_t count, cudaMemcpyKind kind,
                cudaStream_t stream) {
    Record(GW_CUDA(cudaMemcpyAsync, to, from, count * sizeof(float), kind, stream));
  }

  // Later work on `second` waits for the work so far on `first`. A wait keeps what the event held
  // when it was made, so one event serves them all.
  void Follow(cudaStream_t first, cudaStream_t second) {
    Record(GW_CUDA(cudaEventRecord, event_, first));
    Record(GW_CUDA(cudaStreamWaitEvent, second, event_, cudaEventWaitDefault));
  }

  std::string name_;
  Device device_;
  Stream uploads_, downloads_;
  Event event_;
  // Around the work that is timed.
  Event before_, after_;
  // Since the last Synchronize. A deque never moves them.
  std::deque<std::function<void()>> callbacks_;
  // In bytes.
  double limit_ = 0;
  const std::shared_ptr<size_t> allocated_ = std::make_shared<size_t>();
};

}  // namespace
}  // namespace cuda

const char* GradwireCudaVersion() { return kVersion; }

void GradwireOpenCuda(const CudaOptions& options, absl::StatusOr<OpenedDevice>* opened) {
  auto backend = std::make_unique<cuda::CudaBackend>();
  const absl::StatusOr<std::string> name = backend->Open(options);
  if (name.ok()) {
    *opened = OpenedDevice{std::move(backend), *name};
  } else {
    *opened = name.status();
  }
}

}  // namespace gradwire
