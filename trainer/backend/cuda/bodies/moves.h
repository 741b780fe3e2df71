#pragma once

#include "trainer/backend/cuda/bodies/access.h"
#include "trainer/backend/cuda/bodies/view.h"

namespace gradwire::cuda {

// One call for each Access::kWidth elements of the view.
template <typename Access>
struct Copy {
  GW_PORTABLE void operator()(int64_t index) const {
    index *= Access::kWidth;
    const int64_t viewed = view[index];
    auto values = Access::Load(in, scatter ? index : viewed).template As<float>();
    GW_UNROLL
    for (int i = 0; i < Access::kWidth; ++i) values.elements[i] *= scale;
    Access::Store(out, scatter ? viewed : index, values);
  }

  View view;
  bool scatter;
  Input in;
  Output out;
  float scale = 1;
};

// A RoundOp. One call for each 8 elements of a tensor, or for the fewer at its end.
struct Round {
  static constexpr int kWidth = 8;

  GW_PORTABLE void operator()(int64_t index) const {
    const Tensor* tensor = tensors;
    while (index >= tensor->end_call) ++tensor;
    const int64_t first = (index - tensor->first_call) * kWidth;
    if (first + kWidth <= tensor->count)
      return Pack<float, kWidth>::At(tensor->in, first).As<BFloat16>().WriteTo(tensor->out, first);
    for (int64_t i = first; i < tensor->count; ++i) tensor->out[i] = BFloat16(tensor->in[i]);
  }

  struct Tensor {
    int64_t first_call, end_call, count;
    const float* in;
    BFloat16* out;
  } tensors[RoundOp::kMaxTensors];
};

// One call for each element of y or dy. Going back, the first of the equal ids in `order` adds up
// the rows of them all.
struct Gather {
  GW_PORTABLE void operator()(int64_t i) const {
    const int64_t column = i % inner, outer = i / inner / count;
    int64_t at = i / inner % count;
    const int64_t id = ids[op.backward ? order[at] : at];
    const int64_t x = (outer * op.axis.size + id) * inner + column;
    if (!op.backward) {
      out.Set(i, in[x]);
    } else if (at == 0 || ids[order[at - 1]] != id) {
      float sum = 0;
      for (; at < op.count && ids[order[at]] == id; ++at) {
        sum += in[(outer * count + order[at]) * inner + column];
      }
      out.Set(x, sum);
    }
  }

  GatherOp op;
  Divisor inner, count;
  Input in;
  const int64_t *ids, *order;
  Output out;
};

// Pads channels-last images with zeros, or crops them. One call for each element of the output.
struct Reframe {
  GW_PORTABLE void operator()(int64_t i) const {
    const int64_t pixel = i / channels, image = pixel / columns / rows;
    const int64_t y = height.Source(pixel / columns % rows, 0),
                  x = width.Source(pixel % columns, 0);
    const bool inside = height.Inside(y) && width.Inside(x);
    out.Set(i, inside ? in[((image * height.in + y) * width.in + x) * channels + i % channels] : 0);
  }

  Sweep height, width;
  // Of the output.
  Divisor rows, columns, channels;
  Input in;
  Output out;
};

}  // namespace gradwire::cuda
