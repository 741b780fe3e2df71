#include "tests/simulation/scenario.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "common/base/random.h"
#include "common/rows/buckets.h"
#include "tests/simulation/rounding.h"

namespace gradwire::simulation {
namespace {

enum Name : uint64_t {
  kShape,
  kSize,
  kRule,
  kValue,
  kAbsent,
  kWeight,
  kOptimizer,
  kTable,
  kId,
  kRound
};

// One weight, at its tensor's `count`th update.
void Update(const v1::Optimizer& optimizer, int count, float gradient, float& weight, float& first,
            float& second) {
  if (optimizer.has_adam()) {
    const float lr = optimizer.adam().lr() / (1 - std::pow(0.75, count));
    const float root = std::sqrt(1 - std::pow(0.5, count));
    first += 0.25f * (gradient - first);
    second = 0.5f * second + 0.5f * (gradient * gradient);
    weight -= lr * (first / (std::sqrt(second) / root + 1e-8f));
    return;
  }
  const v1::Sgd& sgd = optimizer.sgd();
  gradient += sgd.weight_decay() * weight;
  first = sgd.momentum() * first + gradient;
  weight -= sgd.lr() * (sgd.nesterov() ? gradient + sgd.momentum() * first : first);
}

// The dense tensors have groups 0 and 1, and only tables can have this one.
constexpr uint32_t kRowwiseGroup = 2;

// One row, at its table's `count`th update. Row-wise Adagrad keeps its sum in `first[0]`.
void UpdateRow(const v1::Optimizer& optimizer, int count, std::vector<float> gradient, float scale,
               TableModel::Row& row) {
  const size_t width = gradient.size();
  for (float& value : gradient) value *= scale;
  if (!optimizer.has_rowwise_adagrad()) {
    for (size_t i = 0; i < width; ++i)
      Update(optimizer, count, gradient[i], row.values[i], row.first[i], row.second[i]);
    return;
  }
  const v1::Adagrad& adagrad = optimizer.rowwise_adagrad();
  float squares[16] = {};
  for (size_t i = 0; i < width; ++i) {
    gradient[i] += adagrad.weight_decay() * row.values[i];
    squares[i % 16] += gradient[i] * gradient[i];
  }
  row.first[0] += std::accumulate(squares, squares + 16, 0.0f) / width;
  for (size_t i = 0; i < width; ++i)
    row.values[i] -= adagrad.lr() * (gradient[i] / (std::sqrt(row.first[0]) + adagrad.eps()));
}

}  // namespace

Scenario::Scenario(uint64_t seed, Kind kind)
    : sliced(kind == kSliced), carries_errors(kind == kCarrying), seed_(seed) {
  const bool local = kind == kLocal;
  trainers = local ? 1 : 1 + Draw({kShape, 0}, sliced ? 8 : 4);
  steps = Draw({kShape, 1}, 7) + (kind >= kLong ? 4 : 0);
  // Now and then the model needs several messages.
  const bool large = Draw({kShape, 2}, 40) == 0;
  for (uint64_t i = 0, count = 1 + Draw({kShape, 3}, 5); i < count; ++i) {
    program_.add_parameters()->set_name("t" + std::to_string(i));
    program_.mutable_parameters(i)->add_shape(1 + Draw({kSize, i}, large ? 120'000 : 40));
  }
  AddTables(program_);
  const uint64_t halves = local || sliced ? 0 : Draw({kShape, 8}, 6);
  const uint64_t compression = carries_errors ? 3 + halves % 2 : halves < 3 ? halves : 0;
  plan = Cut({.pservers = local ? 1 : static_cast<int>(1 + Draw({kShape, 4}, 4)),
              .block_bytes = static_cast<int64_t>(4 + Draw({kShape, 5}, 100)) * (large ? 2000 : 1),
              .placement = static_cast<Placement>(Draw({kShape, 6}, 3)),
              .compression = {static_cast<v1::Compression>(compression),
                              (1 + Draw({kShape, 10}, 10)) / 10.0}});
  StartTables();
  RunSequentially();
}

v1::Plan Scenario::Cut(TranspileOptions options) const {
  for (uint32_t i = 0; i < uint32_t(program_.tables_size()); ++i) {
    const TranspileOptions::TableOptimizer rowwise{kRowwiseGroup, 0, 1}, as_tensors{i % 2};
    options.table_optimizers.push_back(Draw({kTable, i, 7}, 3) == 0 ? rowwise : as_tensors);
  }
  v1::Plan cut = *Transpile(program_, options);
  v1::TrainerProgram& trainer = *cut.mutable_trainer();
  for (int i = 0; i < trainer.tensors_size(); ++i) {
    v1::TensorSpec& spec = *trainer.mutable_tensors(i);
    spec.set_group(i % 2);
    if (Draw({kRule, uint64_t(i)}, 3) == 0) spec.set_rule(v1::TensorSpec::RULE_ASSIGN);
  }
  for (v1::PserverProgram& partition : *cut.mutable_pservers())
    *partition.mutable_tensors() = trainer.tensors();
  return cut;
}

v1::Plan Scenario::PlanFor(int partitions, int64_t block_bytes) const {
  return Cut({.pservers = partitions, .block_bytes = block_bytes});
}

std::vector<v1::Block> Scenario::CompressedBlocks(size_t tensor) const {
  std::vector<v1::Block> blocks;
  for (const v1::Block& block : plan.trainer().blocks()) {
    if (block.tensor() == tensor &&
        plan.trainer().tensors(tensor).rule() == v1::TensorSpec::RULE_OPTIMIZE) {
      blocks.push_back(block);
    }
  }
  return blocks;
}

Tensors Scenario::Rounded(Tensors values) const {
  for (size_t t = 0; !carries_errors && t < values.size(); ++t) {
    for (const v1::Block& block : CompressedBlocks(t))
      Compress(plan.pservers(0), {&values[t][block.offset()], block.size()});
  }
  return values;
}

bool Scenario::Rests(uint32_t trainer, uint64_t step) const {
  return trainer > 0 && step <= steps && step + Draw({kShape, 9, trainer}, 12) / 5 > steps;
}

bool Scenario::SkipsTables(uint64_t step) const { return Draw({kRound, 0, step}, 6) == 0; }

bool Scenario::ScriptsTakeCheckpoints() const { return Draw({kRound, 1}, 2) == 0; }

std::vector<Round> Scenario::RoundsOfScript(uint64_t step) const {
  uint32_t working = 0;
  for (uint32_t trainer = 0; trainer < trainers; ++trainer) working += !Rests(trainer, step);
  std::vector<Round> rounds;
  if (Draw({kRound, 2, step}, 4) == 0) rounds.push_back({step, Round::kMeeting});
  if (Draw({kRound, 3, step}, 4) == 0 && working > 1)
    rounds.push_back({step, Round::kDisagreement});
  // A norm is of the whole model, so a step that has one cannot be divided.
  if (Draw({kRound, 4, step}, 2) == 0 && !totals[step].has_gradient_norm()) {
    rounds.insert(rounds.end(), {{step, Round::kFirstHalf}, {step, Round::kSecondHalf}});
  } else {
    rounds.push_back({step});
  }
  return rounds;
}

std::string Scenario::NoteOf(uint32_t trainer, const Round& round) const {
  const uint64_t size = Draw({kRound, 5, round.step, round.kind, trainer}, 6);
  return std::string(size < 4 ? size / 2 * size : 0, 'a' + trainer);
}

void Scenario::AddTables(v1::Program& program) const {
  for (uint64_t i = 0, count = Draw({kTable}, 2) * (1 + Draw({kTable, 9}, 3)); i < count; ++i) {
    v1::Table& table = *program.add_tables();
    table.set_name("table" + std::to_string(i));
    table.set_width(1 + Draw({kTable, i, 0}, 20));
    table.set_constant(0.3f);
    table.set_type(Draw({kTable, i, 8}, 3) == 0 ? "bf16" : "float32");
    v1::TableLimits& limits = *table.mutable_limits();
    limits.set_admit_after(Draw({kTable, i, 1}, 2) * Draw({kTable, i, 2}, 7));
    limits.set_expire_after(Draw({kTable, i, 3}, 2) * Draw({kTable, i, 4}, 5));
    limits.set_max_rows(Draw({kTable, i, 5}, 2) * (256 + Draw({kTable, i, 6}, 2400)));
  }
}

// The ids crowd into a few buckets, so that those fill up.
void Scenario::StartTables() {
  for (uint64_t id = UINT64_MAX - 2000; ids_.size() < 60; ++id) {
    if (BucketOf(id) % 64 == 1) ids_.push_back(id);
  }
  std::sort(ids_.begin(), ids_.end(), InSavedOrder);
  tables.emplace_back();
  for (const v1::TableSpec& spec : plan.trainer().tables()) {
    OwnedRows& rows = starting_rows.emplace_back(OwnedRows{uint32_t(starting_rows.size())});
    TableModel& model = tables[0].emplace_back(spec);
    for (const uint64_t id : ids_) {
      if ((Draw({kId, rows.table, id}, 5) == 0) == HasColdRows()) continue;
      const std::vector<float> values(spec.width(), id % 7 / 3.0f);
      model.Assign(id, values);
      rows.ids.push_back(id);
      rows.values.insert(rows.values.end(), values.begin(), values.end());
    }
  }
}

TableRows Scenario::RowsRead(uint32_t trainer, uint64_t step, uint32_t count) const {
  TableRows all;
  for (uint32_t table = 0; table < tables[0].size(); ++table) {
    std::vector<uint32_t> readers;
    for (uint32_t each = trainer; each < trainer + count; ++each) {
      if (step > steps || Draw({kAbsent, each, step, table, kTable}, 5) != 0)
        readers.push_back(each);
    }
    if (readers.empty()) continue;
    OwnedRows& rows = all.emplace_back(OwnedRows{table});
    for (const uint64_t id : ids_) {
      const auto reads = [&](uint32_t each) {
        return Draw({kId, each, step, table, id}, HasColdRows() ? 10 * trainers : 4) == 0;
      };
      if (step <= steps && std::ranges::none_of(readers, reads)) continue;
      const std::vector<float> values = tables[step - 1][table].Read(id, step <= steps);
      rows.ids.push_back(id);
      rows.values.insert(rows.values.end(), values.begin(), values.end());
      rows.sightings.push_back(1 + (id + step) % 3);
    }
  }
  return all;
}

TableRows Scenario::RowGradients(uint32_t trainer, uint64_t step) const {
  TableRows all = RowsRead(trainer, step);
  for (OwnedRows& rows : all) {
    for (size_t i = 0; i < rows.values.size(); ++i) {
      rows.values[i] = rows.values[i] / (trainer + 3) + 0.1f / (step + i % 5);
    }
  }
  return all;
}

Scenario::Sum Scenario::SumOf(uint32_t first_slice, uint32_t slices, uint64_t step,
                              const Tensors& weights) const {
  if (slices == 1) {
    Sum leaf{CommitOf(first_slice, step), Gradients(first_slice, step, weights)};
    for (const uint32_t tensor : leaf.commit.absent()) leaf.gradients[tensor].clear();
    if (leaf.commit.rows()) leaf.rows = RowGradients(first_slice, step);
    return leaf;
  }
  const uint32_t half = slices - slices / 2;
  Sum sum = SumOf(first_slice, half, step, weights);
  const Sum other = SumOf(first_slice + half, slices - half, step, weights);
  wire::Commit& commit = sum.commit;
  commit.set_samples(commit.samples() + other.commit.samples());
  commit.set_loss_sum(commit.loss_sum() + other.commit.loss_sum());
  commit.set_measure(commit.measure() || other.commit.measure());
  commit.set_rows(commit.rows() || other.commit.rows());
  commit.clear_absent();
  for (size_t t = 0; t < weights.size(); ++t) {
    std::vector<float>& values = sum.gradients[t];
    const bool adds = plan.trainer().tensors(t).rule() == v1::TensorSpec::RULE_OPTIMIZE ||
                      commit.hyperparameters().adopted().contains(t);
    for (size_t i = 0; adds && i < std::min(values.size(), other.gradients[t].size()); ++i)
      values[i] += other.gradients[t][i];
    if (values.empty()) values = other.gradients[t];
    if (values.empty()) commit.add_absent(t);
  }

  MergedRows merged(tables[0].size());
  std::set<uint32_t> used;
  for (const TableRows& half_rows : {std::exchange(sum.rows, {}), other.rows}) {
    MergeRows(half_rows, 1, merged);
    for (const OwnedRows& rows : half_rows) used.insert(rows.table);
  }
  for (const uint32_t table : used) {
    OwnedRows& rows = sum.rows.emplace_back(OwnedRows{table});
    for (const uint64_t id : ids_) {
      if (!merged[table].contains(id)) continue;
      const auto& [gradient, sightings] = merged[table][id];
      rows.ids.push_back(id);
      rows.values.insert(rows.values.end(), gradient.begin(), gradient.end());
      rows.sightings.push_back(sightings);
    }
  }
  return sum;
}

void Scenario::MergeRows(const TableRows& gradients, float weight, MergedRows& merged) const {
  for (const OwnedRows& rows : gradients) {
    const size_t width = plan.trainer().tables(rows.table).width();
    for (size_t i = 0; i < rows.ids.size(); ++i) {
      auto& [gradient, sightings] = merged[rows.table][rows.ids[i]];
      gradient.resize(width);
      for (size_t j = 0; j < width; ++j) gradient[j] += weight * rows.values[i * width + j];
      sightings += rows.sightings[i];
    }
  }
}

void Scenario::UpdateTables(uint64_t step, const MergedRows& merged, float scale,
                            std::vector<int>& updates) {
  std::vector<bool> used(merged.size());
  for (uint32_t trainer = 0; trainer < trainers; ++trainer) {
    if (!CommitOf(trainer, step).rows()) continue;
    for (const OwnedRows& rows : RowGradients(trainer, step)) used[rows.table] = true;
  }
  std::vector<TableModel> models = tables.back();
  uint64_t age = 0;
  for (uint64_t each = 1; each <= step; ++each) age += !SkipsTables(each);
  for (size_t t = 0; t < models.size() && !SkipsTables(step); ++t) {
    const v1::Optimizer optimizer =
        HyperparametersOf(step).groups(plan.trainer().tables(t).group());
    updates[t] += used[t];
    for (const auto& [id, given] : merged[t]) {
      TableModel::Row* row = models[t].See(id, given.second, age);
      if (row == nullptr) continue;
      UpdateRow(optimizer, updates[t], given.first, scale, *row);
      models[t].RoundUpdate(id, updates[t]);
    }
    models[t].EndStep(age);
  }
  tables.push_back(std::move(models));
}

uint64_t Scenario::Draw(std::initializer_list<uint64_t> name, uint64_t range) const {
  uint64_t key = seed_;
  for (const uint64_t part : name) key = RandomAt(key, part);
  return key % range;
}

Tensors Scenario::StartingValues(uint32_t trainer) const {
  Tensors tensors;
  for (const v1::Parameter& parameter : plan.trainer().program().parameters()) {
    std::vector<float>& values = tensors.emplace_back(parameter.shape(0));
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = Draw({kValue, trainer, tensors.size(), i}, 2001) / 1000.0f - 1;
    }
  }
  return tensors;
}

Tensors Scenario::Gradients(uint32_t trainer, uint64_t step, const Tensors& weights) const {
  Tensors gradients = weights;
  for (std::vector<float>& values : gradients) {
    std::reverse(values.begin(), values.end());
    for (float& value : values) value = value / (trainer + 3) + weights[0][0] / (step + 6);
  }
  return gradients;
}

bool Scenario::IsAbsent(uint32_t trainer, uint64_t step, size_t tensor) const {
  return Rests(trainer, step) || Draw({kAbsent, trainer, step}, 8) == 0 ||
         Draw({kAbsent, trainer, step, tensor}, 6) == 0;
}

v1::Hyperparameters Scenario::HyperparametersOf(uint64_t step) const {
  v1::Hyperparameters hyperparameters;
  hyperparameters.set_average(!sliced && Draw({kOptimizer, 0}, 2));
  hyperparameters.set_clip_norm(Draw({kOptimizer, 1, step}, 3) == 0 ? 0.5f : 0);
  for (uint64_t i = 0; i < uint64_t(plan.trainer().tensors_size()); ++i) {
    // An adopted tensor's group is not the one in the plan.
    if (plan.trainer().tensors(i).rule() == v1::TensorSpec::RULE_ASSIGN &&
        Draw({kRule, i, step}, 2))
      (*hyperparameters.mutable_adopted())[i] = (i + 1) % 2;
  }
  for (uint64_t group = 0; group < 2; ++group) {
    v1::Optimizer& optimizer = *hyperparameters.add_groups();
    if (Draw({kOptimizer, 5, group}, 3) == 0) {
      v1::Adam& adam = *optimizer.mutable_adam();
      adam.set_lr(0.1f / step);
      adam.set_beta1(0.75);
      adam.set_beta2(0.5);
      adam.set_eps(1e-8f);
      continue;
    }
    v1::Sgd& sgd = *optimizer.mutable_sgd();
    sgd.set_lr(0.1f / (step + group));
    sgd.set_momentum(Draw({kOptimizer, 2, group}, 2) * 0.9f);
    sgd.set_nesterov(sgd.momentum() > 0 && Draw({kOptimizer, 3, group}, 2));
    sgd.set_weight_decay(Draw({kOptimizer, 4, group}, 2) * 0.01f);
  }
  v1::Adagrad& rowwise = *hyperparameters.add_groups()->mutable_rowwise_adagrad();
  rowwise.set_lr(0.2f / step);
  rowwise.set_eps(1e-6f);
  rowwise.set_weight_decay(Draw({kOptimizer, 4, kRowwiseGroup}, 2) * 0.01f);
  return hyperparameters;
}

wire::Commit Scenario::CommitOf(uint32_t trainer, uint64_t step) const {
  wire::Commit commit;
  if (!Rests(trainer, step)) {
    commit.set_samples(1 + Draw({kWeight, trainer, step}, 3));
    commit.set_weight(commit.samples());
    commit.set_loss_sum(1.0 / (trainer + step));
    commit.set_rows(!plan.trainer().tables().empty() && Draw({kAbsent, trainer, step}, 8) != 0);
    commit.set_measure(Draw({kRound, 6, trainer, step}, 10) == 0);
  }
  if (sliced) commit.set_weight(1);
  *commit.mutable_hyperparameters() = HyperparametersOf(step);
  commit.set_skips_tables(SkipsTables(step));
  for (int i = plan.trainer().tensors_size(); i-- > 0;) {
    if (IsAbsent(trainer, step, i)) commit.add_absent(i);
  }
  return commit;
}

wire::Commit Scenario::CommitOf(uint32_t trainer, const Round& round) const {
  wire::Commit commit = CommitOf(trainer, round.step);
  commit.set_note(NoteOf(trainer, round));
  commit.set_agenda(std::to_string(round.kind == Round::kDisagreement ? trainer : round.step));
  commit.set_meeting(round.kind == Round::kMeeting &&
                     trainer == Draw({kRound, 7, round.step}, trainers));
  // The settings of a postponed round need not agree.
  if (round.postponed()) commit.mutable_hyperparameters()->set_clip_norm(trainer);
  if (round.kind != Round::kFirstHalf && round.kind != Round::kSecondHalf) return commit;

  const bool second = round.kind == Round::kSecondHalf;
  commit.set_continues(second);
  if (Draw({kRound, 8, round.step}, 2) != second) commit.set_skips_tables(true);
  for (int i = !second; i < plan.trainer().tensors_size(); i += 2) {
    if (!IsAbsent(trainer, round.step, i)) commit.add_absent(i);
  }
  return commit;
}

// Shares no code with the pserver or its kernels.
void Scenario::RunSequentially() {
  versions = {StartingValues(0)};
  totals.resize(steps + 1);
  Tensors velocities;
  for (const std::vector<float>& values : versions[0]) velocities.emplace_back(values.size());
  Tensors second_moments = velocities;
  // The trainers' carried errors, and then the pservers'.
  std::vector<Tensors> errors(trainers + 1, velocities);
  std::vector<int> updates(velocities.size()), table_updates(tables[0].size());

  for (uint64_t step = 1; step <= steps; ++step) {
    const v1::Hyperparameters hyperparameters = HyperparametersOf(step);
    const auto adopted = [&](size_t t) { return hyperparameters.adopted().contains(t); };
    const auto assigned = [&](size_t t) {
      return plan.trainer().tensors(t).rule() == v1::TensorSpec::RULE_ASSIGN && !adopted(t);
    };
    bool measures = hyperparameters.clip_norm() > 0;
    for (uint32_t trainer = 0; trainer < trainers; ++trainer) {
      measures |= CommitOf(trainer, step).measure();
      totals[step].set_samples(totals[step].samples() + CommitOf(trainer, step).samples());
      totals[step].set_loss_sum(totals[step].loss_sum() + CommitOf(trainer, step).loss_sum());
    }
    Tensors weights = versions.back(), merged(weights.size());
    MergedRows rows(table_updates.size());
    if (sliced) {
      const Sum root = SumOf(0, trainers, step, weights);
      totals[step].set_loss_sum(root.commit.loss_sum());
      merged = root.gradients;
      if (!SkipsTables(step)) MergeRows(root.rows, 1, rows);
    }
    for (uint32_t trainer = 0; trainer < trainers && !sliced; ++trainer) {
      Tensors gradients = Rounded(Gradients(trainer, step, Rounded(weights)));
      const float weight = CommitOf(trainer, step).weight() /
                           (hyperparameters.average() ? double(totals[step].samples()) : 1);
      if (CommitOf(trainer, step).rows() && !SkipsTables(step))
        MergeRows(RowGradients(trainer, step), weight, rows);
      for (size_t t = 0; t < weights.size(); ++t) {
        if (IsAbsent(trainer, step, t)) continue;
        if (assigned(t) && merged[t].empty()) merged[t] = gradients[t];
        if (assigned(t)) continue;
        for (const v1::Block& block : CompressedBlocks(carries_errors ? t : SIZE_MAX)) {
          CompressWithFeedback(plan.pservers(0), {&gradients[t][block.offset()], block.size()},
                               &errors[trainer][t][block.offset()]);
        }
        merged[t].resize(weights[t].size());
        for (size_t i = 0; i < merged[t].size(); ++i) merged[t][i] += weight * gradients[t][i];
      }
    }

    double squares = 0;
    for (size_t t = 0; t < merged.size(); ++t) {
      for (const double value : merged[t]) squares += assigned(t) ? 0 : value * value;
    }
    for (const auto& table : rows) {
      for (const auto& [id, given] : table) {
        for (const double value : given.first) squares += value * value;
      }
    }
    if (measures) totals[step].set_gradient_norm(std::sqrt(squares));
    const float clip = hyperparameters.clip_norm();
    const float scale = clip > 0 ? std::min(1.0, clip / (std::sqrt(squares) + 1e-6)) : 1;

    for (size_t t = 0; t < merged.size(); ++t) {
      updates[t] += !assigned(t) && !merged[t].empty();
      if (assigned(t) && !merged[t].empty()) weights[t] = merged[t];
      for (size_t i = 0; !assigned(t) && i < merged[t].size(); ++i) {
        Update(hyperparameters.groups((t + adopted(t)) % 2), updates[t], merged[t][i] * scale,
               weights[t][i], velocities[t][i], second_moments[t][i]);
      }
      if (!carries_errors || merged[t].empty()) continue;
      for (const v1::Block& block : CompressedBlocks(t)) {
        SendChange(plan.pservers(0), &versions.back()[t][block.offset()],
                   {&weights[t][block.offset()], block.size()}, &errors.back()[t][block.offset()]);
      }
    }
    UpdateTables(step, rows, scale, table_updates);
    versions.push_back(weights);
  }
}

std::vector<float*> Pointers(Tensors& tensors) {
  std::vector<float*> pointers(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) pointers[i] = tensors[i].data();
  return pointers;
}

std::vector<Rows> Views(const TableRows& tables) {
  std::vector<Rows> views;
  for (const OwnedRows& rows : tables) views.push_back(rows.view());
  return views;
}

std::vector<RowQuery> QueriesInto(TableRows& tables) {
  std::vector<RowQuery> queries;
  for (OwnedRows& rows : tables) {
    std::fill(rows.values.begin(), rows.values.end(), NAN);
    queries.push_back({rows.table, rows.ids, rows.values.data()});
  }
  return queries;
}

bool SameValues(const TableRows& a, const TableRows& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](auto& x, auto& y) { return x.values == y.values; });
}

}  // namespace gradwire::simulation
