#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/base/report.h"
#include "common/plan/limits.h"
#include "common/rows/buckets.h"
#include "common/tensor/shape.h"
#include "tools/cli/commands.h"
#include "trainer/job/job_flags.h"
#include "trainer/job/workload.h"

namespace gradwire {
namespace {

constexpr char kProgram[] = "gradwire plan";
constexpr char kUsage[] = R"(Usage: gradwire plan --pservers=2 --model=MODEL [JOB_FLAGS]

Shows the blocks that a model's tensors are cut into, their pservers, and the bytes on each. Frozen
tensors have none. A table's rows come with training, so it shows their buckets. A model that
takes its sizes from the data needs --data too.)";

std::string BlockTable(const v1::TrainerProgram& program) {
  std::vector<std::string> labels;
  int width = 6;
  for (const v1::Parameter& p : program.program().parameters()) {
    labels.push_back(p.name() + " " + FormatShape({p.shape().begin(), p.shape().end()}));
    width = std::max<int>(width, labels.back().size());
  }
  std::string text = absl::StrFormat("block  %-*s  %10s  %9s  %9s  pserver\n", width, "tensor",
                                     "offset", "elements", "bytes");
  for (const v1::Block& block : program.blocks()) {
    absl::StrAppendFormat(&text, "%5d  %-*s  %10d  %9d  %9d  %7d\n", block.id(), width,
                          labels[block.tensor()], block.offset(), block.size(),
                          block.size() * sizeof(float), block.pserver());
  }
  return text;
}

std::string TableLines(const v1::Plan& plan) {
  const v1::TrainerProgram& program = plan.trainer();
  std::string text;
  for (int table = 0; table < program.tables_size(); ++table) {
    absl::StrAppend(&text, "table ", program.tables(table).name(), " [any, ",
                    program.tables(table).width(), "], buckets by pserver:");
    for (const v1::PserverProgram& partition : plan.pservers()) {
      const Range buckets = RangeFrom(partition, table, 0);
      absl::StrAppend(
          &text, " ",
          buckets.size() == 0 ? "none" : absl::StrCat(buckets.begin, "-", buckets.end - 1));
    }
    text += "\n";
  }
  return text;
}

std::string LoadLine(const std::string& label,
                     const google::protobuf::RepeatedPtrField<v1::Block>& blocks) {
  uint64_t bytes = 0;
  for (const v1::Block& block : blocks) bytes += block.size() * sizeof(float);
  return absl::StrCat("\n", label, ": ", Count(blocks.size(), "block"), ", ", bytes, " bytes (",
                      FormatBytes(bytes), ")");
}

absl::Status ShowPlan(const JobOptions& job, int pservers) {
  Workload workload;
  GW_RETURN_IF_ERROR(workload.Open(job, Workload::kPlanning));
  GW_ASSIGN_OR_RETURN(const v1::Plan plan,
                      Transpile(workload.program, TranspileOptionsOf(job, pservers)));
  std::string text = BlockTable(plan.trainer()) + TableLines(plan);
  for (int i = 0; i < pservers; ++i) {
    text += LoadLine(absl::StrCat("pserver ", i), plan.pservers(i).blocks());
  }
  Print(text + LoadLine("in all", plan.trainer().blocks()));
  return absl::OkStatus();
}

}  // namespace

int PlanCommand(const std::vector<std::string>& arguments) {
  int pservers = 1, trainers = 1;
  JobOptions job;
  FlagSet flags(kProgram, kUsage);
  flags.Add("pservers", &pservers, "The number of pservers.");
  flags.Add("trainers", &trainers, "The number of trainers, which does not change the plan.");
  AddJobFlags(flags, job);
  const auto validate = [&] {
    GW_RETURN_IF_ERROR(CheckRange("pservers", pservers, 1, kMaxPservers));
    GW_RETURN_IF_ERROR(CheckRange("trainers", trainers, 1, kMaxTrainers));
    return ValidateJobOptions(job, {.data = false, .pservers = pservers});
  };
  if (const auto exit = flags.Parse(arguments, validate)) return *exit;
  return ReportOutcome(kProgram, ShowPlan(job, pservers));
}

}  // namespace gradwire
