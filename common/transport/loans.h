#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "common/base/payload.h"
#include "common/tensor/shareable_memory.h"

namespace gradwire {

// A loan names one chunk of a payload by its place in the sender's memory.
struct Loan {
  // The sender numbers the files that it has passed to the receiver, from 0.
  uint32_t file;
  uint32_t size;
  uint64_t offset;
};

// One process's part in lending payloads to another on its host, and in borrowing that one's. Only
// memory from AllocateShareable can be lent. It is internal to the Transport.
class Loans {
 public:
  // The shared state of one direction. It begins as zeros, and either process may scribble on it.
  struct Ledger {
    // The borrower counts the files that it has mapped, and the payloads that it has returned.
    alignas(128) std::atomic<uint64_t> mapped;
    std::atomic<uint64_t> returned;
    // The lender sets this before it lets go of payloads that have not been returned.
    alignas(128) std::atomic<uint32_t> recalled;
  };

  // `pass_file` sends a descriptor to the peer's MapFile, and returns whether it could.
  Loans(Ledger& lending, Ledger& borrowing, std::function<bool(const Descriptor&)> pass_file)
      : lending_(lending), borrowing_(borrowing), pass_file_(std::move(pass_file)) {}
  Loans(const Loans&) = delete;
  ~Loans() { lending_.recalled = 1; }

  // Returns a loan for each chunk, and keeps the payload until the peer has returned it. Returns
  // none if the payload must be copied: it is not shareable, or the peer has yet to map its file.
  std::vector<Loan> Lend(const Payload& payload);
  // Lets go of the payloads that the peer has returned.
  void Collect();
  size_t lent_bytes() const { return lent_bytes_; }

  // Maps the peer's next file. After one that is not valid, the peer copies whatever lies in that
  // file or a later one.
  void MapFile(const Descriptor& file);
  // Returns the bytes that the loans name, or an error if there are no such bytes.
  absl::StatusOr<Payload> Borrow(absl::Span<const Loan> loans) const;
  // Returns the oldest borrowed payload to the peer. False means that the peer has recalled it, so
  // what has been read from it may be anything.
  bool Return();

 private:
  Ledger& lending_;
  Ledger& borrowing_;
  const std::function<bool(const Descriptor&)> pass_file_;

  // Maps the id of each file that has been passed to its number.
  std::map<uint64_t, uint32_t> passed_;
  std::deque<Payload> lent_;
  size_t lent_bytes_ = 0;
  uint64_t collected_ = 0;

  std::vector<std::shared_ptr<const MemoryFile>> mapped_;
  bool maps_files_ = true;
  uint64_t returned_ = 0;
};

}  // namespace gradwire
