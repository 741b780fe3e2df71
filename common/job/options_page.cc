#include "common/job/options_page.h"

#include <regex>

#include "common/job/job_spec.h"

namespace gradwire {
namespace {

constexpr char kIntroduction[] = R"(# Job options

`gradwire-trainer`, `gradwire launch`, `run`, `manifest`, `compare` and `plan` take these options as flags, except that
`compare` has none for recovery. A script gets the options marked *scripts* in any of three ways:

```text
gradwire launch --pservers=2 --table_memory=8GB -- python script.py
GRADWIRE_TABLE_MEMORY=8GB python script.py
gradwire.Client(tensors, optimizer, table_memory="8GB")
```

A flag or a keyword beats its variable. [`DistributedOptimizer`](pytorch.md) takes the same keywords as
[`Client`](client.md), and the C++ client has `ClientOptions::others`. Give `--checkpoint_dir` to the launcher, since the
pservers need it too. The options marked *eval* are also flags of `gradwire eval` and `gradwire predict`.

The last column says who must have the same value. A difference is refused, and the error names the option.

| Same for | Meaning |
|---|---|
| trainers | All trainers of a job |
| result | Those, and a job that finds its last step's checkpoint already there |
| resuming | Those, and any job that resumes from the checkpoint |
| continuing | Those, and a job that has the checkpoint as its `--continue_from` |

`--model` and `--data` are compared by what they hold, and so are the options that shape them. A job that resumes or
continues needs a model of the same structure. A script's checkpoints hold none of its options, so only its trainers must agree.
)";

// Puts the flags that a text mentions in code font.
std::string MarkFlags(const std::string& text) {
  return std::regex_replace(text, std::regex(R"(--\w+)"), "`$&`");
}

std::string RowOf(const OptionSpec& spec) {
  constexpr const char* kAgreements[] = {"", "trainers", "result", "resuming", "continuing"};
  const std::string value = spec.if_unset ? absl::StrCat(*spec.if_unset) : spec.text(JobOptions());
  std::vector<std::string> uses;
  if (spec.AppliesTo(option::kInference)) uses.emplace_back("eval");
  if (spec.AppliesTo(option::kScripts))
    uses.emplace_back(spec.AppliesTo(option::kVariable) ? "scripts" : "scripts, as a keyword only");
  if (spec.AppliesTo(option::kVariable)) uses.push_back("`" + spec.variable() + "`");
  return absl::StrCat("| `--", spec.name, "` | ", value.empty() ? "" : "`" + value + "`", " | ",
                      MarkFlags(spec.help), " | ", absl::StrJoin(uses, ", "), " | ",
                      kAgreements[spec.agreement], " |\n");
}

}  // namespace

std::string OptionsPage() {
  std::string page = absl::StrCat("<!-- Written from common/job/job_options.h by `",
                                  kOptionsPageCommand, "`. -->\n\n", kIntroduction);
  std::optional<option::Section> section;
  for (const OptionSpec& spec : OptionSpecs()) {
    if (spec.section != section) {
      section = spec.section;
      absl::StrAppend(
          &page, "\n## ", option::kSectionTitles[spec.section],
          "\n\n| Flag | Default | Meaning | Also | Same for |\n|---|---|---|---|---|\n");
    }
    page += RowOf(spec);
  }
  return page;
}

}  // namespace gradwire
