#include "tests/simulation/geo_scenario.h"

#include "common/job/job_spec.h"
#include "common/rows/buckets.h"
#include "tests/simulation/rounding.h"

namespace gradwire::simulation {
namespace {

enum Name : uint64_t { kShape, kOption, kSize, kValue, kAbsent, kSamples, kId };

constexpr float kInitialRow = 0.25f;

void Descend(const v1::Sgd& sgd, float gradient, float& weight, float& velocity) {
  velocity = sgd.momentum() * velocity + gradient;
  weight -= sgd.lr() * (sgd.nesterov() ? gradient + sgd.momentum() * velocity : velocity);
}

}  // namespace

// Shares no code with the product.
class GeoScenario::Run {
 public:
  explicit Run(const GeoScenario& job) : job_(job), shared_{job.StartingValues(0)} {
    for (const OwnedRows& rows : job.starting_rows) {
      auto& table = shared_.tables.emplace_back();
      for (const uint64_t id : rows.ids) table[id].assign(WidthOf(rows.table), rows.values[0]);
    }
    for (const std::vector<float>& values : shared_.weights) errors_.emplace_back(values.size());
    velocities_ = {errors_, Tables(shared_.tables.size())};
    trainers_.assign(job.trainers, {shared_,
                                    velocities_,
                                    {shared_.weights, velocities_.tables},
                                    errors_,
                                    std::vector<double>(*job.options.fragments)});
    outer_.set_lr(*job.options.outer_lr);
    outer_.set_momentum(*job.options.outer_momentum);
    outer_.set_nesterov(outer_.momentum() > 0);
  }

  const Model& own(uint32_t trainer) const { return trainers_[trainer].model; }
  const Model& shared() const { return shared_; }

  void Step(uint32_t index, uint64_t step) {
    Trainer& trainer = trainers_[index];
    const wire::Commit commit = job_.CommitOf(index, step);
    const v1::Sgd& sgd = commit.hyperparameters().groups(0).sgd();
    for (double& samples : trainer.samples) samples += commit.samples();
    const Tensors gradients = job_.Gradients(index, step, trainer.model.weights);
    for (size_t t = 0; t < gradients.size(); ++t) {
      if (std::ranges::count(commit.absent(), t) > 0) continue;
      if (IsAssigned(t)) trainer.model.weights[t] = gradients[t];
      for (size_t i = 0; !IsAssigned(t) && i < gradients[t].size(); ++i)
        Descend(sgd, gradients[t][i], trainer.model.weights[t][i],
                trainer.velocities.weights[t][i]);
    }
    for (const OwnedRows& rows :
         job_.RowGradients(index, job_.RowsRead(index, step, trainer.model.tables))) {
      for (size_t i = 0, width = WidthOf(rows.table); i < rows.ids.size(); ++i) {
        std::vector<float>& row = Row(trainer.model, rows.table, rows.ids[i], kInitialRow);
        trainer.bases.tables[rows.table].emplace(rows.ids[i], row);
        std::vector<float>& velocity = Row(trainer.velocities, rows.table, rows.ids[i], 0);
        for (size_t j = 0; j < width; ++j)
          Descend(sgd, rows.values[i * width + j], row[j], velocity[j]);
      }
    }
  }

  void Exchange(uint32_t fragment) {
    double total = 0;
    for (const Trainer& trainer : trainers_) total += trainer.samples[fragment];
    for (Trainer& trainer : trainers_)
      trainer.share = total == 0 ? 0 : std::exchange(trainer.samples[fragment], 0) / total;
    uint64_t size = 0, before = 0;
    for (const v1::Block& block : job_.plan.trainer().blocks()) size += block.size();
    for (const v1::Block& block : job_.plan.trainer().blocks()) {
      if ((before + block.size() / 2) * *job_.options.fragments / size == fragment) Exchange(block);
      before += block.size();
    }
    for (size_t table = 0; table < shared_.tables.size(); ++table) {
      for (const uint64_t id : job_.ids_) {
        if (BucketOf(id) % *job_.options.fragments == fragment) Exchange(table, id);
      }
    }
  }

  void Merge() {
    for (Trainer& trainer : trainers_) {
      for (const v1::Block& block : job_.plan.trainer().blocks()) {
        const auto own = At(trainer.model.weights, block), base = At(trainer.bases.weights, block),
                   shared = At(shared_.weights, block);
        const bool stays = base == shared || (IsAssigned(block.tensor()) && own != base);
        for (size_t i = 0; i < own.size(); ++i) {
          if (!stays) own[i] = shared[i] + (own[i] - base[i]);
          base[i] = shared[i];
        }
      }
      for (const auto& [table, id] : changed_rows_) {
        std::vector<float> row = shared_.tables[table][id];
        if (const auto base = trainer.bases.tables[table].find(id);
            base != trainer.bases.tables[table].end()) {
          for (size_t j = 0; j < row.size(); ++j)
            row[j] += trainer.model.tables[table][id][j] - base->second[j];
          base->second = shared_.tables[table][id];
        }
        trainer.model.tables[table][id] = row;
      }
    }
    changed_rows_.clear();
  }

 private:
  struct Trainer {
    Model model, velocities, bases;
    Tensors errors;
    std::vector<double> samples;
    // Its part of the open exchange's samples.
    float share = 0;
  };

  static absl::Span<float> At(Tensors& tensors, const v1::Block& block) {
    return {&tensors[block.tensor()][block.offset()], block.size()};
  }
  size_t WidthOf(size_t table) const { return job_.plan.trainer().tables(table).width(); }
  bool IsAssigned(size_t tensor) const {
    return job_.plan.trainer().tensors(tensor).rule() == v1::TensorSpec::RULE_ASSIGN;
  }
  std::vector<float>& Row(Model& model, size_t table, uint64_t id, float initial) const {
    return model.tables[table].try_emplace(id, WidthOf(table), initial).first->second;
  }

  void Exchange(const v1::Block& block) {
    const v1::PserverProgram& program = job_.plan.pservers(0);
    const absl::Span<float> shared = At(shared_.weights, block);
    std::vector<float> mean;
    for (Trainer& trainer : trainers_) {
      const auto own = At(trainer.model.weights, block), base = At(trainer.bases.weights, block);
      if (trainer.share == 0 || own == base) continue;
      std::vector<float> difference(own.size());
      for (size_t i = 0; i < own.size(); ++i)
        difference[i] = std::exchange(base[i], own[i]) - own[i];
      CompressWithFeedback(program, absl::MakeSpan(difference), At(trainer.errors, block).data());
      if (IsAssigned(block.tensor()) && mean.empty()) std::ranges::copy(own, shared.begin());
      mean.resize(own.size());
      for (size_t i = 0; i < own.size(); ++i) mean[i] += trainer.share * difference[i];
    }
    if (mean.empty() || IsAssigned(block.tensor())) return;
    const std::vector<float> old(shared.begin(), shared.end());
    for (size_t i = 0; i < old.size(); ++i)
      Descend(outer_, mean[i], shared[i], At(velocities_.weights, block)[i]);
    if (program.compression() != v1::COMPRESSION_NONE)
      SendChange(program, old.data(), shared, At(errors_, block).data());
  }

  void Exchange(size_t table, uint64_t id) {
    std::vector<float> mean;
    for (Trainer& trainer : trainers_) {
      const auto base = trainer.bases.tables[table].extract(id);
      if (base) mean.resize(WidthOf(table));
      for (size_t j = 0; base && j < mean.size(); ++j)
        mean[j] += trainer.share * (base.mapped()[j] - trainer.model.tables[table][id][j]);
    }
    for (size_t j = 0; j < mean.size(); ++j)
      Descend(outer_, mean[j], Row(shared_, table, id, kInitialRow)[j],
              Row(velocities_, table, id, 0)[j]);
    if (!mean.empty()) changed_rows_.emplace_back(table, id);
  }

  const GeoScenario& job_;
  v1::Sgd outer_;
  Model shared_, velocities_;
  Tensors errors_;
  std::vector<Trainer> trainers_;
  std::vector<std::pair<size_t, uint64_t>> changed_rows_;
};

GeoScenario::GeoScenario(uint64_t seed, bool is_steady) : steady(is_steady), seed_(seed) {
  scripts = !steady && Draw({kShape, 0}, 2) == 0;
  trainers = 1 + steady + Draw({kShape, 1}, 4);
  steps = Draw({kShape, 2}, 20) + (steady ? 12 : 0);
  DrawOptions();
  DrawPlan();

  Run run(*this);
  const uint64_t period = *options.local_steps, fragments = *options.fragments;
  own.resize(trainers);
  for (uint64_t step = 0, merge_at = 0; step <= steps; ++step) {
    for (uint32_t trainer = 0; step > 0 && trainer < trainers; ++trainer) {
      if (step <= LengthOf(trainer)) run.Step(trainer, step);
    }
    if (step == merge_at) run.Merge();
    for (uint32_t fragment = 0; step > 0 && fragment < fragments; ++fragment) {
      if (step % period != (fragment + 1) * period / fragments % period) continue;
      run.Exchange(fragment);
      merge_at = step + *options.merge_delay;
      if (step == merge_at) run.Merge();
    }
    for (uint32_t trainer = 0; trainer < trainers; ++trainer)
      own[trainer].push_back(run.own(trainer));
  }
  for (uint32_t fragment = 0; fragment < fragments; ++fragment) {
    run.Merge();
    run.Exchange(fragment);
  }
  result = run.shared();
}

void GeoScenario::DrawOptions() {
  constexpr const char* kCompressions[] = {"none", "fp16", "bf16", "int8", "topk:0.3", "none"};
  options.mode = "geo";
  const uint64_t period = 1 + Draw({kOption, 0}, 8), fragments = 1 + Draw({kOption, 1}, period);
  options.local_steps = period;
  options.fragments = fragments;
  options.merge_delay = Draw({kOption, 2}, period / fragments + 1);
  const bool averages = steady || Draw({kOption, 3}, 3) == 0;
  options.outer_lr = averages ? 1 : 0.7f;
  options.outer_momentum = averages ? 0 : 0.9f;
  options.compression = kCompressions[steady ? 3 * Draw({kOption, 4}, 2) : Draw({kOption, 4}, 6)];
  options.block_bytes = 4 + Draw({kOption, 5}, 100);
  if (steady) options.slices = 7;
}

void GeoScenario::DrawPlan() {
  v1::Program program;
  for (uint64_t i = 0, count = 1 + Draw({kShape, 3}, 4); i < count; ++i) {
    v1::Parameter& parameter = *program.add_parameters();
    parameter.set_name(absl::StrCat("t", i));
    parameter.add_shape(1 + Draw({kSize, i}, 40));
    if (!steady && Draw({kShape, 4, i}, 4) == 0) parameter.set_role(v1::Parameter::STATISTIC);
  }
  for (uint64_t id = 0; id < 12; ++id) ids_.push_back(id * id);
  std::ranges::sort(ids_, InSavedOrder);
  for (uint32_t i = 0, count = Draw({kShape, 5}, 3); i < count; ++i) {
    v1::Table& table = *program.add_tables();
    table.set_name(absl::StrCat("table", i));
    table.set_width(1 + Draw({kSize, i, kId}, 5));
    table.set_constant(kInitialRow);
    OwnedRows& rows = starting_rows.emplace_back(OwnedRows{i, {ids_[i], ids_[7]}});
    rows.values.assign(2 * size_t(table.width()), steady ? kInitialRow : 1.5f);
  }
  plan = *Transpile(program, TranspileOptionsOf(options, 1 + Draw({kShape, 6}, 3)));
}

uint64_t GeoScenario::Draw(std::initializer_list<uint64_t> name, uint64_t range) const {
  uint64_t key = seed_;
  for (const uint64_t part : name) key = RandomAt(key, part);
  return key % range;
}

uint64_t GeoScenario::LengthOf(uint32_t trainer) const {
  const bool is_short =
      scripts && trainer != Draw({kShape, 7}, trainers) && Draw({kShape, 8, trainer}, 2) == 0;
  return is_short ? Draw({kShape, 9, trainer}, steps + 1) : steps;
}

Tensors GeoScenario::StartingValues(uint32_t trainer) const {
  Tensors tensors;
  for (const v1::Parameter& parameter : plan.trainer().program().parameters()) {
    std::vector<float>& values = tensors.emplace_back(parameter.shape(0));
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = Draw({kValue, trainer, tensors.size(), i}, 2001) / 1000.0f - 1.0005f;
  }
  return tensors;
}

wire::Commit GeoScenario::CommitOf(uint32_t trainer, uint64_t step) const {
  wire::Commit commit;
  commit.set_weight(1);
  commit.set_samples(steady ? 1 : 1 + Draw({kSamples, trainer, step}, 3));
  commit.set_loss_sum(trainer + step);
  commit.set_rows(!starting_rows.empty());
  v1::Sgd& sgd = *commit.mutable_hyperparameters()->add_groups()->mutable_sgd();
  sgd.set_lr(steady ? 1 : 0.3f / (2 + step));
  sgd.set_momentum(steady ? 0 : 0.5f);
  for (uint64_t t = 0; !steady && t < uint64_t(plan.trainer().tensors_size()); ++t) {
    if (Draw({kAbsent, trainer, step, t}, 4) == 0) commit.add_absent(t);
  }
  return commit;
}

// They depend on the weights, so a merge that is early or late spoils the result.
Tensors GeoScenario::Gradients(uint32_t trainer, uint64_t step, Tensors weights) const {
  const float first = weights[0][0];
  for (std::vector<float>& values : weights) {
    std::ranges::reverse(values);
    for (float& value : values) value = steady ? 1 : value / (trainer + 3) + first / (step + 6);
  }
  return weights;
}

TableRows GeoScenario::RowsRead(uint32_t trainer, uint64_t step, const Tables& tables) const {
  TableRows all;
  for (uint32_t table = 0; table < tables.size(); ++table) {
    OwnedRows& rows = all.emplace_back(OwnedRows{table});
    const std::vector<float> initial(plan.trainer().tables(table).width(), kInitialRow);
    for (const uint64_t id : ids_) {
      if (step <= steps && !steady && Draw({kId, trainer, step, table, id}, 4) != 0) continue;
      const std::vector<float>& row = tables[table].contains(id) ? tables[table].at(id) : initial;
      rows.ids.push_back(id);
      rows.values.insert(rows.values.end(), row.begin(), row.end());
    }
  }
  return all;
}

TableRows GeoScenario::RowGradients(uint32_t trainer, TableRows read) const {
  for (OwnedRows& rows : read) {
    for (float& value : rows.values) value = steady ? 1 : value / (trainer + 3) + 0.1f;
  }
  return read;
}

}  // namespace gradwire::simulation
