#include <map>

#include "absl/strings/str_join.h"
#include "common/base/file.h"
#include "common/base/testing.h"
#include "trainer/data/dataset.h"

namespace gradwire {
namespace {

using testing::ElementsAre;

// Each row as "label name=values ...", as a built-in model would read it.
absl::StatusOr<std::vector<std::string>> Read(const std::string& text,
                                              const DataOptions& options = {},
                                              bool labelled = true) {
  const std::string path = TempPath("rows");
  GW_RETURN_IF_ERROR(WriteFileAtomically(path, {text}));
  GW_ASSIGN_OR_RETURN(const Dataset dataset, Dataset::Open(path, Split::kTrain, options));
  GW_ASSIGN_OR_RETURN(const Schema schema, dataset.FindFields());
  const SampleSpec spec{schema.inputs, SampleSpec::kProbabilities, 1, labelled};
  std::vector<std::string> rows;
  Reading reading;
  GW_ASSIGN_OR_RETURN(const Source data, dataset.Bind(spec, reading));
  for (int64_t row = 0; row < data->size(); ++row) {
    std::vector<std::vector<float>> numbers;
    std::vector<void*> inputs;
    inputs.reserve(spec.inputs.size());
    for (const auto& input : spec.inputs)
      inputs.push_back(numbers.emplace_back(input.size()).data());
    std::vector<IdLists> lists(inputs.size());
    float label = 0;
    GW_RETURN_IF_ERROR(
        SampleWriter(spec, inputs, &label, absl::MakeSpan(lists)).Read(*data, row, 0));
    std::string& line = rows.emplace_back(absl::StrCat(label));
    for (size_t i = 0; i < inputs.size(); ++i) {
      const std::string name = " " + spec.inputs[i].name + "=";
      if (!spec.inputs[i].list) line += name + absl::StrJoin(numbers[i], ",");
      for (size_t j = 0; j < lists[i].ids.size(); ++j) {
        absl::StrAppend(&line, name, lists[i].ids[j], "*", lists[i].weights[j]);
      }
    }
  }
  return rows;
}

TEST(RecordsTest, Libsvm) {
  const std::string text =
      "\xef\xbb\xbf# a title\r\n+1 qid:3 7:1\t18446744073709551615:-2.5e-1 # 9:9\r\n\r\n-1\n 0  "
      "0:2 ";
  for (const std::optional<int64_t> window : {std::optional<int64_t>(), {2}}) {
    EXPECT_THAT(
        Must(Read(text, {.shuffle_window = window})),
        ElementsAre("1 features=7*1 features=18446744073709551615*-0.25", "0", "0 features=0*2"));
  }
  EXPECT_THAT(Must(Read("3:1\n7 4:1\n", {}, false)),
              ElementsAre("0 features=3*1", "0 features=4*1"));
  EXPECT_ERROR(Read("1 3:1\n3:1\n"), "rows:2: it has no label");
  EXPECT_THAT(Must(Read("2 3:1\n1 3:1\n")), ElementsAre("1 features=3*1", "0 features=3*1"));
  EXPECT_ERROR(Read("1 3:1\n2 3:1\n0 3:1\n"), "rows:2: label 2 is out of range");
  EXPECT_ERROR(Read("1 3:1\n#N/A 3:1\n"), "rows:2: the label: '#N/A' is not a number");
  EXPECT_ERROR(Read("1 3:715353 4:88211\n"), "say --format=slots or --format=libsvm");
  EXPECT_ERROR(Read("1 3:1\n1 3:1 4\n"), "rows:2: '4' is not id:value");
  EXPECT_ERROR(Read("1 18446744073709551616:1\n"), "from 0 to 2^64 - 1");
  EXPECT_ERROR(Read("1 3:\n"), "rows:1: id 3: '' is not a number");
  EXPECT_ERROR(Read("1 3:1e39\n"), "id 3: 1e+39 is not a finite float32");
  EXPECT_ERROR(Read("1,2,3\n"), "it is CSV with no header");
  EXPECT_ERROR(Read("just words\n"), "neither CSV, libsvm");
  EXPECT_ERROR(Read("1,2,3\n", {.format = "libsvm"}, false), "the label: '1,2,3' is not a number");
  EXPECT_ERROR(Read("1 3:1\n", {.ignore_columns = {"3"}}), "--ignore_columns means nothing");
  EXPECT_ERROR(Read(""), "it is empty");
}

std::string Criteo(const std::map<int, std::string>& given, const char* delimiter = "\t",
                   int count = 40) {
  std::vector<std::string> fields(count);
  for (const auto& [index, text] : given) fields[index] = text;
  return absl::StrJoin(fields, delimiter) + "\n";
}

TEST(RecordsTest, Criteo) {
  const std::map<int, std::string> row = {
      {0, "1"}, {1, "-1"}, {13, "9.0"}, {14, "0"}, {15, "FFFFffffFFFFffff"}, {39, "0a"}};
  const char* expected =
      "1 dense=-0.693147,0,0,0,0,0,0,0,0,0,0,0,2.30259 C1=0*1 C2=18446744073709551615*1 C26=10*1";
  const char* empty = "0 dense=0,0,0,0,0,0,0,0,0,0,0,0,0";
  EXPECT_THAT(Must(Read(Criteo(row) + Criteo({{0, "0"}}))), ElementsAre(expected, empty));
  EXPECT_THAT(
      Must(Read(Criteo({{0, "Label"}, {1, "I1"}}, ",") + Criteo(row, ",", 41) + Criteo({}, ","))),
      ElementsAre(expected));
  EXPECT_THAT(Must(Read(Criteo({}, "\t", 39), {}, false)), ElementsAre(empty));
  EXPECT_THAT(Must(Read(Criteo(row), {.ignore_columns = {"dense", "C2"}})),
              ElementsAre("1 C1=0*1 C26=10*1"));
  EXPECT_ERROR(Read(Criteo(row) + Criteo({{0, "1"}}, "\t", 39)), "rows:2: it has 39 fields");
  EXPECT_ERROR(Read(Criteo({{0, "1"}, {3, "x"}})), "rows:1: column I3: 'x' is not a number");
  EXPECT_ERROR(Read(Criteo({{0, "1"}, {16, "1ffffffffffffffff"}})), "column C3: '1fff");
  EXPECT_ERROR(Read(Criteo({{1, "1"}})), "rows:1: it has no label");
  EXPECT_ERROR(Read(Criteo({{0, "1"}, {2, "7"}}) + Criteo({{0, "1"}, {2, "1.324"}})), "thousands");
  EXPECT_ERROR(Read(Criteo(row) + Criteo({{0, "#N/A"}})), "rows:2: the label: '#N/A' is not");
  EXPECT_ERROR(Read(Criteo(row) + Criteo({{0, "1"}}, "\t", 39), {}, false), "rows:2: it has 39");
  EXPECT_ERROR(Read(Criteo({{0, "17"}}), {}, false), "a field for the label, but '17' is none");
  EXPECT_THAT(Must(Read("# made up\n" + Criteo({{0, "y"}}) + Criteo(row), {.header = true})),
              ElementsAre(expected));
}

TEST(RecordsTest, CriteosHeaderIsBelieved) {
  // C26, C25 and so on down to I1, and then the label.
  std::map<int, std::string> names = {{39, "clicked"}};
  for (int i = 0; i < 39; ++i)
    names[38 - i] = i < 13 ? absl::StrCat("I", i + 1) : absl::StrCat("C", i - 12);
  const std::string header = Criteo(names, ";");
  const std::string row = Criteo({{0, "a"}, {38, "1"}, {39, "1"}}, ";");
  const char* expected = "1 dense=0.693147,0,0,0,0,0,0,0,0,0,0,0,0 C26=10*1";
  EXPECT_THAT(Must(Read("Day 1\n" + header + row + header + row)), ElementsAre(expected, expected));
  EXPECT_ERROR(Read(header.substr(4) + row.substr(2), {}, false), "has no column for C26");
  EXPECT_OK(Read(header.substr(4) + row.substr(2), {.ignore_columns = {"C26"}}));
  EXPECT_ERROR(Read("C25" + header.substr(3) + row), "two columns for 'C25'");
}

TEST(RecordsTest, Slots) {
  EXPECT_THAT(Must(Read("click:1 dense_a:0.5 10:7 2:8 dense_a:2 2:9:0.5 10:\n0 late:-1\n")),
              ElementsAre("1 2=8*1 2=9*0.5 10=7*1 dense_a=0.5,2",
                          "0 dense_a=0,0 late=18446744073709551615*1"));
  EXPECT_THAT(
      Must(Read("y:1 age:3 u:4 note:x\n",
                {.label_column = {"y"}, .ignore_columns = {"note"}, .dense_slots = {"age"}})),
      ElementsAre("1 age=3 u=4*1"));
  EXPECT_THAT(Must(Read("1 3:715353\n", {.format = "slots"})), ElementsAre("1 3=715353*1"));
  EXPECT_ERROR(Read("click:1 u:1\nclick:1 u:0.5\n"), "rows:2: slot 'u': '0.5' is not an id");
  EXPECT_ERROR(Read("1 dense:1 dense:2 u:1\n1 dense:1\n"), "rows:2: slot 'dense' has 1 value, but");
  EXPECT_ERROR(Read("y:1 u:1\n"), "rows:1: it has no label");
  EXPECT_ERROR(Read("1 click:1 u:1\n"), "two labels");
  EXPECT_ERROR(Read("1 83217716654:3\n", {.format = "slots"}), "not id:slot");
  EXPECT_ERROR(Read("1 u:1 v\n"), "'v' is not name:value");
  EXPECT_ERROR(Read("1 u:4#5 u:1\n"), "'4#5' is not an id");
  EXPECT_ERROR(Read("1 user:4\n", {.ignore_columns = {"usr"}}), "the data has no slot usr");
}

}  // namespace
}  // namespace gradwire
