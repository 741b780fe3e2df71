#pragma once

#include <string>
#include <vector>

#include "common/tensor/shape.h"
#include "trainer/ops/id_ops.h"
#include "trainer/ops/ops.h"

namespace gradwire {

// A Program as a list of instructions over numbered buffers, for one batch size. Each buffer is
// written by one instruction.
struct Graph {
  static constexpr int kNone = -1;

  struct Buffer {
    enum Kind {
      kTemporary,
      kInput,
      kLabels,
      kParameter,
      // What the trainer pushes for a parameter: its gradient, or a statistic's new value.
      kContribution,
      kConstant,
      // Written by an IdInstruction.
      kFromHost,
    };

    Kind kind = kTemporary;
    // In floats, of which an id or a double takes two.
    int64_t size = 0;
    // Which input or parameter.
    int index = 0;
    // It is a trained parameter, or depends on one.
    bool needs_gradient = false;
    // A constant's bytes.
    std::vector<int64_t> words;
  };

  struct Instruction {
    Op op;
    std::vector<int> inputs;
    std::vector<int> outputs;
    // The node that it comes from.
    std::string node;
    // The output is doubles, which are then added up over all trainers.
    bool all_reduce = false;
  };

  struct IdInstruction {
    IdOp op;
    std::vector<int> inputs;
    int output = 0;
    std::string node;
  };

  // Adds an instruction with outputs of these sizes, and returns the first. The others follow it.
  int Emit(Op op, std::vector<int> inputs, const Sizes& sizes);
  // The sum of a buffer of that shape over the marked axes, times `scale`.
  int EmitSum(int buffer, const Shape& shape, const std::vector<bool>& summed, float scale = 1);
  int EmitChannelSums(int a, int b, const BatchNormOp& norm);
  int AddBuffer(Buffer buffer);

  std::vector<Buffer> buffers;
  // These run first.
  std::vector<IdInstruction> id_instructions;
  std::vector<Instruction> instructions;
  // The instructions up to the loss. The rest are the reverse pass.
  size_t forward_count = 0;
  // What Emit names its instructions.
  std::string node;

  int output = kNone;
  // Of one sample.
  Shape output_shape;
  // One double for each sample.
  int losses = kNone;
  // For each parameter.
  std::vector<int> contributions;
};

// Merges the axes of `shape` that all the stride lists cross evenly, and drops those of size 1. At
// least one axis is left.
void MergeAxes(Sizes& shape, const std::vector<Sizes*>& strides);

Sizes DenseStrides(const Shape& shape);

}  // namespace gradwire
