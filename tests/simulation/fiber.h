#pragma once

#include <ucontext.h>

#include <functional>
#include <vector>

namespace gradwire::simulation {

// A function with a stack of its own, which runs only when it is resumed. The production Worker
// blocks its thread while it waits, and a fiber lets it do so with the simulator's one thread
// choosing every switch.
class Fiber {
 public:
  explicit Fiber(std::function<void()> body);
  Fiber(const Fiber&) = delete;
  // The body must have returned, or never have begun.
  ~Fiber();

  // Runs the body until it suspends itself or returns.
  void Resume();
  bool done() const { return done_; }

  // The fiber that is running, or null.
  static Fiber* current() { return current_; }
  // Goes back to whoever resumed the running fiber.
  static void Suspend();

 private:
  static void Enter();

  static inline Fiber* current_ = nullptr;

  const std::function<void()> body_;
  std::vector<char> stack_;
  ucontext_t own_{};
  ucontext_t resumer_{};
  // AddressSanitizer must be told of the stack to which a switch goes.
  const void* resumer_stack_ = nullptr;
  size_t resumer_stack_size_ = 0;
  bool done_ = false;
};

}  // namespace gradwire::simulation
