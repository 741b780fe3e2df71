#include "tests/fuzz/targets.h"

#include <zip.h>
#include <zlib.h>

#include <filesystem>

#include "absl/strings/match.h"
#include "common/base/file.h"
#include "tests/conformance/random_program.h"
#include "tests/fuzz/channel_targets.h"
#include "tests/fuzz/request_target.h"
#include "tests/fuzz/wire_targets.h"
#include "trainer/backend/reference/reference_backend.h"
#include "trainer/data/dataset.h"
#include "trainer/executor/executor.h"
#include "trainer/executor/id_preparer.h"
#include "trainer/models/builder.h"
#include "trainer/models/models.h"
#include "trainer/ops/compile.h"

namespace gradwire {
namespace {

using namespace std::string_literals;
using Seeds = std::vector<std::string>;

std::string Write(const std::string& path, absl::string_view bytes) {
  GW_CHECK(WriteAll(CreateFile(path)->get(), bytes, path).ok());
  return path;
}

// OK if the data suits any of a few models.
absl::Status ReadData(const std::string& path, std::optional<int64_t> window) {
  GW_ASSIGN_OR_RETURN(const Dataset dataset,
                      Dataset::Open(path, Split::kTrain, {.shuffle_window = window}));
  dataset.ImageShape().IgnoreError();
  const SampleSpec specs[] = {
      {.inputs = {{.name = "x", .shape = {2}, .pixels = true}}, .outputs = 10},
      {.inputs = {{"ids", {1}, true}, {"x", {1}}}, .label = SampleSpec::kNumbers, .outputs = 1},
      {.inputs = {{"image", {3, 32, 32}}}, .outputs = 100, .labelled = false},
      {.inputs = {{"words", {2}, true, false, dataset.Vocabulary(5).value_or(Seeds())}},
       .outputs = 5},
  };
  absl::Status status = Invalid("no model takes it");
  for (const SampleSpec& spec : specs) {
    Reading reading;
    const absl::StatusOr<Source> data = dataset.Bind(spec, reading);
    if (data.ok() && Materialize(**data, spec, std::min<int64_t>((*data)->size(), 20)).ok()) {
      status = absl::OkStatus();
    }
  }
  return status;
}

absl::Status RunArrays(absl::string_view bytes, const std::string& folder) {
  Write(folder + "/train-labels", "\0\0\x08\x01\0\0\0\x02\0\x02"s);
  const absl::Status status = ReadData(Write(folder + "/train-images", bytes), {});
  return ReadData(Write(folder + "/batch.bin", bytes), {}).ok() ? absl::OkStatus() : status;
}

absl::Status RunText(absl::string_view bytes, const std::string& folder) {
  return ReadData(Write(folder + "/text.csv", bytes),
                  bytes.size() % 4 ? std::nullopt : std::optional(7));
}

std::string Npy(const std::string& type, const std::string& rest, const std::string& data) {
  const std::string header = "{'descr': '" + type + "', 'fortran_order': " + rest + ", }\n";
  return "\x93NUMPY\1\0"s + char(header.size()) + '\0' + header + data;
}

std::string Gzip(const std::string& folder, const std::string& bytes) {
  gzFile file = gzopen((folder + "/seed.gz").c_str(), "wb");
  gzwrite(file, bytes.data(), bytes.size());
  gzclose(file);
  return *ReadFile(folder + "/seed.gz");
}

Seeds ArraySeeds(const std::string& folder) {
  const std::string x = Npy(">f2", "True, 'shape': (2, 1, 2)", "\x3c\0\x40\0\0\0\x3c\0"s);
  const std::string label = Npy("<i4", "False, 'shape': (2,)", "\1\0\0\0\2\0\0\0"s);
  const std::string idx = "\0\0\x08\x03\0\0\0\x02\0\0\0\x01\0\0\0\x02\1\2\x33\xff"s;
  Seeds seeds = {idx, Gzip(folder, idx), Npy("|u1", "True, 'shape': (2, 3)", "\1\2\3\4\5\6"),
                 std::string(3073, 1), Gzip(folder, std::string(2 * 3074, 12))};
  for (const int method : {ZIP_CM_STORE, ZIP_CM_DEFLATE}) {
    zip_t* zip = zip_open((folder + "/seed.npz").c_str(), ZIP_CREATE | ZIP_TRUNCATE, nullptr);
    for (const auto& [name, bytes] : {std::pair{"x.npy", &x}, {"label.npy", &label}}) {
      const int64_t index =
          zip_file_add(zip, name, zip_source_buffer(zip, bytes->data(), bytes->size(), 0), 0);
      zip_set_file_compression(zip, index, method, 0);
      zip_file_set_dostime(zip, index, 0, 33, 0);
    }
    zip_close(zip);
    seeds.push_back(*ReadFile(folder + "/seed.npz"));
  }
  return seeds;
}

Seeds TextSeeds(const std::string& folder) {
  return {"1,2,3\n4,5.5e-1,6\n",
          "\xef\xbb\xbfTitle\r\n\r\n\"a\";b;label;\r\n1,5;\"2\";3;\r\n;;\r\n",
          ",a,b,c\n0,True,-2,3\n",
          "# a b c\n  1   2 3\r",
          "to be or not to be, that is the question\n",
          Gzip(folder, "7\t+8\t9")};
}

// Whatever loads must compile for any batch, and run if it is small.
absl::Status RunModel(const std::string& path) {
  Notes notes;
  GW_ASSIGN_OR_RETURN(const Model model, LoadModel(path, {}, notes));
  const v1::Program& program = model.program;
  GW_ASSIGN_OR_RETURN(const Graph graph, Compile(program, {2}, Loss::kMse));
  int64_t floats = 0, taps = 1;
  for (const Graph::Buffer& buffer : graph.buffers) floats += buffer.floats();
  for (const v1::Node& node : program.nodes()) {
    for (const int64_t size :
         (node.has_max_pool() ? node.max_pool() : node.average_pool()).kernel()) {
      taps = std::max(taps, size);
    }
  }
  if (floats > 20'000 || taps > 30) return absl::OkStatus();
  const auto backend = NewReferenceBackend();
  const auto read = [&](absl::Span<const RowQuery> queries, bool) {
    for (const RowQuery& query : queries) {
      const auto found = model.tables.find(program.tables(query.table).name());
      if (found != model.tables.end()) ReadSavedRows(found->second, query.ids, query.values);
    }
    return absl::OkStatus();
  };
  GW_ASSIGN_OR_RETURN(const auto executor,
                      Executor::Create(program, *backend, {2, Loss::kMse, nullptr, read}));
  GW_ASSIGN_OR_RETURN(Batch batch, executor->NewBatch());
  batch.step = {.rows = 2, .global_rows = 2};
  for (IdLists& lists : batch.lists) lists = {{1, 2, 1}, {1, 2, 3}, {3, 3}};
  GW_RETURN_IF_ERROR(IdPreparer(program).Prepare(batch));
  GW_RETURN_IF_ERROR(executor->Forward(batch, Executor::kTrain).status());
  GW_RETURN_IF_ERROR(executor->Backward([](int, const float*, size_t) {}));
  return executor->RowGradients().status();
}

absl::Status RunOnnx(absl::string_view bytes, const std::string& folder) {
  return RunModel(Write(folder + "/model.onnx", bytes));
}

absl::Status RunSaved(absl::string_view bytes, const std::string& folder) {
  const absl::Status status = RunModel(Write(folder + "/model.textproto", bytes));
  return RunModel(Write(folder + "/model.safetensors", bytes)).ok() ? absl::OkStatus() : status;
}

Seeds ModelSeeds(const std::string& path, bool also_text) {
  Seeds seeds;
  for (uint32_t seed = 0; seed < 100; ++seed) {
    v1::Program program = RandomProgram(seed);
    std::vector<absl::Span<const float>> weights;
    for (const v1::Parameter& p : program.parameters()) weights.emplace_back(p.values().data());
    GW_CHECK(SaveModel(program, weights, path).ok());
    seeds.push_back(*ReadFile(path));
    for (v1::Parameter& parameter : *program.mutable_parameters()) parameter.set_uniform(1);
    if (also_text) seeds.push_back(program.ShortDebugString());
  }
  return seeds;
}

Seeds OnnxSeeds(const std::string& folder) { return ModelSeeds(folder + "/seed.onnx", false); }
Seeds SavedSeeds(const std::string& folder) {
  const std::string path = folder + "/seed.safetensors";
  Seeds seeds = ModelSeeds(path, true);
  ProgramBuilder model("lists");
  const v1::Program program =
      *model.Build(model.Lookup(model.Table("t", 2, 1), model.List("x"), v1::Lookup::MEAN));
  const auto scan = [](const RowScan& page) {
    return page.bucket > 0 ? OwnedRows() : OwnedRows{0, {2, 1}, {1, 2, 3, 4}};
  };
  GW_CHECK(SaveModel(program, {}, path, {{2}, scan}).ok());
  // Often enough to get their share of the damage.
  seeds.insert(seeds.end(), 20, *ReadFile(path));
  seeds.insert(seeds.end(), 10, program.ShortDebugString());
  return seeds;
}

absl::Status RunRecords(absl::string_view bytes, const std::string& folder) {
  const DataOptions options{.shuffle_window = bytes.size() % 4 ? std::nullopt : std::optional(1)};
  GW_ASSIGN_OR_RETURN(const Dataset dataset,
                      Dataset::Open(Write(folder + "/records", bytes), Split::kTrain, options));
  GW_ASSIGN_OR_RETURN(const Schema schema, dataset.FindFields());
  if (schema.inputs.empty()) return Invalid("it has no fields");
  const SampleSpec spec{schema.inputs, SampleSpec::kProbabilities, 1, bytes.size() % 3 != 0};
  Reading reading;
  GW_ASSIGN_OR_RETURN(const Source data, dataset.Bind(spec, reading));
  return Materialize(*data, spec, std::min<int64_t>(data->size(), 20)).status();
}

Seeds RecordSeeds(const std::string& folder) {
  return {"+1 qid:1 3:1 18446744073709551615:0.5 # note\n-1\n",
          "click:1 dense_a:0.5 dense_a:2 u:7 u:9:0.5\r\n0 v:\n",
          "1\t-1\t2.5" + std::string(12, '\t') + "68fd1e64" + std::string(25, '\t') + "a\n",
          Gzip(folder, "label" + std::string(39, ',') + "\n0" + std::string(39, ',') + "\"ff\"")};
}

// The first line chooses the flags. A model is made from the log, which then scores it.
absl::Status RunLogs(absl::string_view bytes, const std::string& folder) {
  const size_t choice = bytes.substr(0, bytes.find('\n')).size();
  DataOptions options{.format = choice % 2 ? kCsv : "", .trains = true};
  if (choice % 3 == 0) options.shuffle_window = 2;
  if (choice % 5 == 0) options.label_column = {"0"};
  if (choice % 7 == 0) options.weight_column = "-1";
  const std::string path = Write(folder + "/log", bytes);
  // Parquet is DuckDB's to parse.
  if (absl::StartsWith(bytes, "PAR1")) return Invalid("it is Parquet");
  GW_ASSIGN_OR_RETURN(const Dataset dataset, Dataset::Open(path, Split::kTrain, options));
  GW_ASSIGN_OR_RETURN(const Schema schema, dataset.FindFields());
  if (schema.inputs.empty()) return Invalid("it has no fields");
  SampleSpec spec{schema.inputs, SampleSpec::kProbabilities, 1, true, true};
  Reading reading;
  GW_ASSIGN_OR_RETURN(const Source data, dataset.Bind(spec, reading));
  GW_RETURN_IF_ERROR(Materialize(*data, spec, std::min<int64_t>(data->size(), 20)).status());

  spec.labelled = spec.weighted = false;
  GW_ASSIGN_OR_RETURN(const Dataset again,
                      Dataset::Open(path, Split::kTest, {.format = schema.format}));
  GW_RETURN_IF_ERROR(again.Bind(spec, reading).status());
  GW_ASSIGN_OR_RETURN(const auto kept, again.Keep({"0", "-1"}, reading.layout));
  std::string text;
  for (int64_t row = 0; row < kept->rows(); ++row) GW_RETURN_IF_ERROR(kept->AppendNext(text));
  return absl::OkStatus();
}

Seeds LogSeeds(const std::string& folder) {
  return {"click,user,tags,price,w\n1,ann,a|b,1.5,2\n0,\"b,\"\"o\nb\",,NA,0.5\n",
          "\xef\xbb\xbfTitle\r\nlabel;site;age;w\r\nyes;0a1b;3,5;1\r\n;;;\r\nno;=1+1;-2;1\r\n",
          "1\t7\tx\t3\t10\n-1\t8\ty\t3\t11\n",
          Gzip(folder, "clicked|id|n\ntrue|17.0|2\nfalse|\\N|1")};
}

constexpr FuzzTarget kTargets[] = {
    {"arrays", RunArrays, ArraySeeds},      {"text", RunText, TextSeeds},
    {"records", RunRecords, RecordSeeds},   {"logs", RunLogs, LogSeeds},
    {"onnx", RunOnnx, OnnxSeeds},           {"saved", RunSaved, SavedSeeds},
    {"requests", RunRequest, RequestSeeds}, {"wire", RunWire, WireSeeds},
    {"channel", RunChannel, ChannelSeeds},  {"scribbles", RunScribbles, ScribbleSeeds}};

}  // namespace

absl::Span<const FuzzTarget> FuzzTargets() { return kTargets; }

}  // namespace gradwire
