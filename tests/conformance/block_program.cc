#include "tests/conformance/block_program.h"

#include <random>

#include "common/base/testing.h"
#include "trainer/models/builder.h"

namespace gradwire {

v1::Program BlockProgram(uint32_t seed, bool fusable) {
  using Value = ProgramBuilder::Value;
  std::mt19937 random(seed);
  const auto pick = [&](uint32_t count) -> int64_t { return random() % count; };
  ProgramBuilder model("block");
  const auto apart = [&](const Value& x) {
    v1::Node node;
    node.mutable_unary()->set_function(v1::Unary::LEAKY_RELU);
    node.mutable_unary()->set_alpha(1);
    return fusable ? x : model.Apply(node, {x.name});
  };

  // The kernels take 1, 4 or 8 channels at a time.
  constexpr int64_t kChannels[] = {3, 4, 8, 16};
  const int64_t channels = kChannels[pick(4)], height = 2 + pick(4), width = 3 + pick(2);
  const Value input = model.Input("x", {2, height, width});
  const Value x = model.Conv("first", input, {.channels = channels, .kernel = 1});
  const Value z =
      apart(model.BatchNorm("bn", model.Conv("conv", x, {channels, 3, 1, 1, false}), 0.5));

  Value y = z;
  if (const int64_t kind = pick(4); kind > 0) {
    const Value squeezed = model.GlobalAveragePool(kind == 1 ? x : z);
    const Value gate = model.Reshape(model.Sigmoid(apart(model.Linear("gate", squeezed, channels))),
                                     {channels, 1, 1});
    y = apart(pick(2) ? model.Mul(y, gate) : model.Mul(gate, y));
  }
  if (const int64_t kind = pick(4); kind > 0) {
    const Value shortcut = kind == 1              ? apart(model.BatchNorm("shortcut", x))
                           : kind == 2 || pick(3) ? x
                                                  : z;
    y = apart(pick(2) ? model.Add(y, shortcut) : model.Add(shortcut, y));
  }
  if (pick(4) > 0) y = model.Relu(y);
  // The block's gradient then comes in up to three terms.
  Value out = model.Conv("last", y, {.channels = channels, .kernel = 1});
  for (int64_t readers = pick(3); readers > 0; --readers) out = model.Add(out, y);
  return Must(model.Build(out));
}

}  // namespace gradwire
