// A trainer whose evaluation takes three seconds.

#include <chrono>
#include <thread>

#include "gradwire/gradwire.h"

class SlowRow : public gradwire::DataSource {
 public:
  int64_t size() const override { return 1; }

  absl::Status Read(int64_t, gradwire::Sample&) const override {
    std::this_thread::sleep_for(std::chrono::seconds(3));
    return absl::OkStatus();
  }
};

int main(int argc, char** argv) {
  return gradwire::TrainerMain(argc, argv, {.eval_data = std::make_shared<SlowRow>()});
}
