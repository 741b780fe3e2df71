// How a thread reads and writes tensors. A body that takes an `Access` handles Access::kWidth
// neighbouring elements at a time, from an index that is a multiple of that.

#pragma once

#include "common/tensor/half.h"
#include "trainer/ops/dtype.h"

// To unroll a loop whose step varies, nvcc would work out its length by an integer division.
#ifdef __CUDA_ARCH__
#define GW_UNROLL _Pragma("unroll")
#define GW_NO_UNROLL _Pragma("unroll 1")
#else
#define GW_UNROLL
#define GW_NO_UNROLL
#endif

namespace gradwire::cuda {

// Elements that one instruction moves.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  GW_PORTABLE static Pack At(const void* data, int64_t index) {
    return *reinterpret_cast<const Pack*>(static_cast<const T*>(data) + index);
  }
  GW_PORTABLE void WriteTo(void* data, int64_t index) const {
    *reinterpret_cast<Pack*>(static_cast<T*>(data) + index) = *this;
  }

  template <typename Other>
  GW_PORTABLE Pack<Other, kCount> As() const {
    Pack<Other, kCount> other;
    GW_UNROLL
    for (int i = 0; i < kCount; ++i) other.elements[i] = Other((*this)[i]);
    return other;
  }
  GW_PORTABLE float operator[](int i) const { return static_cast<float>(elements[i]); }

  T elements[kCount];
};

// A tensor of float32 or bf16. Its data is null if it is absent.
struct Input {
  GW_PORTABLE explicit operator bool() const { return data != nullptr; }
  GW_PORTABLE float operator[](int64_t i) const {
    return type == DType::kBFloat16 ? static_cast<float>(static_cast<const BFloat16*>(data)[i])
                                    : static_cast<const float*>(data)[i];
  }

  const void* data = nullptr;
  DType type = DType::kFloat32;
};

struct Output {
  GW_PORTABLE explicit operator bool() const { return data != nullptr; }
  GW_PORTABLE void Set(int64_t i, float value) const {
    if (type == DType::kBFloat16) {
      static_cast<BFloat16*>(data)[i] = BFloat16(value);
    } else {
      static_cast<float*>(data)[i] = value;
    }
  }

  void* data = nullptr;
  DType type = DType::kFloat32;
};

// 16 bytes at a time, of tensors that all hold T. What is loaded is converted only when it is used,
// so several loads can be under way at once.
template <typename T>
struct Uniform {
  static constexpr int kWidth = 16 / sizeof(T);
  using Loaded = Pack<T, kWidth>;
  using Floats = Pack<float, kWidth>;

  GW_PORTABLE static Loaded Load(Input in, int64_t i) { return Loaded::At(in.data, i); }
  GW_PORTABLE static void Store(Output out, int64_t i, const Floats& values) {
    values.template As<T>().WriteTo(out.data, i);
  }
};

// `kCount` elements at a time, of tensors of any types.
template <int kCount>
struct Mixed {
  static constexpr int kWidth = kCount;
  using Floats = Pack<float, kWidth>;
  using Loaded = Floats;

  GW_PORTABLE static Loaded Load(Input in, int64_t i) {
    if (in.type == DType::kFloat32) return Floats::At(in.data, i);
    return Pack<BFloat16, kWidth>::At(in.data, i).template As<float>();
  }
  GW_PORTABLE static void Store(Output out, int64_t i, const Floats& values) {
    if (out.type == DType::kFloat32) return values.WriteTo(out.data, i);
    values.template As<BFloat16>().WriteTo(out.data, i);
  }
};

}  // namespace gradwire::cuda
