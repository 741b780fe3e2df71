#include "tests/simulation/supervisor.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "common/base/outcome.h"
#include "tests/simulation/operator.h"
#include "tests/simulation/pserver.h"

namespace gradwire::simulation {
namespace {

class Supervisor {
 public:
  Supervisor(World& world, const NewTrainer& new_trainer, bool restarts)
      : world_(world), timeline_(world.timeline), new_trainer_(new_trainer), restarts_(restarts) {}

  Result Run(int pservers, absl::Duration patience, const std::vector<Trouble>& troubles) {
    const absl::Time start = timeline_.now();
    for (int i = 0; i < pservers; ++i) world_.endpoints.push_back(AddressOf(i));
    roster_ = world_.NewestRoster();
    for (int i = 0; i < pservers; ++i) StartPserver(i);
    for (uint32_t i = 0; i < world_.trainers; ++i) StartTrainer(i);
    for (const Trouble& trouble : troubles)
      timeline_.At(start + trouble.at, [&] { Inflict(trouble); });
    Watch();
    while (timeline_.now() < start + patience && timeline_.RunNext()) continue;

    result_.deviation = world_.deviation;
    result_.hangs =
        std::any_of(all_.begin(), all_.end(), [](auto& p) { return p->alive() && !p->frozen(); });
    for (const auto& [id, pserver] : world_.pservers) result_.pservers.push_back(pserver->outcome);
    for (const auto& [id, role] : trainers_) result_.trainers.push_back(role.back()->outcome);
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
  // Once pserver 0 has gone, a new trainer's flags name the pservers that last had a step.
  Trainer* StartTrainer(uint32_t index) {
    Trainer* trainer = trainers_[index].emplace_back(Start(new_trainer_(index)));
    const wire::Layout& layout =
        roster_.has_handover() ? roster_.handover().source() : roster_.layout();
    if (PositionOf(layout, 0) != 0) trainer->cluster.endpoints = EndpointsOf(layout);
    return trainer;
  }

  void Move(uint32_t ids) {
    if (mover_ != nullptr) mover_->Kill();
    wire::Resize request;
    for (uint32_t id = 0; ids >> id != 0; ++id) {
      if ((ids >> id & 1) == 0) continue;
      wire::Layout::Pserver& pserver = *request.add_pservers();
      pserver.set_id(id);
      pserver.set_endpoint(AddressOf(id));
      if (!IsNeeded(id) && !(world_.pservers.contains(id) && world_.pservers[id]->alive())) {
        world_.rosters.erase(id);
        StartPserver(id);
      }
    }
    mover_ = Start(std::make_unique<Operator>(world_, request));
  }

  void Resize(const Trouble& trouble, Process* victim) {
    if (trouble.kind == Trouble::kJoin) {
      StartTrainer(trainers_.rbegin()->first + 1);
    } else if (trouble.kind == Trouble::kMove) {
      Move(trouble.other);
    } else if (trouble.kind == Trouble::kShrink) {
      wire::Resize request;
      request.set_trainers(trouble.other + 1);
      Start(std::make_unique<Operator>(world_, request));
    } else if (trouble.kind == Trouble::kLose) {
      victim->Kill();
      lost_.emplace(TrainerAt(trouble.index), nullptr);
    }
  }

  // A trouble's index counts those that the job has at the time.
  uint32_t TrainerAt(uint32_t index) const {
    return roster_.trainers(index % roster_.trainers_size());
  }
  uint32_t PserverAt(uint32_t index) const {
    return std::next(world_.pservers.begin(), index % world_.pservers.size())->first;
  }

  bool IsNeeded(uint32_t pserver) const {
    return PositionOf(roster_.layout(), pserver) ||
           PositionOf(roster_.handover().source(), pserver);
  }

  void Inflict(const Trouble& trouble) {
    ReadRoster();
    const uint32_t index = trouble.pserver ? PserverAt(trouble.index) : TrainerAt(trouble.index);
    Process* victim =
        trouble.pserver ? static_cast<Process*>(world_.pservers[index]) : trainers_[index].back();
    const absl::Time end = timeline_.now() + trouble.length;
    world_.Trace(trouble.pserver ? "pserver" : "trainer", index,
                 absl::StrCat("trouble ", trouble.kind, " with ", trouble.other, " for ",
                              absl::FormatDuration(trouble.length)));
    if (trouble.kind >= Trouble::kJoin)
      return world_.has_finished ? void() : Resize(trouble, victim);
    switch (trouble.kind) {
      case Trouble::kKill:
        return victim->Kill();
      case Trouble::kKillWhileWriting:
        return victim->disk.DieAfter(timeline_.Below(12), [victim] { victim->Kill(); });
      case Trouble::kKillWhileMoving:
        world_.pservers[index]->dies_while_moving = true;
        return;
      case Trouble::kFreeze:
        victim->Freeze();
        if (restarts_ && !trouble.pserver && victim->frozen() && timeline_.Chance(0.7))
          StartTrainer(index);
        return timeline_.At(end, [victim] { victim->Wake(); });
      case Trouble::kPartition:
        world_.cuts[{index, PserverAt(trouble.other)}] = end;
        return;
      case Trouble::kPowerCut:
        for (const auto& process : all_) process->Kill();
        return world_.volume.Lose(timeline_, nullptr);
      case Trouble::kPserversApart:
        world_.pservers_cut = end;
        return;
      case Trouble::kDamage:
        return DamageNewestCheckpoint();
      default:
        return victim->Terminate();
    }
  }

  void DamageNewestCheckpoint() {
    FakeDisk disk(world_.volume);
    const CheckpointFolder folder(disk, kFolder);
    const std::vector<CheckpointName> names = *folder.Published();
    if (names.size() < 2 || world_.has_damage) return;
    std::vector<std::string> originals;
    for (const auto& [path, file] : world_.volume.files) {
      if (absl::StartsWith(path, folder.PathOf(names[0])) && !file->bytes.empty())
        originals.push_back(OriginalOf(path));
    }
    // Nothing is left to go back to if the base of every checkpoint is damaged.
    std::set<std::string> bases;
    for (const CheckpointName name : names) {
      const std::vector<CheckpointName> ancestors = *folder.Within(name);
      bases.insert(folder.PathOf(ancestors.empty() ? name : ancestors.back()));
    }
    const std::string& original = originals[timeline_.Below(originals.size())];
    if (bases.size() == 1 && absl::StartsWith(original, *bases.begin())) return;
    world_.has_damage = true;
    const uint64_t place = timeline_.Below(1 << 30), bit = timeline_.Below(8);
    for (const auto& [path, file] : world_.volume.files) {
      if (OriginalOf(path) != original || file->bytes.empty()) continue;
      // The manifest's first line is left alone, since another number there is a newer format.
      file->bytes.rbegin()[place % ((file->bytes.size() + 1) / 2)] ^= 1 << bit;
    }
  }

  // The path of the file that a checkpoint's file is a link to, or else its own.
  static std::string OriginalOf(const std::string& path) {
    const size_t link = path.rfind("/step-"), dot = path.find('.', link);
    if (link == path.find('/') || link == std::string::npos) return path;
    return absl::StrCat(kFolder, path.substr(link, dot - link), "/", path.substr(dot + 1));
  }

  static bool HasSucceeded(const absl::Status& status) {
    return status.ok() || OutcomeOf(status) == Outcome::kJobAlreadyFinished ||
           OutcomeOf(status) == Outcome::kLeft;
  }

  void ReadRoster() {
    const wire::Roster old = std::exchange(roster_, world_.NewestRoster());
    if (!IsNewer(roster_, old)) return;
    result_.trainer_changes += !std::ranges::equal(old.trainers(), roster_.trainers());
    result_.moves += !SamePservers(old.layout().pservers(), roster_.layout().pservers());
    result_.setbacks += !roster_.setback().empty();
  }

  void WatchTrainer(uint32_t index, bool restarts) {
    std::vector<Trainer*>& role = trainers_[index];
    for (Trainer* older : role)
      older->superseded |=
          older->frozen() && older->started() && role.back() != older && role.back()->started();
    for (Trainer* trainer : std::vector(role)) {
      if (!trainer->outcome || !seen_.insert(trainer).second || HasSucceeded(*trainer->outcome))
        continue;
      const bool rejoins = OutcomeOf(*trainer->outcome) == Outcome::kViewEnded;
      ++(rejoins ? result_.rejoins : result_.failures);
      if (rejoins) StartTrainer(index)->cluster = trainer->cluster;
    }
    const std::optional<uint32_t> rank = RankOf(roster_, index);
    const bool is_needed = rank && (*rank == 0 || !lost_.contains(index));
    if (restarts && rank && !is_needed && !(lost_[index] && lost_[index]->alive())) {
      wire::Resize request;
      request.add_lost(index);
      lost_[index] = Start(std::make_unique<Operator>(world_, request));
    }
    if (restarts && is_needed &&
        std::none_of(role.begin(), role.end(), [](Trainer* t) { return t->alive(); }))
      StartTrainer(index);
  }

  void Watch() {
    ReadRoster();
    const bool restarts = restarts_ && !world_.has_finished;
    for (const auto& [id, role] : trainers_) WatchTrainer(id, restarts);
    for (const auto& [id, pserver] : world_.pservers) {
      result_.failures +=
          pserver->outcome && !pserver->outcome->ok() && seen_.insert(pserver).second;
      if (!restarts || pserver->alive() || !IsNeeded(id)) continue;
      if (roster_.epoch() > 0) world_.rosters[id] = roster_;
      // One that is started by hand has no file, and hears of the roster from the trainers.
      if (PositionOf(roster_.layout(), id) > 0 && !roster_.has_handover() &&
          world_.rosters.contains(0) && !IsNewer(roster_, world_.rosters[0]) &&
          PositionOf(roster_.layout(), 0) == 0 && timeline_.Chance(0.5)) {
        world_.rosters.erase(id);
      }
      StartPserver(id);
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
  std::map<uint32_t, std::vector<Trainer*>> trainers_;
  wire::Roster roster_;
  // The trainers that are not started again, and who tells the job of each.
  std::map<uint32_t, Operator*> lost_;
  Operator* mover_ = nullptr;
  std::set<const Process*> seen_;
  Result result_;
};

}  // namespace

Result RunJob(World& world, int pservers, const NewTrainer& new_trainer, absl::Duration patience,
              const Troubles& troubles) {
  return Supervisor(world, new_trainer, troubles.restarts).Run(pservers, patience, troubles.list);
}

}  // namespace gradwire::simulation
