#include "common/job/job_spec.h"

#include <cstdlib>

#include "common/base/file.h"
#include "common/base/testing.h"
#include "common/job/options_page.h"

namespace gradwire {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

// Sets a variable for as long as it lives.
class Variable {
 public:
  Variable(const char* name, const char* value) : name_(name) { setenv(name, value, 1); }
  ~Variable() { unsetenv(name_); }

 private:
  const char* const name_;
};

// Leaves out the empty ones, which compare as missing ones do.
template <typename Settings>
OptionTexts TextsOf(const Settings& settings) {
  OptionTexts texts;
  for (const v1::Setting& setting : settings) {
    if (!setting.value().empty()) texts[setting.name()] = setting.value();
  }
  return texts;
}

TEST(JobSpecTest, TheReferencePageIsCurrent) {
  EXPECT_TRUE(Must(ReadFile(kOptionsPagePath)) == OptionsPage())
      << kOptionsPagePath << " is stale; run `" << kOptionsPageCommand << "`";
}

TEST(JobSpecTest, EachDefaultPassesItsCheckAndReadsBack) {
  const JobOptions defaults;
  EXPECT_OK(CheckJobOptions(defaults, 0));
  for (const OptionSpec& spec : OptionSpecs()) {
    const std::string text = spec.text(defaults);
    if (text.empty()) continue;
    JobOptions options;
    EXPECT_OK(spec.Set(options, text, spec.name));
    EXPECT_EQ(spec.text(options), text);
  }
}

// If a new option fails this, checkpoints from before it would be refused. See option::Agreement.
TEST(JobSpecTest, ADefaultJobStoresWhatReleasedCheckpointsHold) {
  // The trainer settles these two, since their defaults are the model's.
  const OptionTexts settled = {{"optimizer", "sgd"}, {"lr", "0.01"}};
  const v1::Manifest manifest = JobAgreement::Of({}, option::kTraining, settled).manifest;
  const OptionTexts model = {{"--optimizer", "sgd"}};
  const OptionTexts data = {{"--batch_size", "128"}, {"--seed", "0"}, {"--shuffle", "true"}};
  OptionTexts recipe = {
      {"--mode", "sync"},         {"--staleness", "1"},    {"--batch_norm", "global"},
      {"--precision", "float32"}, {"--lr", "0.01"},        {"--lr_schedule", "constant"},
      {"--lr_gamma", "0.1"},      {"--warmup_steps", "0"}, {"--momentum", "0"},
      {"--nesterov", "false"},    {"--weight_decay", "0"}, {"--clip_norm", "0"},
      {"--compression", "none"},  {"--ftrl_l1", "0"},      {"--ftrl_l2", "0"},
      {"--ftrl_beta", "1"}};
  recipe.insert(model.begin(), model.end());
  recipe.insert(data.begin(), data.end());
  EXPECT_EQ(TextsOf(manifest.model()), model);
  EXPECT_EQ(TextsOf(manifest.data()), data);
  EXPECT_EQ(TextsOf(manifest.recipe()), recipe);
}

TEST(JobSpecTest, StoredTextsAreTheEffectiveValues) {
  const JobOptions options{.data = "a.csv",
                           .optimizer = "adam",
                           .weight_decay = 1.2345678e-5f,
                           .lr_milestones = {3, 50},
                           .table_memory = "1GB",
                           .checkpoint_dir = "/mine"};
  const JobAgreement agreement = JobAgreement::Of(options, option::kTraining, {{"data", "9 rows"}});
  OptionTexts recipe = TextsOf(agreement.manifest.recipe()), peers = TextsOf(agreement.settings);
  EXPECT_EQ(recipe["--weight_decay"], "1.2345678e-05");
  EXPECT_EQ(recipe["--lr_milestones"], "3,50");
  EXPECT_EQ(recipe["--data"], "9 rows");
  EXPECT_FALSE(recipe.contains("--table_memory"));
  EXPECT_EQ(peers["--table_memory"], "1GB");
  // Trainers may reach the one folder by different paths.
  EXPECT_EQ(peers["--checkpoint_dir"], "set");
}

TEST(JobSpecTest, AFlagBeatsItsVariable) {
  const Variable mode("GRADWIRE_MODE", "nonsense"), memory("GRADWIRE_TABLE_MEMORY", "2KB"),
      seed("GRADWIRE_SEED", "7");
  JobOptions options;
  FlagSet flags("test", "");
  AddJobFlags(flags, options);
  ASSERT_OK(flags.Read({"--mode=async"}));
  EXPECT_EQ(Must(ReadJobVariables(options, GivenOptions(flags))),
            (OptionTexts{{"table_memory", "2KB"}}));
  EXPECT_EQ(options.mode, "async");
  EXPECT_EQ(options.table_memory, "2KB");
  EXPECT_EQ(options.seed, 0);
}

TEST(JobSpecTest, ErrorsNameTheSourceOfTheValue) {
  JobOptions options;
  EXPECT_ERROR(CheckJobOptions({.mode = ""}, 1), "--mode= is not supported");
  EXPECT_ERROR(CheckJobOptions({.lr_milestones = {4, -1}}, 1),
               "--lr_milestones must be at least 0");
  EXPECT_ERROR(SetScriptOptions(options, {{"block_bytes", "3"}}), "block_bytes must be at least 4");
  EXPECT_ERROR(SetScriptOptions(options, {{"lr", "1"}}), "a client has no option 'lr'");
  const Variable every("GRADWIRE_CHECKPOINT_EVERY", "x");
  EXPECT_ERROR(ReadJobVariables(options),
               "the environment variable GRADWIRE_CHECKPOINT_EVERY needs a whole number, not 'x'");
}

TEST(JobSpecTest, TheHelpHasTheOptionsOfItsUseWithTheirVariables) {
  JobOptions options;
  FlagSet training("test", ""), inference("test", "");
  AddJobFlags(training, options);
  AddJobFlags(inference, options, option::kInference);
  EXPECT_THAT(training.Help(), HasSubstr("[$GRADWIRE_TABLE_MEMORY]"));
  EXPECT_THAT(inference.Help(), HasSubstr("--batch_size"));
  EXPECT_THAT(inference.Help(), Not(HasSubstr("--momentum")));
}

TEST(JobSpecTest, ALocalRunIsNeitherRelaxedNorCompressed) {
  const JobOptions options{
      .mode = "async", .compression = "bf16", .placement = "hash", .table_memory = "2KB"};
  const TranspileOptions local = TranspileOptionsOf(options, 0);
  EXPECT_EQ(local.pservers, 1);
  EXPECT_FALSE(local.relaxed);
  EXPECT_EQ(local.compression.kind, v1::COMPRESSION_NONE);
  EXPECT_EQ(local.table_memory, 2048);
  const TranspileOptions remote = TranspileOptionsOf(options, 3);
  EXPECT_TRUE(remote.relaxed);
  EXPECT_EQ(remote.compression.kind, v1::COMPRESSION_BF16);
  EXPECT_EQ(remote.placement, Placement::kHash);
}

}  // namespace
}  // namespace gradwire
