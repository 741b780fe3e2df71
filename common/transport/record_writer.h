#pragma once

#include <deque>

#include "common/transport/frame.h"
#include "common/transport/pipe.h"
#include "common/transport/record.h"

namespace gradwire {

// Turns frames into records, and writes as many at once as the pipe takes. It is internal to the
// Transport.
class RecordWriter {
 public:
  // It lends a large payload if there are `loans` and they can, and otherwise holds on to it.
  void Add(Frame frame, Loans* loans);
  void AddEnd(const absl::Status& status);
  absl::Status WriteTo(Pipe& pipe);

  size_t unwritten_bytes() const { return unwritten_bytes_; }

 private:
  struct Record {
    RecordPrefix prefix;
    // The head is the header, and the loans if there are any.
    std::string head;
    Payload payload;

    size_t size() const { return sizeof prefix + head.size() + payload.size(); }
  };

  void Add(const RecordPrefix& prefix, absl::string_view header, absl::string_view loans,
           Payload payload);
  // Takes the large payloads out of the records that have not been begun, as far as there is room.
  void MoveToBuffers(SharedBuffers& buffers);

  std::deque<Record> records_;
  // This much of the first record has been written.
  size_t written_ = 0;
  size_t unwritten_bytes_ = 0;
};

}  // namespace gradwire
