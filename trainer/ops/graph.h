#pragma once

#include <string>
#include <vector>

#include "common/tensor/shape.h"
#include "proto/program.pb.h"
#include "trainer/ops/ops.h"

namespace gradwire {

// A Program that has been checked, with names turned into indices and shapes worked out for one
// batch size.
struct Graph {
  struct Value {
    std::string name;
    Shape shape;
    // It is a parameter or depends on one.
    bool needs_gradient = false;
  };

  struct Node {
    Op op;
    std::vector<int> inputs;
    int output = 0;
  };

  // The program's inputs, then its parameters, then its nodes' outputs.
  std::vector<Value> values;
  int input_count = 0;
  int parameter_count = 0;
  // Only those that the output depends on.
  std::vector<Node> nodes;
  // [batch, classes].
  int output = 0;

  bool IsParameter(int value) const {
    return value >= input_count && value < input_count + parameter_count;
  }
};

// An error names the input, parameter or node at fault.
absl::StatusOr<Graph> ResolveGraph(const v1::Program& program, int64_t batch);

}  // namespace gradwire
