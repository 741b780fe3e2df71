// The partitions of a job that has only tables, for tests of where and how their rows are kept.

#pragma once

#include <deque>
#include <map>
#include <random>

#include "common/base/fingerprint.h"
#include "common/base/testing.h"
#include "common/plan/transpiler.h"
#include "pserver/storage/partition.h"
#include "pserver/storage/table_snapshot.h"

namespace gradwire {

// One step's gradients, in order of table.
using Batch = std::vector<OwnedRows>;
// By table, whether it is a candidate, and id: the age, the table's updates, and the record's
// bytes.
using TableState =
    std::map<std::tuple<uint32_t, bool, uint64_t>, std::tuple<uint64_t, uint64_t, std::string>>;

// Has a plain table, one of bf16, and one for each limit. Two of them have rows of the same size.
inline v1::Program TablesOfEveryKind() {
  v1::Program program;
  for (const int width : {4, 7, 4, 9, 3}) {
    v1::Table& table = *program.add_tables();
    table.set_name(absl::StrCat("t", program.tables_size()));
    table.set_width(width);
    table.set_uniform(1);
  }
  program.mutable_tables(1)->set_type("bf16");
  program.mutable_tables(2)->mutable_limits()->set_expire_after(9);
  program.mutable_tables(3)->mutable_limits()->set_max_rows(1024);
  program.mutable_tables(4)->mutable_limits()->set_admit_after(3);
  program.mutable_tables(4)->mutable_limits()->set_expire_after(14);
  return program;
}

// Draws `count` ids below `range` for each table, and the low ones more often.
inline Batch DrawBatch(std::mt19937& random, const v1::Program& program, int count, int range) {
  Batch batch;
  for (const v1::Table& table : program.tables()) {
    OwnedRows& rows = batch.emplace_back(OwnedRows{uint32_t(batch.size())});
    for (int i = 0; i < count; ++i) rows.ids.push_back(random() % (1 + random() % range));
    std::ranges::sort(rows.ids, InSavedOrder);
    rows.ids.erase(std::unique(rows.ids.begin(), rows.ids.end()), rows.ids.end());
    for (size_t i = 0; i < rows.ids.size(); ++i) rows.sightings.push_back(1 + random() % 2);
    for (size_t i = 0; i < rows.ids.size() * table.width(); ++i)
      rows.values.push_back(float(random() % 2001) / 1000 - 1);
  }
  return batch;
}

// Adds a page of a whole snapshot to `state`.
inline void AddPage(const v1::PserverProgram& program, Page page, TableState& state) {
  ASSERT_OK(page.Complete());
  if (!page.header.has_rows()) return;
  const v1::TableSpec& spec = program.tables(page.header.rows().table());
  ASSERT_OK(ForEachBucket(page, [&](const Page& part) {
    const v1::RowPage& header = part.header.rows();
    GW_ASSIGN_OR_RETURN(const RowPage rows, RowPage::Parse(header, part.payload, spec));
    const size_t size = RowPage::RecordSize(header, spec);
    for (size_t i = 0; i < rows.ids.size(); ++i) {
      const std::string record(AsBytes(absl::MakeConstSpan(&rows.records[i * size], size)));
      state[{header.table(), header.candidates(), rows.ids[i]}] = {rows.ages[i], header.updates(),
                                                                   record};
    }
    return absl::OkStatus();
  }));
}

class TestCluster {
 public:
  TestCluster(const v1::Program& program, int pservers, const TableBudget& budget = {})
      : plan(Must(Transpile(program, {.pservers = pservers}))) {
    for (const v1::PserverProgram& own : plan.pservers())
      partitions.emplace_back(own, budget, NewCopyOnWriteMemory(BufferPool()));
    v1::Adagrad& adagrad = *hyperparameters_.add_groups()->mutable_adagrad();
    adagrad.set_lr(0.1f);
    adagrad.set_eps(1e-6f);
  }

  absl::Status Step(const Batch& batch) {
    for (Partition& partition : partitions) {
      const Batch own = PartOf(batch, partition.program());
      RowContribution contribution;
      for (const OwnedRows& rows : own) contribution.tables.push_back(rows.view());
      TableSet& tables = partition.tables();
      GW_RETURN_IF_ERROR(tables.Apply(tables.Merge({contribution}), {hyperparameters_}));
    }
    return absl::OkStatus();
  }

  // The values of the batch's ids in the first partition. They are whole once `reads` are
  // delivered.
  std::shared_ptr<std::vector<float>> BeginRead(const Batch& batch, DiskReads& reads) const {
    const Batch own = PartOf(batch, partitions[0].program());
    size_t size = 0;
    for (const OwnedRows& rows : own) size += rows.values.size();
    auto values = std::make_shared<std::vector<float>>(size);
    float* next = values->data();
    for (const OwnedRows& rows : own) {
      partitions[0].tables()[rows.table].Read(rows.ids, true, next, reads);
      next += rows.values.size();
    }
    return values;
  }

  TableState State() {
    TableState state;
    for (Partition& partition : partitions) {
      const PageSource pages = Must(partition.Snapshot({}));
      while (std::optional<Page> page = Must(pages()))
        AddPage(partition.program(), *std::move(page), state);
    }
    return state;
  }

  const v1::Plan plan;
  std::deque<Partition> partitions;

 private:
  static Batch PartOf(const Batch& batch, const v1::PserverProgram& partition) {
    Batch part;
    for (const OwnedRows& all : batch) {
      OwnedRows& own = part.emplace_back(OwnedRows{all.table});
      const size_t width = partition.tables(all.table).width();
      for (size_t i = 0; i < all.ids.size(); ++i) {
        if (!HoldsBucket(partition, all.table, BucketOf(all.ids[i]))) continue;
        own.ids.push_back(all.ids[i]);
        own.sightings.push_back(all.sightings[i]);
        const float* const values = &all.values[i * width];
        own.values.insert(own.values.end(), values, values + width);
      }
    }
    return part;
  }

  v1::Hyperparameters hyperparameters_;
};

}  // namespace gradwire
