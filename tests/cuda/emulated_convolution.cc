#include "tests/cuda/emulated_convolution.h"

#include <bit>
#include <cmath>
#include <nlohmann/json.hpp>
#include <vector>

#include "common/base/status.h"
#include "common/tensor/half.h"

namespace gradwire::emulator {
namespace {

using Json = nlohmann::json;

Convolution::Tensor FindTensor(const Json& graph, const Json& name) {
  const Json& all = graph.at("tensors");
  const auto found =
      std::find_if(all.begin(), all.end(), [&](const Json& one) { return one.at("name") == name; });
  GW_CHECK(found != all.end());
  const Json& type = found->at("dataType");
  GW_CHECK(type == "CUDNN_DATA_FLOAT" || type == "CUDNN_DATA_BFLOAT16");
  return {.id = std::stoll(name.get<std::string>()),
          .bf16 = type == "CUDNN_DATA_BFLOAT16",
          .alignment = found->at("ptrAlignment"),
          .sizes = found->at("dim"),
          .strides = found->at("stride")};
}

// TF32 keeps 10 of float32's 23 bits of fraction.
float RoundToTf32(float value) {
  if (!std::isfinite(value)) return value;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(value) + 0x1000) & ~0x1fffu);
}

// Making an inexact float odd keeps it from looking like a tie in the second rounding.
BFloat16 RoundToBFloat16(double value) {
  float narrow = value;
  if (narrow != value && std::bit_cast<uint32_t>(narrow) % 2 == 0)
    narrow = std::nextafter(narrow, value > narrow ? INFINITY : -INFINITY);
  return BFloat16(narrow);
}

std::vector<double> Load(const Convolution::Tensor& tensor, const void* data, bool tf32) {
  std::vector<double> values(tensor.count());
  for (size_t i = 0; i < values.size(); ++i) {
    const float value = tensor.bf16 ? float(static_cast<const BFloat16*>(data)[i])
                                    : static_cast<const float*>(data)[i];
    values[i] = tf32 ? RoundToTf32(value) : value;
  }
  return values;
}

void Store(const Convolution::Tensor& tensor, const std::vector<double>& values, void* data) {
  if (tensor.bf16) {
    std::transform(values.begin(), values.end(), static_cast<BFloat16*>(data), RoundToBFloat16);
  } else {
    std::copy(values.begin(), values.end(), static_cast<float*>(data));
  }
}

}  // namespace

Convolution::Convolution(const std::string& plan) {
  const Json parsed = Json::parse(plan);
  const Json& graph = parsed.at("operationGraph");
  GW_CHECK(graph.at("nodes").size() == 1);
  const Json& node = graph.at("nodes").front();
  GW_CHECK(node.at("mode") == "CUDNN_CROSS_CORRELATION" &&
           node.at("mathPrec") == "CUDNN_DATA_FLOAT");
  GW_CHECK(node.at("alpha") == 1 && node.at("beta") == 0);
  output_ = node.contains("dX") ? kX : node.contains("dW") ? kWeights : kY;
  tensors_ = {FindTensor(graph, node.at(output_ == kX ? "dX" : "X")),
              FindTensor(graph, node.at(output_ == kWeights ? "dW" : "W")),
              FindTensor(graph, node.at(output_ == kY ? "Y" : "dY"))};
  padding_ = node.at("pad");
  stride_ = node.at("stride");
  dilation_ = node.at("dilation");
}

void Convolution::Compute(const std::array<void*, 3>& data, bool tf32) const {
  const auto& [x, w, y] = tensors_;
  // In every pass, each element of the output is a sum of products of the other two tensors.
  const int a = (output_ + 1) % 3, b = (output_ + 2) % 3;
  const std::vector<double> left = Load(tensors_[a], data[a], tf32),
                            right = Load(tensors_[b], data[b], tf32);
  std::vector<double> sums(tensors_[output_].count());
  const auto [kernels, channels, rows, columns] = w.sizes;
  const int64_t kernels_per_group = kernels / (x.sizes[1] / channels);
  for (int64_t i = 0; i < y.count(); ++i) {
    const int64_t ox = i % y.sizes[3], oy = i / y.sizes[3] % y.sizes[2];
    const int64_t plane = i / y.sizes[3] / y.sizes[2], k = plane % kernels, n = plane / kernels;
    const int64_t first_channel = k / kernels_per_group * channels;
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t s = 0; s < columns; ++s) {
        const int64_t iy = oy * stride_[0] - padding_[0] + r * dilation_[0],
                      ix = ox * stride_[1] - padding_[1] + s * dilation_[1];
        if (iy < 0 || iy >= x.sizes[2] || ix < 0 || ix >= x.sizes[3]) continue;
        for (int64_t c = 0; c < channels; ++c) {
          const int64_t at[] = {x.At(n, first_channel + c, iy, ix), w.At(k, c, r, s),
                                y.At(n, k, oy, ox)};
          sums[at[output_]] += left[at[a]] * right[at[b]];
        }
      }
    }
  }
  Store(tensors_[output_], sums, data[output_]);
}

}  // namespace gradwire::emulator
