#include <google/protobuf/stubs/logging.h>

#include "common/base/outcome.h"
#include "common/base/report.h"
#include "common/job/roles.h"
#include "common/plan/limits.h"
#include "common/transport/endpoint.h"
#include "tools/cli/commands.h"
#include "tools/resize/launched_job.h"
#include "tools/resize/resize.h"

namespace gradwire {
namespace {

constexpr char kProgram[] = "gradwire resize";
constexpr char kUsage[] = R"(Usage: gradwire resize --run_dir=FOLDER [--trainers=N] [--pservers=N]
       gradwire resize --endpoints=A,B,C [--trainers=N] [--pservers=N]

Changes a running job's size, and returns when the change has taken effect. With --run_dir, the job's
launcher starts the processes that are needed. With --endpoints you start those, and the first N of
the endpoints become the job's pservers.)";

class ResizeFlags {
 public:
  void AddTo(FlagSet& flags) {
    flags.Add("endpoints", &job_.endpoints,
              "The pservers that are to stay or be added, and then those that are to go. "
              "[$GRADWIRE_ENDPOINTS]");
    flags.Add("run_dir", &run_dir_,
              "That of a `gradwire launch`, which has the endpoints and the token.");
    flags.Add("trainers", &size_.trainers,
              "The number of trainers. Those that are not there go first, and then those that have "
              "joined last.");
    flags.Add("pservers", &size_.pservers, "The number of pservers.");
    flags.Add("lost_trainers", &lost_,
              "The ids of trainers that are dead, and will not be started again.");
    flags.Add("timeout", &timeout_, "How long to wait for the change.");
    AddAccessFlags(flags, access_.options);
  }

  absl::Status Resolve() {
    GW_RETURN_IF_ERROR(CheckTimeoutFlag(timeout_));
    if (!size_.trainers && !size_.pservers && lost_.empty())
      return Invalid("give --trainers or --pservers");
    GW_RETURN_IF_ERROR(CheckRange("trainers", size_.trainers.value_or(1), 1, kMaxTrainers));
    GW_RETURN_IF_ERROR(CheckRange("pservers", size_.pservers.value_or(1), 1, kMaxPservers));
    for (const int64_t id : lost_) {
      GW_RETURN_IF_ERROR(CheckRange("lost_trainers", id, 0, kMaxId - 1));
      size_.lost.push_back(id);
    }
    if (!run_dir_.empty()) launched_.emplace(run_dir_).AwaitStart();
    GW_ASSIGN_OR_RETURN(endpoints_, FindJob(run_dir_, job_, access_.options));
    if (endpoints_.empty()) return Invalid("--endpoints or --run_dir is required");
    if (run_dir_.empty() && size_.pservers > std::ssize(endpoints_)) {
      return Invalid("--pservers=", size_.pservers.value_or(0),
                     " needs as many --endpoints; start the new "
                     "pservers, and list them too");
    }
    GW_ASSIGN_OR_RETURN(access_, Access::Resolve(access_.options));
    return absl::OkStatus();
  }

  absl::Status Run() {
    if (launched_ && (size_.trainers || size_.pservers))
      GW_RETURN_IF_ERROR(AskLauncher(*launched_));
    const absl::StatusOr<wire::Roster> roster = NewResizer().Change(size_, launched_.has_value());
    if (OutcomeOf(roster.status()) == Outcome::kViewEnded) {
      return Refused(roster.status().message(),
                     "; stop the job with SIGTERM, and start it again at the new size");
    }
    GW_RETURN_IF_ERROR(roster.status());
    Print(absl::StrCat("the job has ", Count(roster->layout().pservers_size(), "pserver"), " and ",
                       Count(roster->trainers_size(), "trainer")));
    return absl::OkStatus();
  }

 private:
  Resizer NewResizer() {
    return {endpoints_, access_, timeout_,
            [this] { return launched_ ? launched_->CheckProcesses() : absl::OkStatus(); }};
  }

  // Has the launcher start the processes that are missing, or the whole job anew if it must.
  absl::Status AskLauncher(LaunchedJob& job) {
    GW_RETURN_IF_ERROR(job.Claim());
    // A resize that has just ended may have changed them.
    GW_ASSIGN_OR_RETURN(endpoints_, job.files().Read(access_.options));
    const absl::Status possible = NewResizer().Check(size_);
    const bool restarts = OutcomeOf(possible) == Outcome::kViewEnded;
    if (!restarts) GW_RETURN_IF_ERROR(possible);
    GW_RETURN_IF_ERROR(
        job.Ask({size_.trainers.value_or(0), size_.pservers.value_or(0), restarts}, timeout_));
    GW_ASSIGN_OR_RETURN(endpoints_, job.files().Read(access_.options));
    if (size_.pservers <= std::ssize(endpoints_)) return absl::OkStatus();
    return Refused("the launcher could not start another pserver; its output says why");
  }

  JobPosition job_;
  std::string run_dir_;
  std::optional<LaunchedJob> launched_;
  std::vector<std::string> endpoints_;
  JobSize size_;
  std::vector<int64_t> lost_;
  absl::Duration timeout_ = absl::Minutes(10);
  Access access_;
};

}  // namespace

int ResizeCommand(const std::vector<std::string>& arguments) {
  ResizeFlags own;
  FlagSet flags(kProgram, kUsage);
  own.AddTo(flags);
  if (const auto exit = flags.Parse(arguments, [&] { return own.Resolve(); })) return *exit;
  // An answer that does not parse is ignored.
  google::protobuf::SetLogHandler(nullptr);
  return ReportOutcome(kProgram, own.Run());
}

}  // namespace gradwire
