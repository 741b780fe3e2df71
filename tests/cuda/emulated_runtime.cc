#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <random>

#include "absl/strings/str_split.h"
#include "common/base/status.h"
#include "tests/cuda/emulator.h"

// The types behind CUDA's handles.
struct CUevent_st {
  CUstream_st* stream = nullptr;
  // How much of that stream's work it stands for.
  size_t position = 0;
};

struct CUstream_st {
  struct Work {
    std::function<void()> run;
    CUevent_st after;
  };

  size_t end() const { return done + queue.size(); }

  int number = 0;
  size_t done = 0;
  std::deque<Work> queue;
};

namespace gradwire::emulator {
namespace {

using Allocations = std::map<const char*, size_t>;

constexpr size_t kAddressSpace = size_t{32} << 30, kAlignment = 256;

struct State {
  char* const base = static_cast<char*>(
      mmap(nullptr, kAddressSpace, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  // Addresses are used again only once all are free.
  size_t top = 0;
  size_t used = 0;
  Allocations device, pinned;
  std::vector<cudaStream_t> streams;
  std::mt19937 random;
};

State& state() {
  static State& state = *new State;
  return state;
}

bool Holds(const Allocations& allocations, const void* pointer, size_t bytes) {
  const char* at = static_cast<const char*>(pointer);
  const auto after = allocations.upper_bound(at);
  return after != allocations.begin() &&
         at + bytes <= std::prev(after)->first + std::prev(after)->second;
}

void WithDeviceMemory(const std::function<void()>& work) {
  mprotect(state().base, state().top, PROT_READ | PROT_WRITE);
  work();
  mprotect(state().base, state().top, PROT_NONE);
}

void RunUpTo(const CUevent_st& event) {
  for (cudaStream_t stream = event.stream; stream != nullptr && stream->done < event.position;) {
    RunUpTo(stream->queue.front().after);
    if (stream->queue.front().run) stream->queue.front().run();
    stream->queue.pop_front();
    ++stream->done;
  }
}

void Drain(cudaStream_t stream) {
  WithDeviceMemory([&] { RunUpTo({stream, stream->end()}); });
}

void DrainAll() {
  for (cudaStream_t stream : state().streams) Drain(stream);
}

void WaitForDevice() {
  ++observations().device_wide_waits;
  DrainAll();
}

void Add(cudaStream_t stream, CUstream_st::Work work) {
  State& s = state();
  GW_CHECK(std::count(s.streams.begin(), s.streams.end(), stream) == 1);
  stream->queue.push_back(std::move(work));
  if (settings().restless && s.random() % 4 == 0) Drain(s.streams[s.random() % s.streams.size()]);
}

int GpuCount() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible == nullptr) return 2;
  return std::vector<std::string>(absl::StrSplit(visible, ',', absl::SkipEmpty())).size();
}

}  // namespace

Settings& settings() {
  static Settings settings;
  return settings;
}

Observations& observations() {
  static Observations observations;
  return observations;
}

void Enqueue(cudaStream_t stream, std::function<void()> work) {
  Add(stream, {settings().dry ? nullptr : std::move(work)});
}

void CheckOnDevice(std::initializer_list<const void*> pointers, size_t alignment) {
  for (const void* pointer : pointers) {
    GW_CHECK(Holds(state().device, pointer, 0) &&
             reinterpret_cast<uintptr_t>(pointer) % alignment == 0);
  }
}

}  // namespace gradwire::emulator

using namespace gradwire::emulator;

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "unspecified launch failure";
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (GpuCount() == 0) return cudaErrorNoDevice;
  *count = GpuCount();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  GW_CHECK(gpu >= 0 && gpu < GpuCount());
  std::strcpy(properties->name, "emulated GPU");
  properties->major = 9;
  properties->totalGlobalMem = settings().memory;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
  GW_CHECK(gpu >= 0 && gpu < GpuCount());
  state().random.seed(settings().restless.value_or(0));
  return cudaSuccess;
}

// Under ASan, the gaps between allocations are poisoned.
cudaError_t cudaMalloc(void** memory, size_t bytes) {
  State& s = state();
  WaitForDevice();
  const size_t taken = (bytes / kAlignment + 2) * kAlignment;
  if (s.used + bytes > settings().memory || s.top + taken > kAddressSpace)
    return cudaErrorMemoryAllocation;
  char* at = s.base + std::exchange(s.top, s.top + taken);
  ASAN_POISON_MEMORY_REGION(at, taken);
  ASAN_UNPOISON_MEMORY_REGION(at, bytes);
  if (!settings().dry) WithDeviceMemory([&] { std::memset(at, 0xff, bytes); });
  s.used += s.device[at] = bytes;
  *memory = at;
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  State& s = state();
  WaitForDevice();
  const auto freed = s.device.extract(static_cast<char*>(memory));
  GW_CHECK(!freed.empty());
  ASAN_POISON_MEMORY_REGION(memory, freed.mapped());
  s.used -= freed.mapped();
  if (s.device.empty()) s.top = 0;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  WaitForDevice();
  *memory = std::memset(std::malloc(bytes), 0xff, bytes);
  state().pinned[static_cast<char*>(*memory)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* memory) {
  WaitForDevice();
  GW_CHECK(state().pinned.erase(static_cast<char*>(memory)) == 1);
  std::free(memory);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  GW_CHECK(flags == cudaStreamNonBlocking);
  *stream = state().streams.emplace_back(new CUstream_st{int(state().streams.size() % 3)});
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  DrainAll();
  std::erase(state().streams, stream);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  ++observations().host_waits;
  if (settings().drop_host_waits_for != stream->number) Drain(stream);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = {stream, stream->end()};
  return cudaSuccess;
}

// The emulator keeps no time: each piece of work between the two events counts as a microsecond.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  GW_CHECK(start->stream == end->stream && end->stream->done >= end->position);
  *milliseconds = 1e-3 * (end->position - start->position);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  if (settings().drop_waits_by != stream->number) Add(stream, {nullptr, *event});
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  // A host that does not wait would free what the callback uses.
  if (settings().drop_host_waits_for == stream->number) return cudaSuccess;
  Enqueue(stream, [=] {
    size_t& most = observations().most_kernels_behind_a_callback;
    most = std::max(most, state().streams[kKernels]->queue.size());
    function(data);
  });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const bool up = kind == cudaMemcpyHostToDevice;
  GW_CHECK(Holds(state().device, up ? to : from, bytes) &&
           Holds(state().pinned, up ? from : to, bytes));
  observations().copied_bytes += bytes;
  Enqueue(stream, [=] { std::memcpy(to, from, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  GW_CHECK(Holds(state().device, to, bytes));
  Enqueue(stream, [=] { std::memset(to, value, bytes); });
  return cudaSuccess;
}
