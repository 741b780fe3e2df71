#include "trainer/models/models.h"

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "common/base/file.h"
#include "common/base/report.h"
#include "trainer/ops/compile.h"
#include "trainer/ops/initializer.h"
#include "trainer/ops/utf8.h"

namespace gradwire {
namespace {

// Of a safetensors file's metadata: its Program in text format, with no name and no initial values.
constexpr char kProgramKey[] = "gradwire.program";
constexpr char kFeaturesKey[] = "gradwire.features";
// Begins the name of a tensor that holds the floats of a constant, in place of the Program.
constexpr char kConstantPrefix[] = "gradwire.constant.";

bool IsSafetensors(const std::string& path) {
  return absl::EndsWithIgnoreCase(path, ".safetensors");
}

struct FirstError : google::protobuf::io::ErrorCollector {
  void AddError(int line, int column, const std::string& message) override {
    if (text.empty()) text = absl::StrCat(line + 1, ":", column + 1, ": ", Printable(message));
  }

  std::string text;
};

absl::StatusOr<v1::Program> ParseProgram(const std::string& text, const std::string& where) {
  FirstError error;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  v1::Program program;
  if (!parser.ParseFromString(text, &program)) return Invalid(where, ":", error.text);
  return program;
}

absl::StatusOr<v1::Program> ReadTextProgram(const std::string& path) {
  constexpr size_t kMaxBytes = 1 << 30;
  GW_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, kMaxBytes));
  if (absl::StartsWith(bytes, "\xff\xfe") || absl::StartsWith(bytes, "\xfe\xff")) {
    return Invalid(path, ": it is UTF-16; save it as UTF-8");
  }
  if (absl::StartsWith(bytes, "\x1f\x8b")) return Invalid(path, ": it is gzipped; unpack it");
  std::string text(absl::StripPrefix(bytes, "\xef\xbb\xbf"));
  // The parser would let a comment run on past a lone carriage return.
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\r' && text[i + 1] != '\n') text[i] = '\n';
  }
  return ParseProgram(text, path);
}

absl::StatusOr<Safetensors> ReadInOrder(const std::string& path) {
  GW_ASSIGN_OR_RETURN(Safetensors file,
                      IsShardIndex(path) ? ReadShardedSafetensors(path) : ReadSafetensors(path));
  for (auto& [name, table] : file.tables) {
    GW_RETURN_IF_ERROR(Annotate(PutInOrder(table), path + ": table " + Printable(name)));
  }
  return file;
}

absl::StatusOr<v1::Program> ReadSavedProgram(const std::string& path, SavedTables& tables) {
  GW_ASSIGN_OR_RETURN(Safetensors file, ReadInOrder(path));
  Metadata& metadata = file.metadata;
  if (!metadata.contains(kProgramKey)) {
    return Invalid(path, ": it has weights but no graph; give it as --init_from, beside a --model");
  }
  GW_ASSIGN_OR_RETURN(v1::Program program,
                      ParseProgram(metadata[kProgramKey], path + ": " + kProgramKey));
  for (v1::Parameter& parameter : *program.mutable_parameters()) {
    const auto node = file.tensors.extract(parameter.name());
    if (!node || node.mapped().shape != Shape(parameter.shape().begin(), parameter.shape().end())) {
      return Invalid(path, ": tensor ", Printable(parameter.name()),
                     " is missing or has another shape");
    }
    GW_RETURN_IF_ERROR(SetValues(node.mapped().values, parameter));
  }
  for (v1::Constant& constant : *program.mutable_constants()) {
    if (const auto node = file.tensors.extract(kConstantPrefix + constant.name()))
      constant.mutable_floats()->Assign(node.mapped().values.begin(), node.mapped().values.end());
  }
  for (const v1::Table& table : program.tables()) {
    auto node = file.tables.extract(table.name());
    if (!node || node.mapped().width != table.width()) {
      return Invalid(path, ": table ", Printable(table.name()), " is missing or has another width");
    }
    tables.insert(std::move(node));
  }
  return program;
}

struct SafetensorsContents {
  std::map<std::string, TensorView> tensors;
  Metadata metadata = {{"format", "pt"}};
};

// The result points into `program` and `weights`, which may be empty.
SafetensorsContents ContentsOf(const v1::Program& program,
                               absl::Span<const absl::Span<const float>> weights) {
  // More would not fit in the header as text. Fewer stay there, so that a module can load the file.
  constexpr int64_t kMaxFloatsAsText = 5'000'000;
  SafetensorsContents contents;
  v1::Program outline = program;
  outline.clear_name();
  for (int i = 0; i < outline.parameters_size(); ++i) {
    v1::Parameter& parameter = *outline.mutable_parameters(i);
    parameter.clear_initializer();
    contents.tensors[parameter.name()] = {{parameter.shape().begin(), parameter.shape().end()},
                                          weights.empty() ? absl::Span<const float>() : weights[i]};
  }
  int64_t as_text = 0;
  for (int i = 0; i < program.constants_size(); ++i) {
    const v1::Constant& constant = program.constants(i);
    if (as_text + constant.floats_size() <= kMaxFloatsAsText) {
      as_text += constant.floats_size();
      continue;
    }
    contents.tensors[kConstantPrefix + constant.name()] = {
        {constant.shape().begin(), constant.shape().end()}, constant.floats()};
    outline.mutable_constants(i)->clear_floats();
  }
  google::protobuf::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  printer.SetUseShortRepeatedPrimitives(true);
  printer.PrintToString(outline, &contents.metadata[kProgramKey]);
  if (!program.tables().empty() || program.format() == "csv")
    contents.metadata[kFeaturesKey] = DescribeFeatures(program);
  return contents;
}

const BuiltInModel* FindBuiltIn(const std::string& model) {
  for (const BuiltInModel& built_in : BuiltInModels()) {
    if (model == built_in.name) return &built_in;
  }
  return nullptr;
}

}  // namespace

bool IsBuiltIn(const std::string& model) { return FindBuiltIn(model) != nullptr; }
bool IsOnnx(const std::string& path) { return absl::EndsWithIgnoreCase(path, ".onnx"); }
bool HoldsWeights(const std::string& path) { return IsOnnx(path) || IsSafetensors(path); }

bool IsShardIndex(const std::string& path) { return absl::EndsWith(path, ".index.json"); }

absl::Status CheckModelFlag(const std::string& model) {
  if (IsBuiltIn(model) || HoldsWeights(model) || absl::EndsWithIgnoreCase(model, ".textproto")) {
    return absl::OkStatus();
  }
  std::string names;
  for (const BuiltInModel& built_in : BuiltInModels()) absl::StrAppend(&names, built_in.name, ", ");
  return Invalid("--model", model.empty() ? " is required" : "=" + model + " is unknown", "; use ",
                 names, "or an .onnx, .textproto or .safetensors file");
}

absl::StatusOr<Model> LoadModel(const std::string& name, const ModelSizes& sizes, Notes& notes,
                                Use use) {
  GW_RETURN_IF_ERROR(CheckModelFlag(name));
  Model model;
  v1::Program& program = model.program;
  if (const BuiltInModel* built_in = FindBuiltIn(name)) {
    GW_ASSIGN_OR_RETURN(program, built_in->build(sizes));
    return model;
  }
  if (IsOnnx(name)) {
    GW_ASSIGN_OR_RETURN(ImportedModel imported, ImportOnnx(name, notes, use));
    program = std::move(imported.program);
    if (use == Use::kTraining) model.doubts = std::move(imported.doubts);
  } else {
    GW_ASSIGN_OR_RETURN(program, IsSafetensors(name) ? ReadSavedProgram(name, model.tables)
                                                     : ReadTextProgram(name));
  }
  if (program.name().empty()) program.set_name(ToUtf8(std::filesystem::path(name).stem()));
  GW_RETURN_IF_ERROR(Annotate(ValidateProgram(program), name));
  return model;
}

absl::Status SaveModel(const v1::Program& program,
                       absl::Span<const absl::Span<const float>> weights, const std::string& path,
                       const TableSource& tables) {
  GW_CHECK(tables.rows.size() == size_t(program.tables_size()) &&
           (tables.rows.empty() || !IsOnnx(path)));
  if (IsOnnx(path)) return ExportOnnx(program, weights, path);
  const auto [tensors, metadata] = ContentsOf(program, weights);
  return WriteSafetensors(path, tensors, metadata, StreamTables(program, tables));
}

absl::Status CheckSavable(const v1::Program& program, const std::string& path) {
  if (IsOnnx(path)) {
    if (program.tables().empty()) return absl::OkStatus();
    return Invalid("ONNX has no tables, so this model needs a .safetensors file");
  }
  const auto [tensors, metadata] = ContentsOf(program, {});
  return Annotate(CheckSafetensors(tensors, metadata), path);
}

absl::StatusOr<SavedWeights> ReadWeights(const std::string& path) {
  SavedWeights saved;
  v1::Program& program = saved.program;
  if (IsOnnx(path)) {
    Notes ignored;
    GW_ASSIGN_OR_RETURN(ImportedModel imported, ImportOnnx(path, ignored, Use::kInference));
    program = std::move(imported.program);
    for (const v1::Parameter& p : program.parameters()) {
      saved.tensors[p.name()] = {{p.shape().begin(), p.shape().end()},
                                 {p.values().data().begin(), p.values().data().end()}};
    }
  } else {
    GW_ASSIGN_OR_RETURN(Safetensors file, ReadInOrder(path));
    GW_ASSIGN_OR_RETURN(program,
                        ParseProgram(file.metadata[kProgramKey], path + ": " + kProgramKey));
    saved.tensors = std::move(file.tensors);
    saved.tables = std::move(file.tables);
  }
  program.clear_parameters();
  return saved;
}

}  // namespace gradwire
