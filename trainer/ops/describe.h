#pragma once

#include <string>

#include "trainer/ops/ops.h"

namespace gradwire {

// The operator and its sizes, such as "sum [64, 49, 2048]".
std::string DescribeOp(const Op& op);

}  // namespace gradwire
