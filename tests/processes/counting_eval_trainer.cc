// One of two trainers, which prints how many rows of the evaluation data it has read. Trainer 0
// reads none until the other has read half of them.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <thread>

#include "gradwire/gradwire.h"

class CountedRows : public gradwire::DataSource {
 public:
  int64_t size() const override { return 4096; }
  std::optional<uint64_t> fingerprint() const override { return 1; }

  absl::Status Read(int64_t, gradwire::Sample& sample) const override {
    while (leads_ && !std::filesystem::exists("half"))
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    std::ranges::fill(sample.inputs[0], 0.0f);
    if (++count_ == size() / 2) std::ofstream("half").put('\n');
    if (count_ >= size() / 2 && count_ % 256 == 0)
      std::cout << "read " << count_ << " rows\n" << std::flush;
    return absl::OkStatus();
  }

 private:
  const char* const rank_ = std::getenv("RANK");
  const bool leads_ = rank_ != nullptr && rank_[0] == '0';
  mutable std::atomic<int64_t> count_ = 0;
};

int main(int argc, char** argv) {
  return gradwire::TrainerMain(argc, argv, {.eval_data = std::make_shared<CountedRows>()});
}
