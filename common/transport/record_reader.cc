#include "common/transport/record_reader.h"

#include <algorithm>

#include "common/base/report.h"
#include "common/transport/shared_buffers.h"

namespace gradwire {
namespace {

// Copies a payload to a destination of the same size.
void CopyTo(const Destination& destination, const Payload& payload) {
  PayloadReader reader(payload);
  for (const absl::Span<char> piece : destination.pieces) {
    char* to = piece.data();
    for (const Payload part = reader.Take(piece.size());
         const Payload::Chunk& chunk : part.chunks()) {
      CopyBytes(to, chunk.bytes, destination.bypass_cache);
      to += chunk.bytes.size();
    }
  }
}

}  // namespace

std::optional<absl::Status> RecordReader::Read(Pipe& pipe, Place place,
                                               std::vector<Frame>& frames) {
  // The pipe is read only until a frame is complete, so that one peer cannot keep the process.
  for (const size_t first = frames.size(); !end_;) {
    const bool has_frames = frames.size() > first;
    if (has_frames && phase_ == kPlacing) break;
    const absl::StatusOr<bool> filled = Fill(pipe, !has_frames);
    if (filled.ok() && !*filled) break;
    if (absl::Status status = filled.ok() ? Advance(pipe, place, frames) : filled.status();
        !status.ok()) {
      return status;
    }
  }
  // A lender writes nothing after a recall, so the records end even if it has not hung up.
  if (has_gap_ && !end_ && !has_work() && !pipe.readable()) return ConnectionClosed();
  return end_;
}

void RecordReader::BeginRecord() {
  frame_ = {};
  shared_ = {};
  Want(kPrefix, &prefix_, sizeof prefix_);
}

void RecordReader::Want(Phase phase, void* memory, size_t bytes) {
  phase_ = phase;
  wanted_.assign(bytes > 0, {memory, bytes});
  next_ = 0;
  missing_bytes_ = bytes;
  bypass_cache_ = false;
}

void RecordReader::CountFilled(size_t bytes) {
  missing_bytes_ -= bytes;
  while (bytes > 0) {
    iovec& piece = wanted_[next_];
    const size_t count = std::min(bytes, piece.iov_len);
    piece = {static_cast<char*>(piece.iov_base) + count, piece.iov_len - count};
    bytes -= count;
    next_ += piece.iov_len == 0;
  }
}

absl::StatusOr<bool> RecordReader::Fill(Pipe& pipe, bool may_read) {
  while (missing_bytes_ > 0) {
    if (!read_ahead_.empty()) {
      const iovec& piece = wanted_[next_];
      const size_t count = read_ahead_.copy(static_cast<char*>(piece.iov_base), piece.iov_len);
      read_ahead_.remove_prefix(count);
      CountFilled(count);
      continue;
    }
    if (!may_read || !pipe.readable()) return false;
    iovec pieces[Pipe::kMaxPieces];
    size_t used = std::min(Pipe::kMaxPieces - 1, wanted_.size() - next_);
    std::copy_n(&wanted_[next_], used, pieces);
    // Reading ahead spares a socket system calls. In shared memory it would only add a copy.
    // After a large payload it is short, since what follows is likely to be another.
    if (next_ + used == wanted_.size() && pipe.loans() == nullptr) {
      const bool is_large = frame_.payload.size() >= kLargePayloadBytes;
      pieces[used++] = {staging_.data(), is_large ? 256 : staging_.size()};
    }
    GW_ASSIGN_OR_RETURN(const size_t count, pipe.Read({pieces, used}, bypass_cache_));
    if (count == 0) return false;
    read_ahead_ = {staging_.data(), count - std::min(count, missing_bytes_)};
    CountFilled(count - read_ahead_.size());
  }
  return true;
}

absl::Status RecordReader::Advance(Pipe& pipe, Place place, std::vector<Frame>& frames) {
  switch (phase_) {
    case kPrefix:
      GW_RETURN_IF_ERROR(CheckPrefix(pipe.loans() != nullptr));
      frame_.header.resize(prefix_.header_bytes);
      Want(kHeader, frame_.header.data(), frame_.header.size());
      break;
    case kHeader:
      if (prefix_.kind == RecordPrefix::kEnd) {
        end_ =
            absl::Status(static_cast<absl::StatusCode>(prefix_.detail), Printable(frame_.header));
        if (has_gap_) end_->Update(ConnectionClosed());
      } else if (prefix_.kind == RecordPrefix::kBuffered) {
        GW_ASSIGN_OR_RETURN(shared_, pipe.buffers()->Receive(prefix_.buffer, prefix_.body_bytes));
        Want(kPlacing, nullptr, 0);
      } else if (prefix_.is_lent()) {
        loans_.resize(prefix_.body_bytes / sizeof(Loan));
        Want(kLoans, loans_.data(), prefix_.body_bytes);
      } else if (prefix_.body_bytes >= kLargePayloadBytes) {
        Want(kPlacing, nullptr, 0);
      } else {
        return PlacePayload(pipe, place);
      }
      break;
    case kLoans: {
      GW_ASSIGN_OR_RETURN(shared_, pipe.loans()->Borrow(loans_));
      if (shared_.size() > kMaxMessageBytes) return MessageTooLarge();
      Want(kPlacing, nullptr, 0);
      break;
    }
    case kPlacing:
      return PlacePayload(pipe, place);
    case kPayload:
      frame_.followed = prefix_.detail != 0;
      if (!has_gap_ || frame_.payload.size() == 0) frames.push_back(std::move(frame_));
      BeginRecord();
  }
  return absl::OkStatus();
}

absl::Status RecordReader::CheckPrefix(bool shares_memory) const {
  if (prefix_.header_bytes > kMaxHeaderBytes) return HeaderTooLarge();
  if (prefix_.body_bytes > kMaxMessageBytes - prefix_.header_bytes) return MessageTooLarge();
  bool valid = prefix_.kind == RecordPrefix::kCopied || prefix_.kind == RecordPrefix::kEnd ||
               (shares_memory && prefix_.kind == RecordPrefix::kBuffered);
  if (shares_memory && prefix_.is_lent())
    valid =
        prefix_.body_bytes % sizeof(Loan) == 0 && prefix_.body_bytes / sizeof(Loan) <= kMaxLoans;
  return valid ? absl::OkStatus() : Invalid("malformed message: it is no record of this channel");
}

absl::Status RecordReader::PlacePayload(Pipe& pipe, Place place) {
  const bool is_shared = prefix_.kind != RecordPrefix::kCopied;
  const size_t bytes = is_shared ? shared_.size() : prefix_.body_bytes;
  Want(kPayload, nullptr, 0);
  std::optional<Destination> destination;
  if (bytes >= kLargePayloadBytes) destination = place(frame_.header, bytes);
  if (!destination && prefix_.may_stay_in_place()) {
    frame_.payload = std::move(shared_);
    if (prefix_.is_lent()) pipe.loans()->Return();
    return absl::OkStatus();
  }
  if (!destination) {
    GW_ASSIGN_OR_RETURN(destination, NewBuffer(bytes));
  }
  for (const absl::Span<char> piece : destination->pieces)
    frame_.payload.Append({{piece.data(), piece.size()}, destination->owner});
  GW_CHECK(frame_.payload.size() == bytes);
  if (is_shared) {
    CopyTo(*destination, shared_);
    has_gap_ |= prefix_.is_lent() && !pipe.loans()->Return();
    return absl::OkStatus();
  }
  for (const absl::Span<char> piece : destination->pieces) {
    if (!piece.empty()) wanted_.push_back({piece.data(), piece.size()});
  }
  missing_bytes_ = bytes;
  bypass_cache_ = destination->bypass_cache;
  return absl::OkStatus();
}

// Blocks come again and again in a few sizes, and the pool's buffers are warm and on huge pages.
// Any other size is rare enough for malloc.
absl::StatusOr<Destination> RecordReader::NewBuffer(size_t bytes) {
  constexpr size_t kPoolStepBytes = 64 << 10, kMaxPooledBytes = 5 << 18;
  if (bytes == 0) return Destination();
  if (bytes < kPoolStepBytes || bytes > kMaxPooledBytes) {
    const std::shared_ptr<char[]> buffer(new char[bytes]);
    return Destination{{{buffer.get(), bytes}}, buffer};
  }
  const size_t rounded = (bytes + kPoolStepBytes - 1) / kPoolStepBytes * kPoolStepBytes;
  GW_ASSIGN_OR_RETURN(const Floats buffer, buffers_.Take(rounded / sizeof(float)));
  return Destination{{{reinterpret_cast<char*>(buffer.get()), bytes}}, buffer};
}

}  // namespace gradwire
