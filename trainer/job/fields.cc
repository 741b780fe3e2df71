#include "trainer/job/fields.h"

#include <algorithm>

namespace gradwire {
namespace {

bool IsClickModel(const v1::Program& program) {
  const auto is_linear = [](const v1::Table& table) { return table.name().starts_with("linear."); };
  return program.format() == kCsv || std::ranges::any_of(program.tables(), is_linear);
}

}  // namespace

absl::StatusOr<v1::Program> FieldsOf(const Dataset& dataset, const JobOptions& options,
                                     const EarlierPrograms& earlier) {
  const bool goes_on = !earlier.checkpointed.inputs().empty();
  const v1::Program& trained = goes_on ? earlier.checkpointed : earlier.initial;
  // With --init_except, records make a model of their own shape, which takes what weights fit.
  const bool keeps_fields = !options.ignore_layout && IsClickModel(trained) &&
                            (goes_on || options.init_except.empty() || trained.format() == kCsv);
  const bool gains_fields = goes_on ? !options.continue_from.empty() : !options.init_except.empty();
  Schema schema;
  if (keeps_fields) {
    schema.format = trained.format();
    for (const v1::Input& input : trained.inputs())
      schema.inputs.push_back(SampleSpec::Input::Of(input));
  }
  if (!keeps_fields) {
    GW_ASSIGN_OR_RETURN(schema, dataset.FindFields());
  } else if (gains_fields) {
    GW_ASSIGN_OR_RETURN(schema, dataset.FindFields(schema, trained.data_layout()));
  }
  v1::Program fields;
  fields.set_format(schema.format);
  for (const SampleSpec::Input& input : schema.inputs) *fields.add_inputs() = input.ToProto();
  return fields;
}

}  // namespace gradwire
