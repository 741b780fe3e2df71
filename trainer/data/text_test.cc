#include <random>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "common/base/file.h"
#include "common/base/testing.h"
#include "trainer/data/dataset.h"

namespace gradwire {
namespace {

using testing::ElementsAre;
// Each row's inputs, then its label.
using Table = std::vector<std::vector<double>>;

std::string Write(const std::string& name, const std::string& bytes) {
  EXPECT_OK(WriteAll(Must(CreateFile(TempPath(name))).get(), bytes, name));
  return TempPath(name);
}

absl::StatusOr<Source> Open(const std::string& path, const SampleSpec& spec, DataOptions options) {
  GW_ASSIGN_OR_RETURN(const Dataset dataset,
                      Dataset::Open(path, Split::kTrain, std::move(options)));
  Reading reading;
  return dataset.Bind(spec, reading);
}

absl::StatusOr<std::vector<double>> ReadRow(const DataSource& data, const SampleSpec& spec,
                                            int64_t row) {
  std::vector<float> floats(spec.inputs[0].size());
  std::vector<int64_t> ids(floats.size());
  int64_t label = 0;
  void* input = spec.inputs[0].ids ? static_cast<void*>(ids.data()) : floats.data();
  GW_RETURN_IF_ERROR(SampleWriter(spec, {input}, &label, {}).Read(data, row, 0));
  std::vector<double> values(floats.begin(), floats.end());
  if (spec.inputs[0].ids) values.assign(ids.begin(), ids.end());
  values.push_back(label);
  return values;
}

absl::StatusOr<Table> ReadAll(const std::string& path, const SampleSpec& spec,
                              DataOptions options = {}) {
  GW_ASSIGN_OR_RETURN(const Source data, Open(path, spec, std::move(options)));
  Table table(data->size());
  for (int64_t row = 0; row < data->size(); ++row) {
    GW_ASSIGN_OR_RETURN(table[row], ReadRow(*data, spec, row));
  }
  return table;
}

SampleSpec Features(int64_t count) { return {.inputs = {{"x", {count}}}, .outputs = 10}; }

absl::StatusOr<Table> Parse(const std::string& text, DataOptions options = {}) {
  if (options.label_column.empty() && !absl::StrContains(text, "label"))
    options.label_column = {"-1"};
  return ReadAll(Write("t.csv", text), Features(2), std::move(options));
}

// The table as some program or person might save it.
std::string Disguise(const Table& table, std::mt19937& random) {
  const auto one_of = [&](std::vector<std::string> choices) {
    return choices[random() % choices.size()];
  };
  const auto sometimes = [&] { return random() % 3 == 0; };
  const std::string delimiter = one_of({",", ";", "\t", "|", " ", ", "});
  const std::string end = one_of({"\n", "\r\n", "\r"}), quote = one_of({"", "", "\""});
  const bool header = sometimes(), index = header && delimiter != " " && sometimes();
  const bool label_first = header && sometimes(), trailing = sometimes();
  const bool decimal_comma = delimiter == ";" && sometimes();
  std::string text = sometimes() ? "\xef\xbb\xbf" : "";
  if (sometimes()) text += one_of({"Measurements", "sep=;", "# from the second run"}) + end + end;
  const auto add = [&](std::vector<std::string> fields, const std::string& row_name) {
    if (label_first) std::rotate(fields.begin(), fields.end() - 1, fields.end());
    if (index) fields.insert(fields.begin(), row_name);
    for (size_t i = 0; i < fields.size(); ++i)
      absl::StrAppend(&text, i ? delimiter : "", quote, fields[i], quote);
    text += (trailing ? delimiter : "") + end;
    if (random() % 8 == 0) text += one_of({"", "  ", delimiter + delimiter}) + end;
  };
  std::vector<std::string> fields(table[0].size(), "Label");
  for (size_t i = 0; i + 1 < fields.size(); ++i) fields[i] = absl::StrCat("x", i);
  if (header) add(fields, "");
  for (size_t row = 0; row < table.size(); ++row) {
    for (size_t i = 0; i < fields.size(); ++i) {
      fields[i] = sometimes() ? absl::StrFormat("%+.9e", table[row][i])
                              : absl::StrFormat("%.4f", table[row][i]);
      if (decimal_comma) absl::StrReplaceAll({{".", ","}}, &fields[i]);
    }
    add(fields, absl::StrCat(row));
  }
  if (sometimes()) text.resize(text.size() - end.size());
  return text;
}

TEST(TableTest, AnyDisguiseGivesTheSameRows) {
  for (uint32_t seed = 0; seed < 1000 && !HasFailure(); ++seed) {
    std::mt19937 random(seed);
    Table table(1 + random() % 20, std::vector<double>(2 + random() % 6));
    for (std::vector<double>& row : table) {
      for (double& value : row) value = (int(random() % 4001) - 2000) / 8.0 + 0.0625;
      row.back() = random() % 10;
    }
    const std::string text = Disguise(table, random);
    DataOptions options;
    if (seed % 2) options.shuffle_window = 1 + random() % 5;
    const auto read = ReadAll(Write("t.csv", text), Features(table[0].size() - 1), options);
    EXPECT_EQ(read.value_or(Table()), table) << "seed " << seed << ": " << read.status() << "\n"
                                             << text;
  }
}

TEST(TableTest, NamesTheFileTheLineAndTheCause) {
  EXPECT_ERROR(Parse("a,b,c\n1,2,3\n\n4,oops,6\n"),
               "t.csv:4: column 2 ('b'): 'oops' is not a number");
  EXPECT_ERROR(Parse("1,oops,3\r\n4,5,6\r\n"), "t.csv:1: column 2: 'oops'");
  EXPECT_ERROR(Parse("1,2,3\r\n4,,6\r\n"), "t.csv:2: column 2: it is empty");
  EXPECT_ERROR(Parse("1,2,3\n4,nan,6\n"), "t.csv:2: column 2: nan is not a finite");
  EXPECT_ERROR(Parse("1,2,3\n4,1e39,6\n"), "is not a finite float32");
  EXPECT_ERROR(Parse("1,2,3\n4,5,6\n7,8"), "t.csv:3: it has 2 fields, but other rows have 3");
  EXPECT_ERROR(Parse("1,2,3\n4,5,10\n"), "t.csv:2: column 3: label 10 is out of range");
  EXPECT_ERROR(Parse("1,2,3,4\n"), "it has 4 columns, but the model takes 2 values and 1 label");
  EXPECT_ERROR(Parse("a,b,c,d\n1,2,3\n"), "t.csv:1: the header has 4 names");
  EXPECT_ERROR(Parse("label,a,\n1,2,3\n"), "t.csv:1: the header has 2 names");
  EXPECT_ERROR(Parse("a,b,c\n#N/A,#N/A,#N/A\n1,2,3\n"), "t.csv:2: column 1 ('a'): '#N/A'");
  EXPECT_ERROR(Parse("a,b,c\noops\n1,2,3\n"), "t.csv:2: it has 1 field");
  EXPECT_ERROR(Parse("a,b,label\n1,2,\n"), "t.csv:2: column 3 ('label'): it is empty");
  EXPECT_ERROR(Parse("1,234;5;6\n"), "may mark decimals or thousands");
  EXPECT_ERROR(Parse("980;5;6\n1.234;5;6\n"), "t.csv:2: the point in '1.234' may mark");
  EXPECT_OK(Parse("980;5;6\n1.234;0.5;6\n"));
  EXPECT_EQ(Must(Parse("9;5;6\n1.125;5;6\n", {.decimal = "."})), Table({{9, 5, 6}, {1.125, 5, 6}}));
  EXPECT_EQ(Must(Parse("1,125;5;6\n", {.decimal = ","})), Table({{1.125, 5, 6}}));
  EXPECT_ERROR(Parse("0,1,2\n4,5,6\n"), "say --header or --noheader");
  EXPECT_ERROR(Parse("a,b,c\n"), "no row of numbers");
  EXPECT_ERROR(Parse("\n\n"), "it is empty");
  EXPECT_ERROR(Parse(std::string("\xff\xfe"
                                 "1\0",
                                 4)),
               "UTF-16");
  EXPECT_ERROR(Parse("a,b,c\n1,2,3\n", {.label_column = {"d"}}), "which are a, b, c, or 0 to 2");
}

TEST(TableTest, FlagsSettleTheLabelAndTheHeader) {
  for (const char* label : {"b", "1", "-2"}) {
    EXPECT_EQ(Must(Parse("a,b,c\n1,2,3\n", {.label_column = {label}})), Table({{1, 3, 2}}));
  }
  EXPECT_EQ(Must(Parse("id,a,b,c,note\nr1,1,2,3,\"fine, thanks\"\n",
                       {.label_column = {"c"}, .ignore_columns = {"id", "-1"}})),
            Table({{1, 2, 3}}));
  EXPECT_EQ(Must(Parse("0,1,2\n4,5,6\n", {.header = true})), Table({{4, 5, 6}}));
  EXPECT_EQ(Must(Parse("0,1,2\nTrue,false,6\n", {.header = false})), Table({{0, 1, 2}, {1, 0, 6}}));
}

TEST(TableTest, FindsTheLabelUnderATitleAndAmongNumberedNames) {
  EXPECT_EQ(Must(Parse("By Bob, lab A, final\nlabel,a,b\n1,2,3\n")), Table({{2, 3, 1}}));
  EXPECT_EQ(Must(Parse("label,400,410\n1,2,3\n")), Table({{2, 3, 1}}));
}

TEST(TableTest, AnInputsColumnsGoByTheirNumbers) {
  EXPECT_EQ(Must(Parse("x_10,x_2,label\n1,2,3\n")), Table({{2, 1, 3}}));
}

TEST(TableTest, PredictionDropsOnlyAColumnThatItKnowsForTheLabel) {
  SampleSpec spec = Features(2);
  spec.labelled = false;
  EXPECT_EQ(Must(ReadAll(Write("t.csv", "a,b,label\n1,2,\n"), spec)), Table({{1, 2, 0}}));
  EXPECT_ERROR(ReadAll(Write("t.csv", "id,a,b\n7,1,2\n"), spec), "say which with --ignore_columns");
  EXPECT_ERROR(ReadAll(Write("t.csv", "7,1,0.5\n8,1,2.5\n"), spec), "column 3 should be the label");
  EXPECT_ERROR(ReadAll(Write("t.csv", "a,label\n7,1\n"), spec), "beside the label in column 2");
}

TEST(TableTest, NoRowPassesForATitleOrAHeader) {
  EXPECT_ERROR(Parse("a,b,c\n0,None,1\n1,2,3\n"), "t.csv:2: column 2 ('b'): 'None'");
  EXPECT_ERROR(Parse("#N/A,#N/A,#N/A\n1,2,3\n"), "t.csv:1: column 1: '#N/A'");
  EXPECT_ERROR(Parse("0,oops,1\n1,2,3\n"), "t.csv:1: column 2: 'oops'");
  EXPECT_ERROR(Parse("oops,,3\n1,2,3\n"), "t.csv:1: column 1: 'oops'");
  EXPECT_ERROR(Parse("a,b,c\nkg,cm,years\n1,2,3\n"), "t.csv:2: both this line and one above it");
  const DataOptions named{.ignore_columns = {"0"}};
  EXPECT_ERROR(Parse("r1,,,\nr2,1,2,3\n", named), "t.csv:1: column 2: it is empty");
  EXPECT_EQ(Must(Parse("store,a,b,c\nTarget,1,2,3\nAldi,4,5,6\n", named)),
            Table({{1, 2, 3}, {4, 5, 6}}));
}

TEST(TableTest, AnIgnoredColumnMayHoldAnyText) {
  const Table expected = {{1, 2, 3}, {4, 5, 6}};
  for (const std::string note :
       {"3|17|42", "a;b;3", "\"one\r\n\ntwo, \"\"3\"\"\"", "5\" disk", ""}) {
    const std::string text = absl::StrCat("a,b,label,note\n1,2,3,", note, "\n4,5,6,", note, "\n");
    EXPECT_EQ(Parse(text, {.ignore_columns = {"note"}}).value_or(Table()), expected) << note;
  }
  const DataOptions options{.label_column = {"2"}, .ignore_columns = {"3"}};
  EXPECT_ERROR(Parse("1,2,3,\"a\nb\"\n4,x,6,c\n", options), "t.csv:3: column 2");
  EXPECT_ERROR(Parse("1,2,3,\"a\n4,5,6,\"b\"\n", options), "t.csv:1: it has a quoted field");
  EXPECT_EQ(Must(Parse("1:2:3\n4:5:6\n", {.separator = ":"})), expected);
}

TEST(TableTest, TheLastColumnIsTheLabelOnlyIfNoOtherCouldBe) {
  SampleSpec spec = Features(2);
  const auto read = [&](const char* text) { return ReadAll(Write("t.csv", text), spec); };
  EXPECT_EQ(Must(read("0.5,1,3\n2,2,4\n")), Table({{0.5, 1, 3}, {2, 2, 4}}));
  EXPECT_ERROR(read("3,0.5,0\n4,0.5,1\n"), "the label may be the last column or column 1");
  EXPECT_ERROR(read("0.5,3,0\n0.5,4,0\n"), "or column 2");
  EXPECT_ERROR(read("a,x,y\n0,0.5,1\n1,0.5,0\n"), "or column 1 ('a')");
  spec.outputs = 2;
  EXPECT_ERROR(read("-1,0.5,0\n1,0.5,1\n"), "or column 1");
  EXPECT_ERROR(read("age,survived,sex\n31,0,1\n40,1,0\n52,1,1\n"), "or column 2 ('survived')");
  EXPECT_ERROR(read("a,target,label\n31,0,1\n"), "both column 2 ('target') and column 3");
  spec.label = SampleSpec::kNumbers;
  spec.outputs = 1;
  EXPECT_ERROR(read("price,rooms,class\n1.5,2,3\n"), "may be the label; say which");
  spec.inputs[0].shape = {3};
  EXPECT_ERROR(read("1999,0.5,0.1,0.2\n2004,0.3,0.4,0.6\n"), "or column 1");
}

TEST(TableTest, AGlobIsReadInNaturalOrderAndByName) {
  Write("day_10.csv", "10,0,1\n");
  Write("day_2.csv", "a,b,label\n2,0,1\n");
  Write("day_3.csv", "B;label;a;more\n0;1;3;9\n");
  Write("day_0.csv", "");
  Write("day_1.csv", "a,b,label\n");
  Write("day_4.csv", "\xef\xbb\xbf\r\n");
  EXPECT_EQ(Must(ReadAll(TempPath("day_*.csv"), Features(2))),
            Table({{2, 0, 1}, {3, 0, 1}, {10, 0, 1}}));
  Write("day_5.csv", "a,c,label\n2,0,1\n");
  EXPECT_ERROR(ReadAll(TempPath("day_*.csv"), Features(2)), "day_5.csv:2: it has no column for b");
  EXPECT_ERROR(ReadAll(TempPath("night_*.csv"), Features(2)), "no file matches");
}

TEST(TableTest, AStreamGivesAnyRowAndParsesNoOther) {
  std::string text;
  for (int row = 0; row < 50'000; ++row)
    absl::StrAppend(&text, row, row == 777 ? ",bad," : ",0.5,", "1\r\n");
  const std::string path = Write("long.csv", text);
  const Source data =
      Must(Open(path, Features(2), {.label_column = {"2"}, .shuffle_window = 3000}));
  for (const int64_t row : {0, 778, 3000, 49'999, 5, 30'000, 9000, 9001}) {
    EXPECT_THAT(Must(ReadRow(*data, Features(2), row)), ElementsAre(row, 0.5, 1));
  }
  EXPECT_ERROR(ReadRow(*data, Features(2), 777), "long.csv:778: column 2");
  ASSERT_OK(WriteFileAtomically(path, {absl::StrReplaceAll(text, {{"\n5,0.5", "\n5,0.7"}})}));
  EXPECT_OK(ReadRow(*data, Features(2), 40'000));
  EXPECT_ERROR(ReadRow(*data, Features(2), 20'000), "has changed since the job began");
}

TEST(WordsTest, EachWordIsTheLabelOfThoseBeforeIt) {
  const std::string path = Write("words.txt", "\xef\xbb\xbfto be  or\r\n\r\nnot to\tbe to");
  const auto vocabulary = Must(Must(Dataset::Open(path, Split::kTrain)).Vocabulary(4));
  EXPECT_THAT(vocabulary, ElementsAre("<unk>", "to", "be", "not"));
  SampleSpec spec{.inputs = {{"words", {2}, true, false, vocabulary}}, .outputs = 4};
  for (const int window : {1, 2, 3, 9}) {
    EXPECT_EQ(Must(ReadAll(path, spec, {.shuffle_window = window})),
              Table({{1, 2, 0}, {2, 0, 3}, {0, 3, 1}, {3, 1, 2}, {1, 2, 1}}));
  }
  EXPECT_ERROR(ReadAll(Write("short.txt", "to be"), spec), "needs at least 3 words");
  spec.labelled = false;
  EXPECT_EQ(Must(ReadAll(TempPath("short.txt"), spec)), Table({{1, 2, 0}}));
}

}  // namespace
}  // namespace gradwire
