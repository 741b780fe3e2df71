#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "common/base/raw_vector.h"
#include "common/tensor/buffer_pool.h"
#include "common/transport/frame.h"
#include "common/transport/loans.h"
#include "common/transport/pipe.h"
#include "common/transport/record.h"

namespace gradwire {

// Reads records from a pipe, and turns them into frames. Small records are read several at a time.
// A large payload is read straight to its Destination. With none, it stays in shared memory if it
// may, or goes to a buffer that the frame owns. The class is internal to the Transport.
class RecordReader {
 public:
  using Place = absl::FunctionRef<std::optional<Destination>(const std::string&, size_t)>;

  explicit RecordReader(BufferPool buffers) : buffers_(std::move(buffers)) { BeginRecord(); }
  RecordReader(const RecordReader&) = delete;

  // Appends the next frame if it has arrived, and the small ones that were read with it. It calls
  // `place` only for the first. Returns the peer's status or an error once the records have
  // ended, after which it must not be called again.
  std::optional<absl::Status> Read(Pipe& pipe, Place place, std::vector<Frame>& frames);
  // Returns whether Read can go on with no more bytes from the pipe.
  bool has_work() const { return !read_ahead_.empty() || next_ == wanted_.size(); }
  // Returns how many bytes the part of the record that is being read still lacks.
  size_t missing_bytes() const { return missing_bytes_; }

 private:
  // The part of a record that is being read. In kPlacing, the body waits for its place.
  enum Phase { kPrefix, kHeader, kLoans, kPlacing, kPayload };

  void BeginRecord();
  void Want(Phase phase, void* memory, size_t bytes);
  void CountFilled(size_t bytes);
  // Fills what is wanted, and returns whether that is complete.
  absl::StatusOr<bool> Fill(Pipe& pipe, bool may_read);
  // Goes on from a phase that is complete.
  absl::Status Advance(Pipe& pipe, Place place, std::vector<Frame>& frames);
  absl::Status CheckPrefix(bool shares_memory) const;
  absl::Status PlacePayload(Pipe& pipe, Place place);
  absl::StatusOr<Destination> NewBuffer(size_t bytes);

  BufferPool buffers_;
  Phase phase_ = kPrefix;
  // The phase's bytes go to the pieces from `next_` on.
  std::vector<iovec> wanted_;
  size_t next_ = 0;
  size_t missing_bytes_ = 0;
  bool bypass_cache_ = false;

  RecordPrefix prefix_{};
  Frame frame_;
  std::vector<Loan> loans_;
  // The payload, if it lies in shared memory.
  Payload shared_;
  // The peer has hung up and recalled a payload, so that frame is lost. Only the frames that have
  // no payload still count, since the peer's last words are among those.
  bool has_gap_ = false;
  std::optional<absl::Status> end_;

  // These bytes of `staging_` have left the pipe, and belong to the phases that follow.
  absl::string_view read_ahead_;
  RawVector<char> staging_ = RawVector<char>(16 << 10);
};

}  // namespace gradwire
