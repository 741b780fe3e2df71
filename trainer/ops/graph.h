#pragma once

#include <string>
#include <vector>

#include "common/tensor/shape.h"
#include "proto/program.pb.h"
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
      // Written by an IdInstruction or a Lookup, or the samples' weights.
      kFromHost,
    };

    Kind kind = kTemporary;
    int64_t count = 0;
    DType type = DType::kFloat32;
    // Which input or parameter.
    int index = 0;
    // It is a trained parameter, or depends on one.
    bool needs_gradient = false;
    // It stays float32 in every precision.
    bool keeps_float32 = false;
    // A constant's bytes.
    std::vector<int64_t> words;

    Contents contents() const { return {count, type}; }
    size_t floats() const { return contents().floats(); }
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

  // The host reads a table's rows for it, and takes their gradient.
  struct Lookup {
    int table = 0;
    // A buffer of ids, or a list input's.
    int ids = 0;
    bool list = false;
    v1::Lookup::Pooling pooling = v1::Lookup::SUM;
    int output = 0;
    int gradient = kNone;
  };

  // Adds an instruction with these outputs, and returns the first. The others follow it.
  int Emit(Op op, std::vector<int> inputs, const std::vector<Contents>& outputs);
  // The sum of a buffer of that shape over the marked axes, times `scale`.
  int EmitSum(int buffer, const Shape& shape, const std::vector<bool>& summed, float scale = 1);
  // A ChannelTotalsOp, whose output is added up over all trainers if the normalization is global.
  int EmitChannelTotals(const BatchNormOp& norm, std::vector<int> inputs);
  int AddBuffer(Buffer buffer);
  // A buffer for an operand that is left out.
  int Absent() { return AddBuffer({}); }

  Signature SignatureOf(const Instruction& instruction) const;

  std::vector<Buffer> buffers;
  // These two run first.
  std::vector<IdInstruction> id_instructions;
  std::vector<Lookup> lookups;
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
  // One float for each sample, from the host, if the samples have weights in training.
  int weights = kNone;
  // For each parameter.
  std::vector<int> contributions;
};

// Merges the axes of `shape` that all the stride lists cross evenly, and drops those of size 1. At
// least one axis is left.
void MergeAxes(Sizes& shape, const std::vector<Sizes*>& strides);

// Drops the IdInstructions on which none of the marked buffers depends.
void KeepIdInstructionsFor(Graph& graph, std::vector<bool> needed);

}  // namespace gradwire
