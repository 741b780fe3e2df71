#include "tests/simulation/supervisor.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "common/base/outcome.h"
#include "tests/simulation/pserver.h"

namespace gradwire::simulation {
namespace {

class Supervisor {
 public:
  Supervisor(World& world, const NewTrainer& new_trainer, bool restarts)
      : world_(world),
        timeline_(world.timeline),
        new_trainer_(new_trainer),
        restarts_(restarts),
        trainers_(world.trainers) {}

  Result Run(int pservers, absl::Duration patience, const std::vector<Trouble>& troubles) {
    const absl::Time start = timeline_.now();
    for (int i = 0; i < pservers; ++i) world_.endpoints.push_back(absl::StrCat("host:", i));
    world_.pservers.resize(pservers);
    for (int i = 0; i < pservers; ++i) StartPserver(i);
    for (uint32_t i = 0; i < world_.trainers; ++i) StartTrainer(i);
    for (const Trouble& trouble : troubles)
      timeline_.At(start + trouble.at, [&] { Inflict(trouble); });
    Watch();
    while (timeline_.now() < start + patience && timeline_.RunNext()) continue;

    result_.deviation = world_.deviation;
    result_.hangs =
        std::any_of(all_.begin(), all_.end(), [](auto& p) { return p->alive() && !p->frozen(); });
    for (const Pserver* pserver : world_.pservers) result_.pservers.push_back(pserver->outcome);
    for (const auto& role : trainers_) result_.trainers.push_back(role.back()->outcome);
    for (const auto& process : all_) process->Unwind();
    // What is left to do refers to the processes.
    timeline_.Clear();
    return result_;
  }

 private:
  template <typename T>
  T* Start(std::unique_ptr<T> process) {
    T* started = process.get();
    all_.push_back(std::move(process));
    timeline_.At(timeline_.now() + absl::Milliseconds(timeline_.Below(200)),
                 [started] { started->Boot(); });
    return started;
  }
  void StartPserver(uint32_t index) {
    world_.pservers[index] = Start(std::make_unique<Pserver>(world_, index));
  }
  void StartTrainer(uint32_t index) { trainers_[index].push_back(Start(new_trainer_(index))); }

  void Inflict(const Trouble& trouble) {
    Process* victim =
        trouble.pserver
            ? static_cast<Process*>(world_.pservers[trouble.index % world_.pservers.size()])
            : trainers_[trouble.index].back();
    const absl::Time end = timeline_.now() + trouble.length;
    world_.Trace(trouble.pserver ? "pserver" : "trainer", trouble.index,
                 absl::StrCat("trouble ", trouble.kind, " with ", trouble.other, " for ",
                              absl::FormatDuration(trouble.length)));
    switch (trouble.kind) {
      case Trouble::kKill:
        return victim->Kill();
      case Trouble::kKillWhileWriting:
        return victim->disk.DieAfter(timeline_.Below(12), [victim] { victim->Kill(); });
      case Trouble::kFreeze:
        victim->Freeze();
        if (restarts_ && !trouble.pserver && victim->frozen() && timeline_.Chance(0.7))
          StartTrainer(trouble.index);
        return timeline_.At(end, [victim] { victim->Wake(); });
      case Trouble::kPartition:
        world_.cuts[{trouble.index, trouble.other}] = end;
        return;
      case Trouble::kPowerCut:
        for (const auto& process : all_) process->Kill();
        return world_.volume.Lose(timeline_, nullptr);
      case Trouble::kPserversApart:
        world_.pservers_cut = end;
        return;
      case Trouble::kDamage:
        return DamageNewestCheckpoint();
      case Trouble::kTerminate:
        return victim->Terminate();
    }
  }

  void DamageNewestCheckpoint() {
    FakeDisk disk(world_.volume);
    const CheckpointFolder folder(disk, kFolder);
    const std::vector<CheckpointName> names = *folder.Published();
    if (names.size() < 2 || std::exchange(world_.has_damage, true)) return;
    std::vector<std::string*> files;
    for (const auto& [path, file] : world_.volume.files) {
      if (absl::StartsWith(path, folder.PathOf(names[0])) && !file->bytes.empty())
        files.push_back(&file->bytes);
    }
    std::string& bytes = *files[timeline_.Below(files.size())];
    // The manifest's first line is left alone, since another number there is a newer format.
    bytes[bytes.size() - 1 - timeline_.Below((bytes.size() + 1) / 2)] ^= 1 << timeline_.Below(8);
  }

  static bool HasSucceeded(const Process* process) {
    return process->outcome &&
           (process->outcome->ok() || OutcomeOf(*process->outcome) == Outcome::kJobAlreadyFinished);
  }

  void WatchTrainer(uint32_t index, bool restarts) {
    std::vector<Trainer*>& role = trainers_[index];
    for (Trainer* older : role)
      older->superseded |=
          older->frozen() && older->started() && role.back() != older && role.back()->started();
    for (Trainer* trainer : std::vector(role)) {
      if (!trainer->outcome || !seen_.insert(trainer).second || HasSucceeded(trainer)) continue;
      const bool rejoins = OutcomeOf(*trainer->outcome) == Outcome::kViewEnded;
      ++(rejoins ? result_.rejoins : result_.failures);
      if (rejoins) StartTrainer(index);
    }
    if (restarts && std::none_of(role.begin(), role.end(), [](Trainer* t) { return t->alive(); }))
      StartTrainer(index);
  }

  void Watch() {
    const bool restarts =
        restarts_ && std::none_of(trainers_[0].begin(), trainers_[0].end(), HasSucceeded);
    for (uint32_t i = 0; i < world_.trainers; ++i) WatchTrainer(i, restarts);
    for (size_t i = 0; i < world_.pservers.size(); ++i) {
      const Pserver* pserver = world_.pservers[i];
      result_.failures +=
          pserver->outcome && !pserver->outcome->ok() && seen_.insert(pserver).second;
      if (restarts && !pserver->alive()) StartPserver(i);
    }
    if (std::any_of(all_.begin(), all_.end(), [](auto& p) { return p->alive(); })) {
      timeline_.At(timeline_.now() + absl::Milliseconds(timeline_.Below(200)), [this] { Watch(); });
    }
  }

  World& world_;
  Timeline& timeline_;
  const NewTrainer& new_trainer_;
  const bool restarts_;
  std::vector<std::unique_ptr<Process>> all_;
  // By id, every process that has had it.
  std::vector<std::vector<Trainer*>> trainers_;
  std::set<const Process*> seen_;
  Result result_;
};

}  // namespace

Result RunJob(World& world, int pservers, const NewTrainer& new_trainer, absl::Duration patience,
              const Troubles& troubles) {
  return Supervisor(world, new_trainer, troubles.restarts).Run(pservers, patience, troubles.list);
}

}  // namespace gradwire::simulation
