#include "trainer/job/table_flags.h"

#include <cmath>

#include "absl/strings/numbers.h"
#include "common/base/report.h"
#include "common/rows/table_spec.h"
#include "trainer/job/recipe.h"
#include "trainer/models/fine_tuning.h"

namespace gradwire {
namespace {

// Also reads 1e6.
absl::StatusOr<uint64_t> WholeNumber(const std::string& text, double max) {
  double number = 0;
  if (absl::SimpleAtod(text, &number) && number >= 0 && number <= max &&
      number == std::floor(number)) {
    return number;
  }
  return Invalid("'", text, "' is not a whole number from 0 to ", static_cast<uint64_t>(max));
}

absl::Status SetOptimizer(const std::string& text, v1::Table& table) {
  table.set_optimizer(text);
  return CheckTableOptimizerName(text);
}

absl::Status SetType(const std::string& text, v1::Table& table) {
  table.set_type(text);
  return ParseRowType(text).status();
}

absl::Status SetRate(const std::string& text, v1::Table& table) {
  float lr = 0;
  if (!absl::SimpleAtof(text, &lr) || !std::isfinite(lr) || lr < 0) {
    return Invalid("'", text, "' is not a finite number from 0");
  }
  table.set_lr(lr);
  return absl::OkStatus();
}

absl::Status SetAdmission(const std::string& text, v1::Table& table) {
  GW_ASSIGN_OR_RETURN(const uint64_t count, WholeNumber(text, UINT32_MAX));
  table.mutable_limits()->set_admit_after(count);
  return absl::OkStatus();
}

absl::Status SetExpiry(const std::string& text, v1::Table& table) {
  GW_ASSIGN_OR_RETURN(const uint64_t steps, WholeNumber(text, 0x1p40));
  table.mutable_limits()->set_expire_after(steps);
  return absl::OkStatus();
}

absl::Status SetCap(const std::string& text, v1::Table& table) {
  GW_ASSIGN_OR_RETURN(const uint64_t rows, WholeNumber(text, 0x1p48));
  table.mutable_limits()->set_max_rows(rows);
  return ValidateTableLimits(table.limits());
}

struct TableFlag {
  const char* name;
  std::vector<std::string> JobOptions::*values;
  absl::Status (*set)(const std::string& text, v1::Table& table);
};

constexpr TableFlag kFlags[] = {
    {"table_optimizer", &JobOptions::table_optimizer, SetOptimizer},
    {"table_lr", &JobOptions::table_lr, SetRate},
    {"admit_after", &JobOptions::admit_after, SetAdmission},
    {"expire_after", &JobOptions::expire_after, SetExpiry},
    {"max_rows", &JobOptions::max_rows, SetCap},
    {"table_type", &JobOptions::table_type, SetType},
};

// With no `program`, it only tries the value.
absl::Status Apply(const TableFlag& flag, const std::string& entry, v1::Program* program) {
  const size_t equals = entry.rfind('=');
  const std::string pattern = equals == entry.npos ? "*" : entry.substr(0, equals);
  const std::string value = entry.substr(equals + 1);
  if (v1::Table scratch; program == nullptr) return flag.set(value, scratch);
  if (program->tables().empty()) return Invalid("the model has no tables; see --tables");
  std::vector<std::string> others;
  for (v1::Table& table : *program->mutable_tables()) {
    if (Matches(pattern, table.name())) {
      GW_RETURN_IF_ERROR(flag.set(value, table));
    } else {
      others.push_back(table.name());
    }
  }
  if (others.size() < size_t(program->tables_size())) return absl::OkStatus();
  return Invalid("'", pattern, "' matches none of ", ListSome(others));
}

absl::Status ApplyAll(const JobOptions& options, v1::Program* program) {
  for (const TableFlag& flag : kFlags) {
    for (const std::string& entry : options.*flag.values) {
      GW_RETURN_IF_ERROR(Annotate(Apply(flag, entry, program), absl::StrCat("--", flag.name)));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ValidateTableFlags(const JobOptions& options) { return ApplyAll(options, nullptr); }

absl::Status ApplyTableFlags(const JobOptions& options, v1::Program& program) {
  return ApplyAll(options, &program);
}

}  // namespace gradwire
