#include "trainer/ops/id_ops.h"

#include <numeric>

#include "absl/strings/str_cat.h"
#include "trainer/ops/moves.h"

namespace gradwire {
namespace {

struct Runner {
  using Outcome = std::optional<IdError>;

  const int64_t* in(int index) const { return static_cast<const int64_t*>(inputs[index]); }
  int64_t* out() const { return static_cast<int64_t*>(output); }

  Outcome operator()(const BinaryOp& op) const {
    const int64_t width = op.shape.back(), count = ElementCount(op.shape);
    for (int64_t i = 0; i < count; ++i) {
      const auto at = [&](const Sizes& strides) {
        return RowOffset(op.shape, strides, i / width) + i % width * strides.back();
      };
      const int64_t a = in(0)[at(op.a_strides)], b = in(1)[at(op.b_strides)];
      if (op.arithmetic != Arithmetic::kDiv) {
        out()[i] = Combine<uint64_t>(op.arithmetic, a, b);
      } else if (b == 0) {
        return IdError{"it divides an id by 0"};
      } else {
        out()[i] = b == -1 ? -static_cast<uint64_t>(a) : a / b;
      }
    }
    return {};
  }

  Outcome operator()(const CopyOp& op) const {
    Copy(op, in(0), out());
    return {};
  }

  Outcome operator()(const ConcatOp& op) const {
    Concat(op, inputs, out());
    return {};
  }

  Outcome operator()(const GatherOp& op) const {
    Gather(op, in(0), in(1), out());
    return {};
  }

  Outcome operator()(const CheckIdsOp& op) const {
    for (int64_t i = 0; i < op.axis.count(); ++i) {
      const int64_t id = in(0)[i];
      if (id < -op.size || id >= op.size) {
        return IdError{absl::StrCat("id ", id, " is out of range: the ids are 0 to ", op.size - 1),
                       i / op.axis.inner % op.axis.size};
      }
      out()[i] = id < 0 ? id + op.size : id;
    }
    return {};
  }

  Outcome operator()(const SortIdsOp& op) const {
    std::iota(out(), out() + op.count, 0);
    std::sort(out(), out() + op.count, [ids = in(0)](int64_t a, int64_t b) {
      return std::pair(ids[a], a) < std::pair(ids[b], b);
    });
    return {};
  }

  Outcome operator()(const ToFloatOp& op) const {
    std::copy_n(in(0), op.count, static_cast<float*>(output));
    return {};
  }

  const std::vector<const void*>& inputs;
  void* output;
};

}  // namespace

std::optional<IdError> RunIdOp(const IdOp& op, const std::vector<const void*>& inputs,
                               void* output) {
  return std::visit(Runner{inputs, output}, op);
}

}  // namespace gradwire
