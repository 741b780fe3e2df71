// What each ONNX operator comes down to.

#pragma once

#include "trainer/onnx/translator.h"

namespace gradwire::onnx_io {

struct Converter {
  const char* op_type;
  // Returns the first output.
  Name (*convert)(Translator&);
  int max_inputs;
  // Every attribute that it honours, as "name:type" with spaces between. The types are i, f, s and
  // t for a tensor, and I and F for lists.
  const char* attributes = "";
};

absl::Span<const Converter> LayerConverters();
absl::Span<const Converter> TensorConverters();

// The ONNX operator for a function, with the defaults of its alpha and beta if it has them.
struct UnaryName {
  v1::Unary::Function function;
  const char* op_type;
  float alpha = 0;
  float beta = 0;
};

inline constexpr UnaryName kUnaryNames[] = {
    {v1::Unary::RELU, "Relu"},         {v1::Unary::LEAKY_RELU, "LeakyRelu", 0.01f},
    {v1::Unary::GELU, "Gelu"},         {v1::Unary::GELU_TANH, "Gelu"},
    {v1::Unary::SIGMOID, "Sigmoid"},   {v1::Unary::TANH, "Tanh"},
    {v1::Unary::ERF, "Erf"},           {v1::Unary::EXP, "Exp"},
    {v1::Unary::LOG, "Log"},           {v1::Unary::SQRT, "Sqrt"},
    {v1::Unary::ABS, "Abs"},           {v1::Unary::POW, "Pow"},
    {v1::Unary::CLIP, "Clip"},         {v1::Unary::ELU, "Elu", 1},
    {v1::Unary::SOFTPLUS, "Softplus"}, {v1::Unary::HARD_SIGMOID, "HardSigmoid", 0.2f, 0.5f},
};

// By v1::Binary::Function.
inline constexpr const char* kBinaryNames[] = {"", "Add", "Sub", "Mul", "Div"};

}  // namespace gradwire::onnx_io
