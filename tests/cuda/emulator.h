// A stand-in for the CUDA runtime, cuBLAS and cuDNN's computing functions, under which the whole
// CUDA back end runs on the host. It is as awkward as CUDA's rules allow, and aborts when one is
// broken.
//
// - Device memory starts as NaN, and faults if it is touched outside a stream's work.
// - A stream runs nothing until something waits for it, unless it is made restless.
// - Our kernels run thread by thread over their grid, last thread first, and shared memory starts
//   as NaN.
// - Matrix products go to the system's column-major BLAS with their arguments unchanged.
// - The real cuDNN plans convolutions for an H100, and they compute what it says that a plan does.
//
// It is for one thread.

#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <initializer_list>
#include <optional>

namespace gradwire::emulator {

// Streams are numbered in the order in which a back end makes them.
enum StreamNumber { kKernels, kUploads, kDownloads };

struct Settings {
  size_t memory = size_t{4} << 30;
  // Work is counted and dropped, so that a step of any size is quick.
  bool dry = false;
  // If set, it seeds a choice of work to run after each call, as early as the waits allow.
  std::optional<unsigned> restless;
  // Faults, as if a line were missing from the back end.
  std::optional<StreamNumber> drop_waits_by;
  std::optional<StreamNumber> drop_host_waits_for;
  // The launch that fails, from 1.
  int failing_launch = 0;
  bool no_convolution_algorithms = false;
  // Keeps cuDNN's ranking of engines for an H100. Otherwise the engines that round the most come
  // first, so that even small convolutions get them unless the back end rules them out.
  bool real_engine_order = false;
  // If not 0, the cudnnStatus_t with which every query of the heuristics fails.
  int heuristics_status = 0;
  // The heuristics succeed but offer nothing, as when a library of the real cuDNN does not load.
  bool cudnn_engines_missing = false;
  // How many of the next attempts to plan an engine fail, and how many of the next to run one.
  int failing_plans = 0;
  int failing_convolutions = 0;
};

struct Observations {
  // Allocating and freeing wait for the whole device.
  int device_wide_waits = 0;
  int heuristics = 0;
  // Of our own kernels: how many, and the bytes of the tensors that they read and write.
  int launches = 0;
  size_t kernel_bytes = 0;
  // Between the host and the device.
  size_t copied_bytes = 0;
  // For one stream.
  int host_waits = 0;
  // Calls of cudnnBackendExecute, failed ones too, and the descriptors of addresses made for them.
  int convolutions = 0;
  int variant_packs = 0;
  bool tf32 = false;
  bool inexact_algorithm = false;
  // The most work that was left on the stream of kernels when a host callback ran.
  size_t most_kernels_behind_a_callback = 0;
};

// Both are global. The GPUs are those of CUDA_VISIBLE_DEVICES, or two.
Settings& settings();
Observations& observations();

// For the stand-ins themselves.
void Enqueue(cudaStream_t stream, std::function<void()> work);
void CheckOnDevice(std::initializer_list<const void*> pointers, size_t alignment);

}  // namespace gradwire::emulator
