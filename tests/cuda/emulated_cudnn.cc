// Only the functions that need a GPU. The descriptors' functions are the real library's.

#include <cudnn.h>

#include <array>
#include <cstring>
#include <vector>

#include "common/base/status.h"
#include "tests/cuda/emulator.h"

struct cudnnContext {
  cudaStream_t stream = nullptr;
};

using namespace gradwire::emulator;

namespace {

// Algorithm 1 is exact in each pass. The heuristics prefer 3, which is inexact in each, and before
// it list one that cannot run.
constexpr int kExact = 1, kInexact = 3, kBroken = 2;
constexpr size_t kWorkspaceBytes = 70;

void Require(cudnnStatus_t status) { GW_CHECK(status == CUDNN_STATUS_SUCCESS); }

struct Tensor {
  explicit Tensor(cudnnTensorDescriptor_t descriptor) {
    Require(cudnnGetTensor4dDescriptor(descriptor, &type, &sizes[0], &sizes[1], &sizes[2],
                                       &sizes[3], &strides[0], &strides[1], &strides[2],
                                       &strides[3]));
  }

  explicit Tensor(cudnnFilterDescriptor_t descriptor) {
    cudnnTensorFormat_t format;
    auto& [k, c, h, w] = sizes;
    Require(cudnnGetFilter4dDescriptor(descriptor, &type, &format, &k, &c, &h, &w));
    strides = format == CUDNN_TENSOR_NHWC ? std::array{h * w * c, 1, w * c, c}
                                          : std::array{c * h * w, h * w, w, 1};
  }

  int64_t count() const { return int64_t{sizes[0]} * sizes[1] * sizes[2] * sizes[3]; }
  int64_t At(int64_t n, int c, int h, int w) const {
    return n * strides[0] + c * strides[1] + h * strides[2] + w * strides[3];
  }

  cudnnDataType_t type = CUDNN_DATA_FLOAT;
  // Channels first.
  std::array<int, 4> sizes{}, strides{};
};

struct Convolution {
  enum Output { kX, kWeights, kY };

  Convolution(cudnnTensorDescriptor_t x_type, cudnnFilterDescriptor_t w_type,
              cudnnConvolutionDescriptor_t conv, cudnnTensorDescriptor_t y_type)
      : x(x_type), w(w_type), y(y_type) {
    cudnnConvolutionMode_t mode;
    cudnnDataType_t type;
    cudnnMathType_t math;
    Require(cudnnGetConvolution2dDescriptor(conv, &pad[0], &pad[1], &stride[0], &stride[1],
                                            &dilation[0], &dilation[1], &mode, &type));
    Require(cudnnGetConvolutionGroupCount(conv, &groups));
    Require(cudnnGetConvolutionMathType(conv, &math));
    observations().tf32 |= math != CUDNN_FMA_MATH;
    std::array<int, 4> out{};
    Require(cudnnGetConvolution2dForwardOutputDim(conv, x_type, w_type, &out[0], &out[1], &out[2],
                                                  &out[3]));
    GW_CHECK(out == y.sizes && mode == CUDNN_CROSS_CORRELATION);
    for (const cudnnDataType_t one : {type, x.type, w.type, y.type})
      GW_CHECK(one == CUDNN_DATA_FLOAT);
  }

  // `data` is x, the weights and y.
  void Compute(Output output, std::array<float*, 3> data, float alpha, float beta) const {
    std::vector<double> sums((output == kX ? x : output == kWeights ? w : y).count());
    const auto [kernels, channels, rows, columns] = w.sizes;
    for (int64_t i = 0; i < y.count(); ++i) {
      const int ox = i % y.sizes[3], oy = i / y.sizes[3] % y.sizes[2];
      const int k = i / y.sizes[3] / y.sizes[2] % kernels,
                n = i / y.sizes[3] / y.sizes[2] / kernels;
      for (int tap = 0; tap < rows * columns; ++tap) {
        const int r = tap / columns, s = tap % columns;
        const int iy = oy * stride[0] - pad[0] + r * dilation[0],
                  ix = ox * stride[1] - pad[1] + s * dilation[1];
        if (iy < 0 || iy >= x.sizes[2] || ix < 0 || ix >= x.sizes[3]) continue;
        for (int c = 0; c < channels; ++c) {
          const int64_t at[] = {x.At(n, k / (kernels / groups) * channels + c, iy, ix),
                                w.At(k, c, r, s), y.At(n, k, oy, ox)};
          const int a = (output + 1) % 3, b = (output + 2) % 3;
          sums[at[output]] += double{data[a][at[a]]} * data[b][at[b]];
        }
      }
    }
    for (size_t i = 0; i < sums.size(); ++i) {
      data[output][i] = alpha * sums[i] + (beta == 0 ? 0 : beta * data[output][i]);
    }
  }

  struct Call {
    Output output;
    const void *x, *w, *y, *alpha, *beta;
    int algorithm;
    void* workspace;
    size_t workspace_bytes;
  };

  cudnnStatus_t Run(cudnnHandle_t handle, const Call& call) const {
    if (call.algorithm == kBroken || call.workspace_bytes < kWorkspaceBytes)
      return CUDNN_STATUS_NOT_SUPPORTED;
    CheckOnDevice({call.x, call.w, call.y, call.workspace}, 16);
    observations().inexact_algorithm |= call.algorithm == kInexact;
    const auto floats = [](const void* data) {
      return static_cast<float*>(const_cast<void*>(data));
    };
    Enqueue(handle->stream,
            [*this, call, floats, alpha = *floats(call.alpha), beta = *floats(call.beta)] {
              std::memset(call.workspace, 0xff, call.workspace_bytes);
              Compute(call.output, {floats(call.x), floats(call.w), floats(call.y)}, alpha, beta);
              std::memset(call.workspace, 0xff, call.workspace_bytes);
            });
    return CUDNN_STATUS_SUCCESS;
  }

  Tensor x, w, y;
  std::array<int, 2> pad{}, stride{}, dilation{};
  int groups = 1;
};

template <typename Performance>
cudnnStatus_t Rank(int wanted, int* count, Performance* ranked) {
  ++observations().heuristics;
  *count = 0;
  for (const int algorithm : {kBroken, kInexact, kExact}) {
    GW_CHECK(*count < wanted);
    ranked[(*count)++] = {static_cast<decltype(Performance::algo)>(algorithm),
                          algorithm == kBroken ? CUDNN_STATUS_NOT_SUPPORTED : CUDNN_STATUS_SUCCESS};
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t Workspace(size_t* bytes) {
  *bytes = kWorkspaceBytes;
  return settings().no_convolution_algorithms ? CUDNN_STATUS_NOT_SUPPORTED : CUDNN_STATUS_SUCCESS;
}

using Image = cudnnTensorDescriptor_t;
using Filter = cudnnFilterDescriptor_t;
using Conv = cudnnConvolutionDescriptor_t;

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

cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(cudnnHandle_t, Image x, Filter w, Conv conv,
                                                     Image y, int wanted, int* count,
                                                     cudnnConvolutionFwdAlgoPerf_t* ranked) {
  const Convolution checked(x, w, conv, y);
  return Rank(wanted, count, ranked);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataAlgorithm_v7(
    cudnnHandle_t, Filter w, Image dy, Conv conv, Image dx, int wanted, int* count,
    cudnnConvolutionBwdDataAlgoPerf_t* ranked) {
  const Convolution checked(dx, w, conv, dy);
  return Rank(wanted, count, ranked);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterAlgorithm_v7(
    cudnnHandle_t, Image x, Image dy, Conv conv, Filter dw, int wanted, int* count,
    cudnnConvolutionBwdFilterAlgoPerf_t* ranked) {
  const Convolution checked(x, dw, conv, dy);
  return Rank(wanted, count, ranked);
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(cudnnHandle_t, Image, Filter, Conv, Image,
                                                      cudnnConvolutionFwdAlgo_t, size_t* bytes) {
  return Workspace(bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(cudnnHandle_t, Filter, Image, Conv,
                                                           Image, cudnnConvolutionBwdDataAlgo_t,
                                                           size_t* bytes) {
  return Workspace(bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(cudnnHandle_t, Image, Image, Conv,
                                                             Filter,
                                                             cudnnConvolutionBwdFilterAlgo_t,
                                                             size_t* bytes) {
  return Workspace(bytes);
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const void* alpha, Image x_type,
                                      const void* x, Filter w_type, const void* w, Conv conv,
                                      cudnnConvolutionFwdAlgo_t algorithm, void* workspace,
                                      size_t bytes, const void* beta, Image y_type, void* y) {
  return Convolution(x_type, w_type, conv, y_type)
      .Run(handle, {Convolution::kY, x, w, y, alpha, beta, algorithm, workspace, bytes});
}

cudnnStatus_t cudnnConvolutionBackwardData(cudnnHandle_t handle, const void* alpha, Filter w_type,
                                           const void* w, Image y_type, const void* dy, Conv conv,
                                           cudnnConvolutionBwdDataAlgo_t algorithm, void* workspace,
                                           size_t bytes, const void* beta, Image x_type, void* dx) {
  return Convolution(x_type, w_type, conv, y_type)
      .Run(handle, {Convolution::kX, dx, w, dy, alpha, beta, algorithm, workspace, bytes});
}

cudnnStatus_t cudnnConvolutionBackwardFilter(cudnnHandle_t handle, const void* alpha, Image x_type,
                                             const void* x, Image y_type, const void* dy, Conv conv,
                                             cudnnConvolutionBwdFilterAlgo_t algorithm,
                                             void* workspace, size_t bytes, const void* beta,
                                             Filter w_type, void* dw) {
  return Convolution(x_type, w_type, conv, y_type)
      .Run(handle, {Convolution::kWeights, x, dw, dy, alpha, beta, algorithm, workspace, bytes});
}
