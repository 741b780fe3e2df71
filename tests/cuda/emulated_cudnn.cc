// The functions of cuDNN's graph API that need a GPU. The real library checks the descriptors,
// ranks the engines and makes the plans, from a description of an H100 in place of a handle.

#include <cudnn.h>
#include <dlfcn.h>
#include <sanitizer/lsan_interface.h>

#include <algorithm>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "tests/cuda/emulated_convolution.h"
#include "tests/cuda/emulator.h"

// These are null unless LeakSanitizer is in the program.
#pragma weak __lsan_disable
#pragma weak __lsan_enable

struct cudnnContext {
  cudaStream_t stream = nullptr;
};

using namespace gradwire::emulator;

namespace {

using Raw = cudnnBackendDescriptor_t;

constexpr char kH100[] = R"({
  "deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "driverVer": 13000,
  "cudaDeviceId": 0, "pciDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1,
  "multiProcessorCount": 132, "warpSize": 32, "maxCtasPerSM": 32,
  "maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
  "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048,
  "regsPerBlock": 65536, "maxRegistersPerSM": 65536,
  "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448,
  "reservedSharedMemoryPerBlock": 1024, "totalGlobalMem": 85017493504, "l2CacheSize": 52428800,
  "smClockRateKHz": 1980000, "memClockRateKHz": 2619000})";

// Finds the real library's version of a function that this file defines too.
void* FindReal(const char* name) {
  static void* const library = dlopen("libcudnn.so.9", RTLD_NOW | RTLD_NOLOAD);
  void* const function = library == nullptr ? nullptr : dlsym(library, name);
  GW_CHECK(function != nullptr);
  return function;
}
#define GW_REAL(function) reinterpret_cast<decltype(&function)>(FindReal(#function))

void Require(cudnnStatus_t status) { GW_CHECK(status == CUDNN_STATUS_SUCCESS); }

// Calls a function of the real library, which leaks a little as it examines engines. LeakSanitizer
// ignores that, but still sees a descriptor that is never destroyed.
template <typename Function, typename... Arguments>
cudnnStatus_t CallIgnoringLeaks(Function function, Arguments... arguments) {
  if (&__lsan_disable != nullptr) __lsan_disable();
  const cudnnStatus_t status = function(arguments...);
  if (&__lsan_enable != nullptr) __lsan_enable();
  return status;
}

// A descriptor for the emulator's own questions to the real library.
struct Scoped {
  explicit Scoped(cudnnBackendDescriptorType_t type) {
    Require(cudnnBackendCreateDescriptor(type, &raw));
  }
  Scoped(const Scoped&) = delete;
  ~Scoped() { cudnnBackendDestroyDescriptor(raw); }

  Raw raw = nullptr;
};

// Returns the number of values that the attribute has.
int64_t Get(Raw from, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
            int64_t most, void* values) {
  static const auto real = GW_REAL(cudnnBackendGetAttribute);
  int64_t count = 0;
  Require(CallIgnoringLeaks(real, from, name, type, most, &count, values));
  return count;
}

cudnnStatus_t SetH100(Raw descriptor, cudnnBackendAttributeName_t name) {
  static const auto set = GW_REAL(cudnnBackendSetAttribute);
  static const Scoped* const device = [] {
    const auto* made = new Scoped(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR);
    Require(set(made->raw, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, sizeof kH100,
                kH100));
    Require(cudnnBackendFinalize(made->raw));
    return made;
  }();
  return set(descriptor, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &device->raw);
}

// What an engine's numerical notes say.
struct Numerics {
  bool tensor_cores = false;
  // It has a note other than that one and the one on NaNs, so it rounds worse or unpredictably.
  bool inexact = false;
};

Numerics NumericsOf(Raw config) {
  Scoped engine(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  Get(config, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &engine.raw);
  std::vector<cudnnBackendNumericalNote_t> notes(CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  notes.resize(Get(engine.raw, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                   notes.size(), notes.data()));
  std::erase(notes, CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP);
  return {.tensor_cores = std::erase(notes, CUDNN_NUMERICAL_NOTE_TENSOR_CORE) > 0,
          .inexact = !notes.empty()};
}

// Fills `configs` with a heuristic's results: first the inexact engines, then those that use tensor
// cores, then the rest. Returns their number.
int64_t GetRiskiestFirst(Raw heuristic, int64_t most, Raw* configs) {
  const auto fill = [&](Raw* places) {
    return Get(heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, most,
               places);
  };
  std::vector<std::unique_ptr<Scoped>> probes;
  std::vector<Raw> places;
  while (std::ssize(places) < most) {
    probes.push_back(std::make_unique<Scoped>(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR));
    places.push_back(probes.back()->raw);
  }
  const int64_t count = fill(places.data());
  // Each pair is an engine's class and its place in the real order.
  std::vector<std::pair<int, int64_t>> order;
  for (int64_t i = 0; i < count; ++i) {
    const Numerics numerics = NumericsOf(places[i]);
    order.emplace_back(numerics.inexact ? 0 : numerics.tensor_cores ? 1 : 2, i);
  }
  std::ranges::sort(order);
  for (int64_t i = 0; i < count; ++i) places[order[i].second] = configs[i];
  return fill(places.data());
}

// The real library does not let a variant pack be read, so its attributes are kept here as well.
struct VariantPack {
  std::vector<int64_t> ids;
  std::vector<void*> pointers;
  void* workspace = nullptr;
};

std::map<Raw, VariantPack>& packs() {
  static auto& packs = *new std::map<Raw, VariantPack>;
  return packs;
}

template <typename T>
std::vector<T> ListOf(const void* values, int64_t count) {
  return {static_cast<const T*>(values), static_cast<const T*>(values) + count};
}

std::string JsonOf(Raw plan) {
  constexpr auto kName = CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION;
  std::vector<char> text(Get(plan, kName, CUDNN_TYPE_CHAR, 0, nullptr) + 1);
  Get(plan, kName, CUDNN_TYPE_CHAR, text.size() - 1, text.data());
  return text.data();
}

void CheckRange(void* start, size_t bytes, size_t alignment) {
  CheckOnDevice({start}, alignment);
  CheckOnDevice({static_cast<char*>(start) + bytes}, 1);
}

// Counts down a setting such as `failing_plans`, and returns whether this call is to fail.
bool TakeFailure(int& remaining) {
  return std::exchange(remaining, std::max(0, remaining - 1)) > 0;
}

}  // namespace

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = new cudnnContext;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(Raw descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
  static const auto real = GW_REAL(cudnnBackendSetAttribute);
  switch (name) {
    case CUDNN_ATTR_OPERATIONGRAPH_HANDLE:
    case CUDNN_ATTR_EXECUTION_PLAN_HANDLE:
      GW_CHECK(type == CUDNN_TYPE_HANDLE && count == 1 &&
               *static_cast<const cudnnHandle_t*>(values) != nullptr);
      if (name == CUDNN_ATTR_OPERATIONGRAPH_HANDLE) return CUDNN_STATUS_SUCCESS;
      if (TakeFailure(settings().failing_plans)) return CUDNN_STATUS_INTERNAL_ERROR;
      return SetH100(descriptor, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP);
    case CUDNN_ATTR_ENGINEHEUR_MODE:
      ++observations().heuristics;
      if (settings().no_convolution_algorithms) return CUDNN_STATUS_NOT_SUPPORTED;
      if (settings().heuristics_status != 0) return cudnnStatus_t(settings().heuristics_status);
      Require(SetH100(descriptor, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP));
      break;
    case CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS:
      ++observations().variant_packs;
      packs()[descriptor].ids = ListOf<int64_t>(values, count);
      break;
    case CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS:
      packs()[descriptor].pointers = ListOf<void*>(values, count);
      break;
    case CUDNN_ATTR_VARIANT_PACK_WORKSPACE:
      packs()[descriptor].workspace = *static_cast<void* const*>(values);
      break;
    default:
      break;
  }
  return real(descriptor, name, type, count, values);
}

cudnnStatus_t cudnnBackendGetAttribute(Raw const descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t most,
                                       int64_t* count, void* values) {
  static const auto real = GW_REAL(cudnnBackendGetAttribute);
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS && settings().cudnn_engines_missing) {
    *count = 0;
  } else if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS && most > 0 && !settings().real_engine_order) {
    *count = GetRiskiestFirst(descriptor, most, static_cast<Raw*>(values));
  } else {
    return CallIgnoringLeaks(real, descriptor, name, type, most, count, values);
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(Raw descriptor) {
  static const auto real = GW_REAL(cudnnBackendFinalize);
  return CallIgnoringLeaks(real, descriptor);
}

cudnnStatus_t cudnnBackendDestroyDescriptor(Raw descriptor) {
  static const auto real = GW_REAL(cudnnBackendDestroyDescriptor);
  packs().erase(descriptor);
  return real(descriptor);
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, Raw plan, Raw variant_pack) {
  ++observations().convolutions;
  const Convolution convolution(JsonOf(plan));
  const VariantPack& pack = packs().at(variant_pack);
  std::array<void*, 3> data{};
  for (size_t i = 0; i < data.size(); ++i) {
    const Convolution::Tensor& tensor = convolution.tensors()[i];
    data[i] = pack.pointers.at(std::ranges::find(pack.ids, tensor.id) - pack.ids.begin());
    CheckRange(data[i], tensor.bytes(), tensor.alignment);
  }
  int64_t workspace_bytes = 0;
  Get(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &workspace_bytes);
  if (workspace_bytes > 0) CheckRange(pack.workspace, workspace_bytes, 16);
  if (TakeFailure(settings().failing_convolutions)) return CUDNN_STATUS_NOT_SUPPORTED;

  Scoped config(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
  Get(plan, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &config.raw);
  const Numerics numerics = NumericsOf(config.raw);
  const bool tf32 = numerics.tensor_cores && !convolution.tensors()[Convolution::kX].bf16;
  observations().tf32 |= tf32;
  observations().inexact_algorithm |= numerics.inexact;
  // Spoiling the workspace before and after shows whether it overlaps an input or the output.
  Enqueue(handle->stream, [=, workspace = static_cast<char*>(pack.workspace)] {
    std::fill_n(workspace, workspace_bytes, '\xff');
    convolution.Compute(data, tf32);
    std::fill_n(workspace, workspace_bytes, '\xff');
  });
  return CUDNN_STATUS_SUCCESS;
}
