#pragma once

#include "trainer/ops/graph.h"

namespace gradwire {

// Appends the reverse pass, given the buffer that holds the output's gradient, and sets the
// contribution of each trained parameter that the output depends on.
void AddGradients(Graph& graph, int output_gradient);

}  // namespace gradwire
