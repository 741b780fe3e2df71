// One call for each Access::kWidth elements of the output, or for each one.

#pragma once

#include "trainer/backend/cuda/bodies/access.h"
#include "trainer/backend/cuda/bodies/view.h"

// Keeps one copy of a large function in a kernel, and not one for each element of a pack.
#ifdef __CUDACC__
#define GW_OUTLINED __host__ __device__ __noinline__ inline
#else
#define GW_OUTLINED inline
#endif

namespace gradwire::cuda {

GW_OUTLINED float AnyFunctionOf(Function function, float x) { return function.Of(x); }
GW_OUTLINED float AnyFunctionBack(Function function, float dy, float v) {
  return function.Back(dy, v);
}

GW_PORTABLE float FunctionOf(const Function& function, float x) {
  return function.kind == Function::kRelu ? Function{}.Of(x) : AnyFunctionOf(function, x);
}
GW_PORTABLE float FunctionBack(const Function& function, float dy, float v) {
  return function.kind == Function::kRelu ? Function{}.Back(dy, v)
                                          : AnyFunctionBack(function, dy, v);
}

template <typename Access>
struct Unary {
  using Loaded = typename Access::Loaded;

  GW_PORTABLE void operator()(int64_t index) const {
    index *= Access::kWidth;
    const Loaded first = Access::Load(in, index), second = v ? Access::Load(v, index) : Loaded{};
    typename Access::Floats result;
    GW_UNROLL
    for (int i = 0; i < Access::kWidth; ++i)
      result.elements[i] =
          v ? FunctionBack(function, first[i], second[i]) : FunctionOf(function, first[i]);
    Access::Store(out, index, result);
  }

  Function function;
  // `v` is absent going forward.
  Input in, v;
  Output out;
};

template <typename Access>
struct Binary {
  using Loaded = typename Access::Loaded;

  GW_PORTABLE void operator()(int64_t index) const {
    index *= Access::kWidth;
    const int64_t a_at = a_view[index], b_at = b_view[index];
    const bool one_a = a_view.repeats(), one_b = b_view.repeats();
    const Loaded as = one_a ? Loaded{} : Access::Load(a, a_at),
                 bs = one_b ? Loaded{} : Access::Load(b, b_at);
    const float a0 = one_a ? a[a_at] : 0, b0 = one_b ? b[b_at] : 0;
    typename Access::Floats result;
    GW_UNROLL
    for (int i = 0; i < Access::kWidth; ++i) {
      const float y = Combine(arithmetic, one_a ? a0 : as[i], one_b ? b0 : bs[i]);
      result.elements[i] = activated ? FunctionOf(activation, y) : y;
    }
    Access::Store(out, index, result);
  }

  Arithmetic arithmetic;
  View a_view, b_view;
  Input a, b;
  Output out;
  bool activated;
  Function activation;
};

struct Dropout {
  GW_PORTABLE void operator()(int64_t i) const {
    out.Set(i, in[i] * DropoutFactor(key, ratio, axis, first_sample, i));
  }

  uint64_t key;
  float ratio;
  struct {
    int64_t outer;
    Divisor size, inner;
  } axis;
  int64_t first_sample;
  Input in;
  Output out;
};

}  // namespace gradwire::cuda
