#pragma once

#include <memory>
#include <vector>

#include "common/transport/channel.h"
#include "common/transport/record_reader.h"
#include "common/transport/record_writer.h"

namespace gradwire {

// A channel that writes its frames to a Pipe, with no gRPC in between. It does nothing unless a
// Poller calls it. It is internal to the Transport.
//
// To close, it writes a last record with the status, and waits for the peer to hang up. Hanging up
// first could lose that record, since TCP resets a connection that has unread bytes.
class DirectChannel final : public Channel {
 public:
  class Watcher {
   public:
    virtual ~Watcher() = default;
    // Says that the channel may have become ready through a call of its user's.
    virtual void Activate(DirectChannel& channel) = 0;
    // Says that the channel's pipe is about to be closed.
    virtual void Remove(DirectChannel& channel) = 0;
  };

  // `buffers` are for the payloads that arrive. `watcher` must outlive the channel.
  DirectChannel(std::unique_ptr<Pipe> pipe, BufferPool buffers, Watcher& watcher);
  ~DirectChannel() override { HangUp(); }

  bool writable() const override;
  void Send(Frame frame) override;
  size_t lent_bytes() const override;
  void SetPaused(bool paused) override;
  void StopReceiving() override;
  void Close(const absl::Status& status) override;
  void Cancel() override { HangUp(); }
  bool finished() const override { return pipe_ == nullptr; }

  // The rest is for the Poller, and for a channel that has not finished.

  Pipe& pipe() const { return *pipe_; }
  bool can_write() const { return writer_.unwritten_bytes() > 0 && pipe_->writable(); }
  // Returns whether Transfer and Deliver have anything to do.
  bool ready() const;
  // Returns about how many bytes Write or Transfer would copy.
  size_t unwritten_bytes() const { return writer_.unwritten_bytes(); }
  size_t unread_bytes() const { return reader_ && reads() ? reader_->missing_bytes() : 0; }
  void PrepareToSleep();

  // These two move bytes. They may run on any thread, beside those of other channels, if the
  // receiver's Place allows that. Transfer writes and reads.
  void Write();
  void Transfer();
  // Tells the receiver what they have brought about.
  void Deliver();

 private:
  bool reads() const { return !paused_ || !reader_; }
  void DiscardInput();
  void Activate();
  void HangUp();

  std::unique_ptr<Pipe> pipe_;
  Watcher& watcher_;
  RecordWriter writer_;
  // The channel has no reader once it has stopped receiving.
  std::optional<RecordReader> reader_;
  bool paused_ = false;
  bool writes_ended_ = false;

  // These wait for Deliver.
  std::vector<Frame> frames_;
  bool owes_writable_ = false;
  std::optional<absl::Status> ended_;
};

}  // namespace gradwire
