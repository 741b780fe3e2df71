#include "trainer/backend/cpu/avx512_convs.h"

#include <dnnl.hpp>

namespace gradwire::cpu {

bool Avx512Suits(const ConvOp& op, const Signature& signature) {
  // An instruction set has the bits of all that it includes.
  const auto has = [](unsigned set) {
    return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & set) == set;
  };
  const DType factors = signature.inputs[0].type;
  if (signature.outputs[0].type != (op.pass == ConvOp::kWeights ? DType::kFloat32 : factors))
    return false;
  if (factors == DType::kFloat32) return has(dnnl_cpu_isa_avx512_core);
  return has(dnnl_cpu_isa_avx512_core_bf16) && !has(dnnl_cpu_isa_avx512_core_amx);
}

#ifndef __x86_64__
std::unique_ptr<Kernel> MakePointwiseConv(const ConvOp&, const Signature&) { return nullptr; }
std::unique_ptr<Kernel> MakeGroupedConv(const ConvOp&, const Signature&) { return nullptr; }
#endif

}  // namespace gradwire::cpu
