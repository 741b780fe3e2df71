#include "tests/fuzz/request_target.h"

#include <list>

#include "common/base/file.h"
#include "serving/infer_response.h"
#include "serving/live_model.h"

namespace gradwire {
namespace {

using namespace std::string_literals;

constexpr char kProgram[] = R"(
  inputs { name: "x" shape: 2 }
  tables { name: "t" width: 2 }
  parameters { name: "w" shape: [2, 2] uniform: 1 }
  nodes { inputs: "tags" output: "rows" lookup { table: "t" } }
  nodes { inputs: ["x", "w"] output: "y" linear {} }
  nodes { inputs: ["y", "rows"] output: "logits" binary { function: ADD } }
  output: "logits")";

// The program takes a log's cells, slots or arrays.
constexpr const char* kVariants[] = {
    R"(inputs { name: "tags" ids: true list: true separators: "|" } format: "csv")",
    R"(inputs { name: "tags" ids: true list: true } format: "slots")",
    R"(inputs { name: "tags" ids: true })"};

struct Served {
  LiveModel model{1};
  LiveModel::Scorer scorer;
};

std::list<Served> LoadModels(const std::string& folder) {
  std::list<Served> all;
  const std::string path = folder + "/served.textproto";
  for (const char* variant : kVariants) {
    GW_CHECK(WriteFileAtomically(path, {variant, kProgram}).ok());
    GW_CHECK(all.emplace_back().model.Load(path).ok());
  }
  return all;
}

absl::Status Answer(const InferRequest& request, Served& served) {
  GW_ASSIGN_OR_RETURN(const LiveModel::Scores scores, served.model.Score(request, served.scorer));
  return WriteInferResponse(request, scores.structure->signature, {"model", 0, scores.outputs})
      .status();
}

}  // namespace

absl::Status RunRequest(absl::string_view bytes, const std::string& folder) {
  static auto* const models = new std::list<Served>(LoadModels(folder));
  const size_t end = bytes.find('\n');
  const std::string length = absl::StrCat(end == bytes.npos ? bytes.size() : end + 1);
  GW_ASSIGN_OR_RETURN(const InferRequest request, InferRequest::Parse(bytes, length));
  absl::Status status = Invalid("no model takes it");
  for (Served& served : *models) {
    if (Answer(request, served).ok()) status = absl::OkStatus();
  }
  return status;
}

std::vector<std::string> RequestSeeds(const std::string&) {
  return {
      R"({"id":"1","inputs":[{"name":"tags","datatype":"BYTES","shape":[2],"data":["a|b",""]},)"
      R"({"name":"X","datatype":"FP64","shape":[2,2],"data":[[1.5,null],[-2e3,0]]}]})",
      R"({"inputs":[{"name":"tags","datatype":"INT64","shape":[1,1],"data":[7]},)"
      R"({"name":"x","datatype":"BOOL","shape":[1,2],"data":[true,false]}],)"
      R"("outputs":[{"name":"class","parameters":{"binary_data":true}},{"name":"output"}]})",
      R"({"parameters":{"binary_data_output":true},"inputs":[)"
      R"({"name":"tags","datatype":"BYTES","shape":[1,2],"parameters":{"binary_data_size":12}},)"
      R"({"name":"x","datatype":"FP16","shape":[1,2],"parameters":{"binary_data_size":4}}]})"
      "\n\1\0\0\0"
      "7\3\0\0\0"
      "9:2\0\x3c\0\x40"s};
}

}  // namespace gradwire
