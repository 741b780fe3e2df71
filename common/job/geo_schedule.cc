#include "common/job/geo_schedule.h"

#include <algorithm>
#include <cmath>

namespace gradwire {

absl::Status CheckGeoOptions(const JobOptions& options) {
  if (!options.local_steps)
    return Invalid("--mode=geo needs --local_steps, the steps between two exchanges, such as 32");
  if (const float rate = options.outer_lr.value_or(1); !std::isfinite(rate) || rate <= 0)
    return Invalid("--outer_lr must be finite and above 0, not ", rate);
  if (const float momentum = options.outer_momentum.value_or(0); !(momentum >= 0 && momentum < 1))
    return Invalid("--outer_momentum must be at least 0 and below 1, not ", momentum);
  if (options.fragments > options.local_steps) {
    return Invalid("--fragments=", *options.fragments,
                   " needs at least as many --local_steps, not ", *options.local_steps);
  }
  const GeoSchedule schedule(options);
  if (schedule.delay() <= schedule.interval()) return absl::OkStatus();
  return Invalid("--merge_delay must be at most --local_steps / --fragments, which is ",
                 *options.local_steps, " / ", schedule.fragments(), ", not ", schedule.delay());
}

v1::Hyperparameters OuterHyperparameters(const JobOptions& options) {
  v1::Hyperparameters outer;
  outer.set_average(true);
  v1::Sgd& sgd = *outer.add_groups()->mutable_sgd();
  sgd.set_lr(options.outer_lr.value_or(1));
  sgd.set_momentum(options.outer_momentum.value_or(0));
  sgd.set_nesterov(sgd.momentum() > 0);
  return outer;
}

GeoSchedule::GeoSchedule(const JobOptions& options)
    : local_steps_(options.local_steps.value_or(1)),
      fragments_(options.fragments.value_or(std::min<uint64_t>(local_steps_, 8))),
      delay_(options.merge_delay.value_or(local_steps_ == 1 ? 0 : interval())) {}

// Fragment f has its turn after step (f + 1) * local_steps / fragments of each period.
uint32_t GeoSchedule::NextTurn(uint64_t steps) const {
  return ((steps % local_steps_ + 1) * fragments_ - 1) / local_steps_;
}

std::optional<uint32_t> GeoSchedule::TurnAfter(uint64_t step) const {
  const uint32_t next = NextTurn(step - 1);
  const bool is_due = (next + 1) * local_steps_ / fragments_ == (step - 1) % local_steps_ + 1;
  return is_due ? std::optional(next) : std::nullopt;
}

// A block belongs to the fragment in which its middle lies.
std::vector<std::vector<uint32_t>> GeoSchedule::BlocksByFragment(
    const v1::TrainerProgram& program) const {
  uint64_t total = 0, before = 0;
  for (const v1::Block& block : program.blocks()) total += block.size();
  std::vector<std::vector<uint32_t>> ids(fragments_);
  for (const v1::Block& block : program.blocks()) {
    ids[(before + block.size() / 2) * fragments_ / total].push_back(block.id());
    before += block.size();
  }
  return ids;
}

}  // namespace gradwire
