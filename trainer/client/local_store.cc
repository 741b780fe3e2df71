#include "trainer/client/local_store.h"

#include <algorithm>
#include <future>
#include <mutex>
#include <numeric>

#include "common/base/fingerprint.h"
#include "common/base/machine.h"
#include "common/optimizer/hyperparameters.h"
#include "common/plan/limits.h"
#include "common/plan/page.h"
#include "common/tensor/host_memory.h"
#include "pserver/storage/table_set.h"

namespace gradwire {
namespace {

uint64_t TableMemory(const v1::Plan& plan) {
  const uint64_t given = plan.pservers(0).table_memory();
  return given != 0 ? given : DefaultTableMemory(UsableMemoryBytes());
}

class LocalStore : public ParameterStore {
 public:
  LocalStore(StoreContents contents, std::unique_ptr<Updater> updater)
      : plan_(contents.plan),
        updater_(std::move(updater)),
        origins_(contents.origins),
        tensors_(contents.tensors.size()),
        tables_(program_.tables(), TableMemory(contents.plan)),
        rows_(std::move(contents.rows)) {
    for (size_t i = 0; i < tensors_.size(); ++i) tensors_[i].weights = contents.tensors[i];
    for (const v1::Block& block : program_.blocks()) tensors_[block.tensor()].size += block.size();
  }

  absl::Status Start() override {
    const std::vector<Rows> initial = std::exchange(rows_, {});
    while (origins_) {
      GW_ASSIGN_OR_RETURN(const std::optional<Origins::Origin> origin, origins_->Find(plan_));
      if (!origin) break;
      round_.started = origin->start;
      step_ = origin->start.steps();
      // An older checkpoint has a page for all that a damaged one has written.
      if (absl::Status status = Load(origin->pages); !absl::IsDataLoss(status)) return status;
    }
    round_.started.set_initial(true);
    for (const Rows& rows : initial) GW_RETURN_IF_ERROR(tables_.Assign(rows));
    return absl::OkStatus();
  }
  Round round() override { return round_; }
  absl::Status AwaitTrouble(absl::Duration) override { return status_; }
  void PushPart(uint32_t tensor, const float* gradient, size_t) override {
    tensors_[tensor].gradient = gradient;
  }
  void PushRows(std::vector<Rows> gradients) override { rows_ = std::move(gradients); }
  void Commit(v1::Commit commit) override { commit_ = std::move(commit); }
  absl::Status Finish() override { return status_; }
  void Abort(const absl::Status& cause) override { status_.Update(cause); }

  absl::StatusOr<v1::StepTotals> AwaitStep(const OnBlock& on_block) override {
    ++step_;
    if (const std::lock_guard lock(tables_mutex_); status_.ok()) status_ = Update();
    GW_RETURN_IF_ERROR(status_);
    for (const v1::Block& block : program_.blocks()) {
      if (on_block && tensors_[block.tensor()].gradient != nullptr) on_block(block);
    }
    v1::StepTotals totals;
    totals.set_loss_sum(commit_.loss_sum());
    totals.set_samples(commit_.samples());
    totals.set_weight(commit_.weight());
    totals.set_complete_steps(step_);
    totals.set_stop(commit_.stop());
    return totals;
  }

  absl::Status ReadRows(absl::Span<const RowQuery> queries, bool training) override {
    for (const RowQuery& query : queries)
      tables_[query.table].Read(query.ids, training, query.values);
    return status_;
  }
  absl::StatusOr<OwnedRows> ScanRows(const RowScan& scan) override {
    GW_RETURN_IF_ERROR(status_);
    return tables_[scan.table].Scan(scan);
  }
  absl::StatusOr<std::vector<std::vector<v1::TableCount>>> CountRows() override {
    GW_RETURN_IF_ERROR(status_);
    return std::vector<std::vector<v1::TableCount>>{tables_.Count()};
  }

  absl::StatusOr<Payload> ReadState(v1::StatePage& wanted) override {
    GW_RETURN_IF_ERROR(status_);
    if (wanted.has_rows()) return tables_.ReadPage(*wanted.mutable_rows());
    v1::TensorPage& page = *wanted.mutable_tensor();
    GW_RETURN_IF_ERROR(LocatePage(program_.blocks(), page, nullptr).status());
    const Tensor& tensor = tensors_[page.tensor()];
    const float* values = tensor.plane(page.plane());
    page.set_updates(tensor.updates);
    page.set_zeros(values == nullptr);
    Payload payload;
    if (values == nullptr) return payload;
    GW_ASSIGN_OR_RETURN(const auto on_host, updater_->Read(values + page.offset(), page.size()));
    payload.AppendCopy(AsBytes(on_host));
    return payload;
  }

  absl::Status WriteState(const v1::StatePage& given, Payload payload) override {
    GW_RETURN_IF_ERROR(status_);
    if (const std::lock_guard lock(tables_mutex_); given.has_rows())
      return tables_.WritePage(given.rows(), payload);
    const v1::TensorPage& page = given.tensor();
    GW_RETURN_IF_ERROR(LocatePage(program_.blocks(), page, &payload).status());
    Tensor& tensor = tensors_[page.tensor()];
    if (page.has_updates()) tensor.updates = page.updates();
    if (tensor.plane(page.plane()) == nullptr) {
      if (page.zeros()) return absl::OkStatus();
      GW_ASSIGN_OR_RETURN(tensor.slots[page.plane() - 1], updater_->AllocateZeros(tensor.size));
    }
    return updater_->Write(tensor.plane(page.plane()) + page.offset(), page.size(),
                           [&](float* values) {
                             if (page.zeros()) std::fill_n(values, page.size(), 0.0f);
                             PayloadReader(payload).CopyTo(values, payload.size());
                           });
  }

  absl::StatusOr<v1::Answer> Claim(v1::Claim) override {
    return Refused("a local job has no parts to claim");
  }

  absl::Status Snapshot(uint64_t steps) override {
    // The tensors are updated in place, so they are copied.
    std::vector<Page> pages;
    for (const v1::Block& block : program_.blocks()) {
      for (uint32_t plane = 0; plane < kPlanes; ++plane) {
        Page& page = pages.emplace_back(Page{PageOf(block, plane)});
        GW_ASSIGN_OR_RETURN(page.payload, ReadState(page.header));
      }
    }
    if (written_.valid()) written_.wait();
    written_ = std::async(std::launch::async, &LocalStore::Write, this, steps,
                          Chain(PagesOf(std::move(pages)), tables_.Snapshot({})));
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<v1::CheckpointFile>> AwaitWritten(uint64_t) override {
    GW_ASSIGN_OR_RETURN(const v1::CheckpointFile file, written_.get());
    return std::vector{file};
  }

 private:
  struct Tensor {
    float* plane(uint32_t index) const { return index == 0 ? weights : slots[index - 1].get(); }

    float* weights = nullptr;
    size_t size = 0;
    const float* gradient = nullptr;
    std::array<Floats, kMaxSlots> slots;
    uint64_t updates = 0;
  };

  absl::Status Load(const PageSource& pages) {
    while (true) {
      GW_ASSIGN_OR_RETURN(const std::optional<Page> page, pages());
      if (!page) return absl::OkStatus();
      GW_RETURN_IF_ERROR(WriteState(page->header, page->payload));
    }
  }

  // On a thread of its own.
  absl::StatusOr<v1::CheckpointFile> Write(uint64_t steps, PageSource pages) {
    const CheckpointFolder& folder = *origins_->folder();
    auto file = PageWriter(folder.disk(), folder.PathOf({steps, round_.generation}), "shard-0",
                           round_.generation)
                    .WriteAll([&] {
                      const std::lock_guard lock(tables_mutex_);
                      return pages();
                    });
    const std::lock_guard lock(tables_mutex_);
    pages = nullptr;
    return file;
  }

  bool IsOptimized(uint32_t tensor) const {
    return tensors_[tensor].gradient != nullptr &&
           program_.tensors(tensor).rule() == v1::TensorSpec::RULE_OPTIMIZE;
  }

  float Weight() const {
    return commit_.hyperparameters().average() && commit_.weight() > 0 ? 1 : commit_.weight();
  }

  // With no rule and no state yet.
  Updater::Block UpdateOf(const v1::Block& block) const {
    const Tensor& tensor = tensors_[block.tensor()];
    float* weights = tensor.weights + block.offset();
    return {nullptr,
            {tensor.gradient + block.offset(), Weight()},
            {weights, weights, {}, block.size()}};
  }

  absl::StatusOr<double> SumOfAllSquares(absl::Span<const MergedRows> rows) {
    std::vector<Updater::Block> blocks;
    for (const v1::Block& block : program_.blocks()) {
      if (IsOptimized(block.tensor())) blocks.push_back(UpdateOf(block));
    }
    GW_ASSIGN_OR_RETURN(std::vector<double> sums, updater_->SumsOfSquares(blocks));
    GW_ASSIGN_OR_RETURN(const std::vector<double> buckets, tables_.SumsOfSquares(rows, step_));
    sums.insert(sums.end(), buckets.begin(), buckets.end());
    return std::accumulate(sums.begin(), sums.end(), 0.0);
  }

  absl::Status Update() {
    const v1::Hyperparameters& hyperparameters = commit_.hyperparameters();
    GW_RETURN_IF_ERROR(ValidateHyperparameters(hyperparameters));
    GW_RETURN_IF_ERROR(CheckSameKinds(std::exchange(previous_, hyperparameters), hyperparameters));
    for (const uint32_t tensor : commit_.absent()) tensors_[tensor].gradient = nullptr;
    GW_RETURN_IF_ERROR(CheckTableOptimizers(program_.tables(), hyperparameters));
    if (!commit_.rows()) rows_.clear();
    const std::vector<MergedRows> rows = tables_.Merge({{0, Weight(), std::exchange(rows_, {})}});
    double squares = 0;
    if (hyperparameters.clip_norm() > 0) {
      GW_ASSIGN_OR_RETURN(squares, SumOfAllSquares(rows));
    }
    GW_RETURN_IF_ERROR(UpdateTensors(hyperparameters, squares));
    return tables_.Apply(rows, {hyperparameters, squares, step_, step_ - round_.started.steps()});
  }

  absl::Status UpdateTensors(const v1::Hyperparameters& hyperparameters, double squares) {
    std::vector<UpdateRule> rules(tensors_.size());
    for (size_t i = 0; i < tensors_.size(); ++i) {
      Tensor& tensor = tensors_[i];
      if (!IsOptimized(i)) continue;
      rules[i] = RuleFor(hyperparameters, program_.tensors(i).group(), ++tensor.updates, squares);
      for (size_t slot = 0; slot < rules[i].slots(); ++slot) {
        if (tensor.slots[slot]) continue;
        GW_ASSIGN_OR_RETURN(tensor.slots[slot], updater_->AllocateZeros(tensor.size));
      }
    }

    std::vector<Updater::Block> updates;
    std::vector<uint32_t> owners;
    for (const v1::Block& block : program_.blocks()) {
      const Tensor& tensor = tensors_[block.tensor()];
      if (tensor.gradient == nullptr) continue;
      owners.push_back(block.tensor());
      Updater::Block& update = updates.emplace_back(UpdateOf(block));
      if (!IsOptimized(block.tensor())) continue;
      update.rule = &rules[block.tensor()];
      for (size_t slot = 0; slot < update.rule->slots(); ++slot)
        update.buffers.slots[slot] = tensor.slots[slot].get() + block.offset();
    }
    GW_ASSIGN_OR_RETURN(const std::optional<size_t> spoiled, updater_->Apply(updates));
    if (!spoiled) return absl::OkStatus();
    const uint32_t index = owners[*spoiled];
    GW_ASSIGN_OR_RETURN(const auto gradient,
                        updater_->Read(tensors_[index].gradient, tensors_[index].size));
    const bool finite = AllFinite(gradient);
    return NotFinite(program_.tensors(index).name(), step_,
                     finite ? std::nullopt : std::optional(0));
  }

  const v1::Plan plan_;
  const v1::TrainerProgram& program_ = plan_.trainer();
  const std::unique_ptr<Updater> updater_;
  const std::shared_ptr<Origins> origins_;
  Round round_{RandomId()};
  std::vector<Tensor> tensors_;
  TableSet tables_;
  // The initial ones, and then each step's gradients.
  std::vector<Rows> rows_;
  v1::Commit commit_;
  v1::Hyperparameters previous_;
  uint64_t step_ = 0;
  absl::Status status_;
  // Keeps the tables from changing while a checkpoint reads them.
  std::mutex tables_mutex_;
  // Last, so that its thread ends before what it reads.
  std::future<absl::StatusOr<v1::CheckpointFile>> written_;
};

}  // namespace

std::unique_ptr<ParameterStore> NewLocalStore(StoreContents contents,
                                              std::unique_ptr<Updater> updater) {
  return std::make_unique<LocalStore>(std::move(contents), std::move(updater));
}

}  // namespace gradwire
