// libFuzzer's entry points. GRADWIRE_FUZZ_TARGET names the target, and the first argument is its
// corpus, which gets the seeds. Files go into the folder beside it.

#include <google/protobuf/stubs/logging.h>

#include <cstdlib>

#include "common/base/file.h"
#include "tests/fuzz/targets.h"

namespace {

const gradwire::FuzzTarget* target = nullptr;
std::string scratch;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const char* name = std::getenv("GRADWIRE_FUZZ_TARGET");
  for (const gradwire::FuzzTarget& one : gradwire::FuzzTargets()) {
    if (name != nullptr && absl::string_view(name) == one.name) target = &one;
  }
  GW_CHECK(target != nullptr && *argc > 1);
  google::protobuf::SetLogHandler(nullptr);
  const std::string corpus = (*argv)[1];
  scratch = corpus + "-scratch";
  GW_CHECK(gradwire::CheckWritable(scratch + "/probe").ok());
  int index = 0;
  for (const std::string& seed : target->seeds(scratch)) {
    // It fails when the argument is one input to replay.
    gradwire::WriteFileAtomically(absl::StrCat(corpus, "/seed-", index++), {seed}).IgnoreError();
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  target->run({data, size}, scratch).IgnoreError();
  return 0;
}
