#include "trainer/executor/profile.h"

#include <nlohmann/json.hpp>

#include "trainer/ops/describe.h"

namespace gradwire {

std::string FormatProfile(const Schedule& schedule) {
  std::string lines;
  for (size_t i = 0; i < schedule.steps.size(); ++i) {
    const Schedule::Step& step = schedule.steps[i];
    if (step.timing.calls == 0) continue;
    const Graph::Instruction& instruction = schedule.graph.instructions[i];
    const Kernel::Implementation implementation = step.kernel->implementation();
    const nlohmann::ordered_json line = {{"node", instruction.node},
                                         {"operator", DescribeOp(instruction.op)},
                                         {"implementation", implementation.name},
                                         {"fallback", implementation.fallback},
                                         {"calls", step.timing.calls},
                                         {"seconds", step.timing.mean()},
                                         {"bytes", step.signature.bytes()}};
    lines += line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
  }
  return lines;
}

}  // namespace gradwire
