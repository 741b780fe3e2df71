#include "common/base/flags.h"
#include "common/base/report.h"
#include "common/checkpoint/chain.h"
#include "common/checkpoint/finder.h"
#include "common/checkpoint/tensors.h"
#include "tools/cli/chain_rows.h"
#include "tools/cli/commands.h"
#include "trainer/models/models.h"
#include "trainer/ops/compile.h"

namespace gradwire {
namespace {

constexpr char kProgram[] = "gradwire export";
constexpr char kUsage[] = R"(Usage: gradwire export --checkpoint_dir=DIR --save=FILE

Writes the weights and rows of the newest whole checkpoint, as --save would have at that step.)";

absl::Status SaveScript(const v1::Manifest& manifest, const CheckpointTensors& tensors,
                        const TableSource& rows, const std::string& path) {
  std::vector<std::string> bytes(manifest.tensors_size());
  std::map<std::string, TensorView> views;
  for (size_t i = 0; i < bytes.size(); ++i) {
    const v1::TensorSpec& spec = manifest.tensors(i);
    GW_ASSIGN_OR_RETURN(bytes[i], tensors.RowMajor(i));
    views[spec.name()] = {
        {spec.shape().begin(), spec.shape().end()}, {}, tensors.type(i).saved, bytes[i]};
  }
  v1::Program tables;
  for (const v1::TableSpec& spec : manifest.tables()) {
    v1::Table& table = *tables.add_tables();
    table.set_name(spec.name());
    table.set_width(spec.width());
  }
  return WriteSafetensors(path, views, {{"format", "pt"}}, StreamTables(tables, rows));
}

absl::Status Save(const CheckpointFolder& folder, const v1::Manifest& manifest,
                  const std::string& path) {
  if (IsOnnx(path) && (!manifest.has_program() || !manifest.tables().empty())) {
    return Invalid(
        "the checkpoint of a script, or of a model with tables, needs a .safetensors file");
  }
  GW_ASSIGN_OR_RETURN(const std::vector<v1::Manifest> chain, ReadChain(folder, manifest));
  // All files are opened first, since a running job soon removes them.
  std::vector<PageSource> sources;
  sources.reserve(chain.size());
  for (const v1::Manifest& link : chain)
    sources.push_back(folder.Pages(link, {link.shards().begin(), link.shards().end()}));
  GW_ASSIGN_OR_RETURN(CheckpointTensors tensors, CheckpointTensors::Begin(folder, manifest));
  ChainRows rows;
  for (size_t i = 0; i < chain.size(); ++i) {
    rows.BeginCheckpoint(chain[i]);
    while (true) {
      GW_ASSIGN_OR_RETURN(const std::optional<Page> page, sources[i]());
      if (!page) break;
      rows.Add(*page);
      if (i + 1 == chain.size()) GW_RETURN_IF_ERROR(tensors.Add(*page));
    }
  }
  TableSource source{.scan = std::bind_front(&ChainRows::Scan, &rows)};
  GW_ASSIGN_OR_RETURN(source.rows, rows.Count());
  if (!manifest.has_program()) return SaveScript(manifest, tensors, source, path);
  GW_RETURN_IF_ERROR(CheckProgramFits(manifest));
  GW_RETURN_IF_ERROR(ValidateProgram(manifest.program()));
  const std::vector<absl::Span<const float>> weights(tensors.values().begin(),
                                                     tensors.values().end());
  return SaveModel(manifest.program(), weights, path, source);
}

absl::Status Export(const std::string& folder, const std::string& path) {
  CheckpointFinder finder({RealDisk(), folder},
                          [](const std::string& text) { Log("warning: " + text); });
  while (true) {
    GW_ASSIGN_OR_RETURN(const std::optional<v1::Manifest> manifest, finder.Newest());
    if (!manifest) return Refused("--checkpoint_dir=", folder, " has no checkpoint");
    absl::Status status = Save(finder.folder(), *manifest, path);
    if (status.ok())
      Print(absl::StrCat("saved ", path, " from the checkpoint of step ", manifest->step()));
    if (!absl::IsDataLoss(status)) return status;
    finder.Reject(*manifest, status);
  }
}

}  // namespace

int ExportCommand(const std::vector<std::string>& arguments) {
  std::string folder, path;
  FlagSet flags(kProgram, kUsage);
  flags.Add("checkpoint_dir", &folder, "A job's folder of checkpoints.");
  flags.Add("save", &path, "A .safetensors or .onnx file.");
  const auto resolve = [&] {
    if (folder.empty()) return Invalid("--checkpoint_dir is required");
    return HoldsWeights(path) ? absl::OkStatus()
                              : Invalid("--save must end in .safetensors or .onnx");
  };
  if (const auto exit = flags.Parse(arguments, resolve)) return *exit;
  return ReportOutcome(kProgram, Export(folder, path));
}

}  // namespace gradwire
