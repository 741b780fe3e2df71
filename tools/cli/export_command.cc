#include <algorithm>
#include <cstring>

#include "common/base/fingerprint.h"
#include "common/base/flags.h"
#include "common/base/machine.h"
#include "common/base/report.h"
#include "common/checkpoint/finder.h"
#include "common/rows/buckets.h"
#include "common/rows/row_page.h"
#include "tools/cli/commands.h"
#include "trainer/models/models.h"
#include "trainer/ops/compile.h"

namespace gradwire {
namespace {

constexpr char kProgram[] = "gradwire export";
constexpr char kUsage[] = R"(Usage: gradwire export --checkpoint_dir=DIR --save=FILE

Writes the weights and rows of the newest whole checkpoint, as --save would have at that step.)";

struct ElementType {
  const char* torch;
  const char* saved;
  size_t bytes;
};
constexpr ElementType kTypes[] = {
    {"", "F32", 4},      {"float64", "F64", 8}, {"float16", "F16", 2}, {"bfloat16", "BF16", 2},
    {"int64", "I64", 8}, {"int32", "I32", 4},   {"int16", "I16", 2},   {"int8", "I8", 1},
    {"uint8", "U8", 1},  {"bool", "BOOL", 1}};

// A checkpoint's weights. The rows stay in their files.
class Weights {
 public:
  explicit Weights(v1::Manifest manifest) : manifest_(std::move(manifest)) {}

  absl::Status Read(const PageSource& pages) {
    GW_RETURN_IF_ERROR(Allocate());
    source_.rows.resize(manifest_.tables_size());
    source_.scan = std::bind_front(&Weights::Scan, this);
    while (true) {
      GW_ASSIGN_OR_RETURN(std::optional<Page> page, pages());
      if (!page) return absl::OkStatus();
      if (const v1::RowPage& rows = page->header.rows();
          page->header.has_rows() && !rows.candidates()) {
        source_.rows[rows.table()] += rows.count();
        if (rows.count() > 0) rows_.insert({{rows.table(), rows.bucket()}, *page});
      }
      const v1::TensorPage& tensor = page->header.tensor();
      if (!page->header.has_tensor() || tensor.plane() != 0) continue;
      std::vector<float>& values = tensors_[tensor.tensor()];
      if (tensor.offset() + tensor.size() > values.size())
        return absl::DataLossError("it has a page beyond its tensor");
      PayloadReader(page->payload).CopyTo(values.data() + tensor.offset(), page->payload.size());
    }
  }

  absl::Status Save(const std::string& path) const {
    if (IsOnnx(path) && (!manifest_.has_program() || !manifest_.tables().empty())) {
      return Invalid(
          "the checkpoint of a script, or of a model with tables, needs a .safetensors file");
    }
    if (!manifest_.has_program()) return SaveScript(path);
    const v1::Program& program = manifest_.program();
    const auto same_shape = [](const v1::Parameter& a, const v1::TensorSpec& b) {
      return absl::MakeSpan(a.shape()) == absl::MakeSpan(b.shape()) && b.dtype().empty();
    };
    const auto same_width = [](const v1::Table& a, const v1::TableSpec& b) {
      return int64_t{a.width()} == b.width();
    };
    if (!std::ranges::equal(program.parameters(), manifest_.tensors(), same_shape) ||
        !std::ranges::equal(program.tables(), manifest_.tables(), same_width)) {
      return absl::DataLossError("its program does not fit its tensors");
    }
    GW_RETURN_IF_ERROR(ValidateProgram(program));
    return SaveModel(program,
                     std::vector<absl::Span<const float>>(tensors_.begin(), tensors_.end()), path,
                     source_);
  }

 private:
  absl::Status Allocate() {
    uint64_t total = 0;
    for (const v1::TensorSpec& spec : manifest_.tensors()) {
      const ElementType* type = std::ranges::find(kTypes, spec.dtype(), &ElementType::torch);
      if (type == std::end(kTypes))
        return Invalid(Printable(spec.name()), " is of the type ", Printable(spec.dtype()),
                       ", which cannot be exported");
      const uint64_t bytes = ElementCount({spec.shape().begin(), spec.shape().end()}) * type->bytes;
      if ((total += bytes) > UsableMemoryBytes())
        return Exhausted("its tensors do not fit in memory");
      types_.push_back(type);
      tensors_.emplace_back((bytes + 3) / 4);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<OwnedRows> Scan(const RowScan& scan) {
    const v1::TableSpec& spec = manifest_.tables(scan.table);
    OwnedRows found{scan.table};
    const auto end = rows_.lower_bound({scan.table + 1, 0});
    for (auto next = rows_.lower_bound({scan.table, scan.bucket});
         next != end && found.ids.size() < scan.count; ++next) {
      const Page& saved = next->second;
      const uint64_t first = saved.header.rows().bucket() == scan.bucket ? scan.first : 0;
      if (saved.header.rows().last() < first) continue;
      GW_ASSIGN_OR_RETURN(const RowPage page,
                          RowPage::Parse(saved.header.rows(), saved.payload, spec));
      for (size_t i = 0; i < page.ids.size() && found.ids.size() < scan.count; ++i) {
        if (page.ids[i] < first) continue;
        const float* row = page.records.data() + i * RowPage::RecordSize(page.header, spec);
        found.ids.push_back(page.ids[i]);
        if (!scan.ids_only) found.values.insert(found.values.end(), row, row + spec.width());
      }
    }
    return found;
  }

  absl::StatusOr<std::string> RowMajor(int tensor) const {
    const v1::TensorSpec& spec = manifest_.tensors(tensor);
    const size_t size = types_[tensor]->bytes,
                 count = ElementCount({spec.shape().begin(), spec.shape().end()});
    const char* stored = AsBytes(absl::MakeSpan(tensors_[tensor])).data();
    std::string bytes(stored, count * size);
    if (spec.order().empty()) return bytes;
    std::vector<size_t> strides(spec.shape_size());
    size_t stride = 1;
    for (auto axis = spec.order().rbegin(); axis != spec.order().rend(); ++axis) {
      if (*axis >= strides.size() || strides[*axis] != 0)
        return absl::DataLossError("an order of axes is wrong");
      strides[*axis] = std::exchange(stride, stride * spec.shape(*axis));
    }
    for (size_t i = 0; i < count; ++i) {
      size_t from = 0, rest = i;
      for (size_t axis = strides.size(); axis-- > 0; rest /= spec.shape(axis))
        from += rest % spec.shape(axis) * strides[axis];
      std::memcpy(&bytes[i * size], stored + from * size, size);
    }
    return bytes;
  }

  absl::Status SaveScript(const std::string& path) const {
    std::vector<std::string> bytes(tensors_.size());
    std::map<std::string, TensorView> views;
    for (size_t i = 0; i < bytes.size(); ++i) {
      const v1::TensorSpec& spec = manifest_.tensors(i);
      GW_ASSIGN_OR_RETURN(bytes[i], RowMajor(i));
      views[spec.name()] = {
          {spec.shape().begin(), spec.shape().end()}, {}, types_[i]->saved, bytes[i]};
    }
    v1::Program tables;
    for (const v1::TableSpec& spec : manifest_.tables()) {
      tables.add_tables()->set_name(spec.name());
      tables.mutable_tables()->rbegin()->set_width(spec.width());
    }
    return WriteSafetensors(path, views, {{"format", "pt"}}, StreamTables(tables, source_));
  }

  const v1::Manifest manifest_;
  std::vector<const ElementType*> types_;
  std::vector<std::vector<float>> tensors_;
  // By table and bucket.
  std::multimap<std::pair<uint32_t, uint32_t>, Page> rows_;
  TableSource source_;
};

absl::Status Export(const std::string& folder, const std::string& path) {
  CheckpointFinder finder({RealDisk(), folder},
                          [](const std::string& text) { Log("warning: " + text); });
  while (true) {
    GW_ASSIGN_OR_RETURN(const std::optional<v1::Manifest> manifest, finder.Newest());
    if (!manifest) return Refused("--checkpoint_dir=", folder, " has no checkpoint");
    Weights weights(*manifest);
    std::vector<v1::CheckpointFile> files(manifest->shards().begin(), manifest->shards().end());
    if (manifest->has_frozen()) files.push_back(manifest->frozen());
    absl::Status status = weights.Read(finder.folder().Pages(*manifest, std::move(files)));
    if (status.ok()) status = weights.Save(path);
    if (status.ok())
      Print(absl::StrCat("saved ", path, " from the checkpoint of step ", manifest->step()));
    if (!absl::IsDataLoss(status)) return status;
    finder.Reject(NameOf(*manifest), status);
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
