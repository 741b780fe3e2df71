#include "common/transport/loans.h"

#include <sys/resource.h>

#include "common/transport/pipe.h"

namespace gradwire {
namespace {

// A process may have 65,530 mappings by default, for all its peers.
constexpr size_t kMaxFiles = 128;

// Under `ulimit -v`, a peer's files would take address space that the process needs for itself.
bool HasAddressSpaceToSpare() {
  rlimit limit{};
  return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur == RLIM_INFINITY;
}

}  // namespace

std::vector<Loan> Loans::Lend(const Payload& payload) {
  std::vector<Loan> loans;
  for (const Payload::Chunk& chunk : payload.chunks()) {
    const std::shared_ptr<const MemoryFile> file = FindShareable(chunk.bytes);
    if (!file) return {};
    if (!passed_.contains(file->id()) && passed_.size() < kMaxFiles &&
        pass_file_(file->descriptor())) {
      passed_.emplace(file->id(), passed_.size());
    }
    const auto passed = passed_.find(file->id());
    if (passed == passed_.end() || passed->second >= lending_.mapped) return {};
    loans.push_back({passed->second, static_cast<uint32_t>(chunk.bytes.size()),
                     static_cast<uint64_t>(chunk.bytes.data() - file->bytes().data())});
  }
  Collect();
  lent_.push_back(payload);
  lent_bytes_ += payload.size();
  return loans;
}

void Loans::Collect() {
  for (; !lent_.empty() && collected_ < lending_.returned; ++collected_) {
    lent_bytes_ -= lent_.front().size();
    lent_.pop_front();
  }
}

void Loans::MapFile(const Descriptor& file) {
  std::shared_ptr<const MemoryFile> memory;
  if (maps_files_ && mapped_.size() < kMaxFiles && HasAddressSpaceToSpare())
    memory = MemoryFile::Map(file, MemoryFile::Peers::kOnlyRead);
  maps_files_ = memory != nullptr;
  if (memory) mapped_.push_back(std::move(memory));
  borrowing_.mapped = mapped_.size();
}

absl::StatusOr<Payload> Loans::Borrow(absl::Span<const Loan> loans) const {
  Payload payload;
  for (const Loan& loan : loans) {
    const absl::Span<char> file =
        loan.file < mapped_.size() ? mapped_[loan.file]->bytes() : absl::Span<char>();
    if (loan.offset >= file.size() || loan.size > file.size() - loan.offset)
      return MemoryNotShared();
    payload.Append({{file.data() + loan.offset, loan.size}, mapped_[loan.file]});
  }
  return payload;
}

bool Loans::Return() {
  // This store also keeps the payload's reads from passing the load below.
  borrowing_.returned = ++returned_;
  return borrowing_.recalled == 0;
}

}  // namespace gradwire
