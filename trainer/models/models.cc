#include "trainer/models/models.h"

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "common/base/file.h"
#include "common/base/report.h"
#include "trainer/models/builder.h"
#include "trainer/ops/graph.h"

namespace gradwire {
namespace {

absl::StatusOr<v1::Program> TwoLayers(const std::string& name, const Shape& image, int64_t hidden) {
  ProgramBuilder model(name);
  auto x = model.Flatten(model.Input("image", image));
  x = model.Relu(model.Linear("fc1", x, hidden));
  return model.Build(model.Linear("fc2", x, 10));
}

absl::StatusOr<v1::Program> Mlp() { return TwoLayers("mlp", {1, 28, 28}, 128); }
absl::StatusOr<v1::Program> WideMlp() { return TwoLayers("wide_mlp", {3, 224, 224}, 500); }

absl::StatusOr<v1::Program> Lenet() {
  ProgramBuilder model("lenet");
  auto x = model.Input("image", {1, 28, 28});
  x = model.MaxPool(model.Relu(model.Conv("conv1", x, {.channels = 20, .kernel = 5})),
                    {.kernel = 2});
  x = model.MaxPool(model.Relu(model.Conv("conv2", x, {.channels = 50, .kernel = 5})),
                    {.kernel = 2});
  return model.Build(model.Linear("fc", model.Flatten(x), 10));
}

constexpr struct {
  const char* name;
  absl::StatusOr<v1::Program> (*build)();
} kBuiltIn[] = {{"mlp", Mlp}, {"lenet", Lenet}, {"wide_mlp", WideMlp}};

struct FirstError : google::protobuf::io::ErrorCollector {
  void AddError(int line, int column, const std::string& message) override {
    if (text.empty()) text = absl::StrCat(line + 1, ":", column + 1, ": ", Printable(message));
  }

  std::string text;
};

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

  FirstError error;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  v1::Program program;
  if (!parser.ParseFromString(text, &program)) return Invalid(path, ":", error.text);
  if (program.name().empty()) program.set_name(std::filesystem::path(path).stem());
  GW_RETURN_IF_ERROR(Annotate(ResolveGraph(program, 1).status(), path));
  return program;
}

}  // namespace

absl::Status CheckModelFlag(const std::string& model) {
  if (absl::EndsWithIgnoreCase(model, ".textproto")) return absl::OkStatus();
  std::string names;
  for (const auto& built_in : kBuiltIn) {
    if (model == built_in.name) return absl::OkStatus();
    absl::StrAppend(&names, built_in.name, ", ");
  }
  return Invalid("--model", model.empty() ? " is required" : "=" + model + " is unknown", "; use ",
                 names, "or a .textproto file");
}

absl::StatusOr<v1::Program> LoadModel(const std::string& model) {
  GW_RETURN_IF_ERROR(CheckModelFlag(model));
  for (const auto& built_in : kBuiltIn) {
    if (model == built_in.name) return built_in.build();
  }
  return ReadTextProgram(model);
}

}  // namespace gradwire
