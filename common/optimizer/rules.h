// What an optimizer's update is given, on the host and on a GPU.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <variant>

namespace gradwire {

// Where one term of a sum stands among its brackets. A sum with no brackets goes from left to
// right. In a + (b + (c + d)), b and c each open one, and d closes two.
struct Brackets {
  bool opens = false;
  uint8_t closes = 0;
};

// No sum of up to kMaxSlices terms has more brackets open at once.
inline constexpr int kMaxOpenBrackets = 10;

struct WeightedGradient {
  const float* values;
  float weight;
  Brackets brackets = {};
};

struct Sgd {
  float momentum = 0;
  bool nesterov = false;
};

struct Adam {
  // 1 - beta1, beta2 and 1 - beta2.
  float mean_gain = 0;
  float square_keep = 0;
  float square_gain = 0;
  // The square root of the second moment's bias correction. The first's is in the rate.
  float root_correction = 1;
  float eps = 0;
  // Multiplies the weights first, for decoupled decay.
  float shrink = 1;
};

struct Adagrad {
  float eps = 0;
};

// Adagrad with one sum for a whole row of a table. No dense tensor has it.
struct RowwiseAdagrad {
  float eps = 0;
};

// The two penalties are multiplied by the rate.
struct Ftrl {
  float beta = 1;
  float l1 = 0;
  float l2 = 0;
};

// One update of one tensor.
struct UpdateRule {
  std::variant<Sgd, Adam, Adagrad, Ftrl, RowwiseAdagrad> kind;
  float lr = 0;
  // Adds this times the weights to the gradient.
  float weight_decay = 0;
  // Multiplies the merged gradient, to clip it.
  float scale = 1;

  // How many states it keeps for each weight.
  size_t slots() const;
};

inline constexpr size_t kMaxSlots = 2;

struct UpdateBuffers {
  const float* weights = nullptr;
  // May be `weights`.
  float* new_weights = nullptr;
  // The optimizer's state: updated in place, and zero before its first use.
  std::array<float*, kMaxSlots> slots = {};
  size_t size = 0;
};

}  // namespace gradwire
