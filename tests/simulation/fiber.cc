#include "tests/simulation/fiber.h"

#include <utility>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

namespace gradwire::simulation {
namespace {

constexpr size_t kStackBytes = 512 << 10;

// Stacks are used again, since fresh memory would cost more than most of a fiber's work.
std::vector<std::vector<char>>& SpareStacks() {
  static std::vector<std::vector<char>> stacks;
  return stacks;
}

#ifdef __SANITIZE_ADDRESS__
constexpr auto BeginSwitch = __sanitizer_start_switch_fiber;
constexpr auto EndSwitch = __sanitizer_finish_switch_fiber;
#else
void BeginSwitch(void**, const void*, size_t) {}
void EndSwitch(void*, const void**, size_t*) {}
#endif

}  // namespace

Fiber::Fiber(std::function<void()> body) : body_(std::move(body)) {
  if (SpareStacks().empty()) SpareStacks().emplace_back(kStackBytes);
  stack_ = std::move(SpareStacks().back());
  SpareStacks().pop_back();
  getcontext(&own_);
  own_.uc_stack.ss_sp = stack_.data();
  own_.uc_stack.ss_size = stack_.size();
  own_.uc_link = &resumer_;
  makecontext(&own_, Enter, 0);
}

Fiber::~Fiber() { SpareStacks().push_back(std::move(stack_)); }

void Fiber::Enter() {
  Fiber& self = *current_;
  EndSwitch(nullptr, &self.resumer_stack_, &self.resumer_stack_size_);
  self.body_();
  self.done_ = true;
  BeginSwitch(nullptr, self.resumer_stack_, self.resumer_stack_size_);
}

void Fiber::Resume() {
  Fiber* const outer = std::exchange(current_, this);
  void* saved = nullptr;
  BeginSwitch(&saved, stack_.data(), stack_.size());
  swapcontext(&resumer_, &own_);
  EndSwitch(saved, nullptr, nullptr);
  current_ = outer;
}

void Fiber::Suspend() {
  Fiber& self = *current_;
  void* saved = nullptr;
  BeginSwitch(&saved, self.resumer_stack_, self.resumer_stack_size_);
  swapcontext(&self.own_, &self.resumer_);
  EndSwitch(saved, &self.resumer_stack_, &self.resumer_stack_size_);
}

}  // namespace gradwire::simulation
