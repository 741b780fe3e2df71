#include "tests/fuzz/channel_targets.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <deque>

#include "common/base/fingerprint.h"
#include "common/transport/memory_pipe.h"
#include "common/transport/record_reader.h"
#include "common/transport/record_writer.h"
#include "common/transport/socket_pipe.h"

namespace gradwire {
namespace {

constexpr size_t kLentBytes = 2 * kLargePayloadBytes;

// Two joined pipes. If they share memory, the sender can lend `shareable`.
struct Ends {
  explicit Ends(bool shares_memory) {
    int sockets[2];
    GW_CHECK(socketpair(AF_UNIX, shares_memory ? SOCK_SEQPACKET : SOCK_STREAM, 0, sockets) == 0);
    if (!shares_memory) {
      sender = std::make_unique<SocketPipe>(Descriptor(sockets[0]));
      receiver = std::make_unique<SocketPipe>(Descriptor(sockets[1]));
      return;
    }
    memory = MemoryFile::Create(sizeof(MemoryPipe::Layout), MemoryFile::Peers::kMayWrite);
    sender = std::make_unique<MemoryPipe>(Descriptor(sockets[0]), memory, false);
    receiver = std::make_unique<MemoryPipe>(Descriptor(sockets[1]), memory, true);
    shareable = *AllocateShareable(kLentBytes / sizeof(float));
    // The first attempt passes the file.
    sender->loans()->Lend(Shareable(true));
    receiver->OnEvents(EPOLLIN);
  }

  Payload Shareable(bool owned) const {
    Payload payload;
    payload.Append({{reinterpret_cast<const char*>(shareable.get()), kLentBytes},
                    owned ? shareable : nullptr});
    return payload;
  }

  // Appends the frames that can be read. One with the header "place" gets a Destination.
  std::optional<absl::Status> Receive() {
    const auto place = [](const std::string& header, size_t bytes) -> std::optional<Destination> {
      if (header != "place" || bytes > 4 * kLentBytes) return std::nullopt;
      const std::shared_ptr<char[]> buffer(new char[bytes]);
      return Destination{{{buffer.get(), 7}, {buffer.get() + 7, bytes - 7}}, buffer, true};
    };
    receiver->OnEvents(EPOLLIN);
    std::optional<absl::Status> end;
    for (size_t before = SIZE_MAX; !end && std::exchange(before, frames.size()) != frames.size();)
      end = reader.Read(*receiver, place, frames);
    return end;
  }

  std::shared_ptr<MemoryFile> memory;
  Floats shareable;
  std::unique_ptr<Pipe> sender, receiver;
  RecordReader reader{BufferPool()};
  std::vector<Frame> frames;
};

// It reads every byte, so that the sanitizer sees one that lies out of bounds.
uint64_t Digest(const Frame& frame) {
  std::string bytes(frame.payload.size(), 0);
  PayloadReader(frame.payload).CopyTo(bytes.data(), bytes.size());
  return Fingerprint(frame.header + bytes);
}

std::string RecordOf(RecordPrefix::Kind kind, const std::string& header, absl::string_view body) {
  const RecordPrefix prefix{kind, 0, 0, static_cast<uint32_t>(header.size()), body.size()};
  return absl::StrCat(AsBytes(absl::MakeSpan(&prefix, 1)), header, body);
}

std::string BufferedRecord(const std::string& header, uint16_t buffer, size_t bytes) {
  const RecordPrefix prefix{RecordPrefix::kBuffered, 0, buffer,
                            static_cast<uint32_t>(header.size()), bytes};
  return absl::StrCat(AsBytes(absl::MakeSpan(&prefix, 1)), header);
}

// Returns one of the bytes that matter: those of the first ledger, of the first ring's counters and
// flags, of the buffers' mask, and at that ring's start.
char& Target(MemoryFile& memory, uint8_t choice) {
  auto& layout = *reinterpret_cast<MemoryPipe::Layout*>(memory.bytes().data());
  Loans::Ledger& ledger = layout.ledgers[0];
  Ring& ring = layout.rings[0];
  void* const words[] = {&ledger.mapped,      &ledger.returned,    &ledger.recalled,
                         &ring.written,       &ring.origin,        &ring.read,
                         &ring.reader_sleeps, &ring.writer_sleeps, &layout.buffers.in_use};
  constexpr size_t kWordBytes = 8 * std::size(words);
  return choice < kWordBytes ? static_cast<char*>(words[choice / 8])[choice % 8]
                             : ring.bytes[choice - kWordBytes];
}

}  // namespace

absl::Status RunChannel(absl::string_view bytes, const std::string&) {
  if (bytes.empty()) return Invalid("it names no pipe");
  Ends ends(bytes[0] % 2 != 0);
  // The first byte also says how much is written at a time.
  const size_t stride = 1 + static_cast<uint8_t>(bytes[0]) * 16;
  for (bytes.remove_prefix(1); !bytes.empty();) {
    const iovec piece{const_cast<char*>(bytes.data()), std::min(stride, bytes.size())};
    GW_ASSIGN_OR_RETURN(const size_t count, ends.sender->Write({piece}));
    bytes.remove_prefix(count);
    const std::optional<absl::Status> end = ends.Receive();
    for (const Frame& frame : std::exchange(ends.frames, {})) Digest(frame);
    if (end) return end->ok() ? *end : Annotate(*end, "the records ended");
  }
  return Invalid("the records have no end");
}

std::vector<std::string> ChannelSeeds(const std::string&) {
  const Loan loans[] = {{0, kLargePayloadBytes, 0}, {0, 100, kLentBytes - 100}};
  const std::string end = RecordOf(RecordPrefix::kEnd, "", "");
  const std::string small =
      RecordOf(RecordPrefix::kCopied, "head", "payload") + RecordOf(RecordPrefix::kCopied, "", "");
  std::string lent;
  for (const char* header : {"place", "other"}) {
    for (const auto kind : {RecordPrefix::kLent, RecordPrefix::kLentToKeep})
      lent += RecordOf(kind, header, AsBytes(absl::MakeSpan(loans)));
    lent += BufferedRecord(header, 0, 5) +
            BufferedRecord(header, SharedBuffers::kCount - 1, kLargePayloadBytes);
  }
  const std::string large =
      RecordOf(RecordPrefix::kCopied, "place", std::string(kLargePayloadBytes, 'x'));
  return {std::string(1, 0) + small + end, "\x02" + small + end, "\x01" + small + lent + end,
          "\x7e" + large + small + end, "\x7f" + small + large + end};
}

absl::Status RunScribbles(absl::string_view bytes, const std::string&) {
  Ends ends(true);
  RecordWriter writer;
  std::deque<uint64_t> digests;
  for (bytes = bytes.substr(0, 400); bytes.size() >= 2; bytes.remove_prefix(2)) {
    const uint8_t action = bytes[0], argument = bytes[1];
    if (action >= 4) {
      Target(*ends.memory, action - 4) = static_cast<char>(argument);
    } else if (action != 0) {
      Frame frame{argument % 2 != 0 ? "place" : "other", ends.Shareable(action == 1)};
      if (action == 3) (frame.payload = {}).AppendCopy(std::string(argument * argument * 4, 'x'));
      digests.push_back(Digest(frame));
      writer.Add(std::move(frame), ends.sender->loans());
    }
    GW_RETURN_IF_ERROR(writer.WriteTo(*ends.sender));
    if (action != 0) continue;
    if (const auto end = ends.Receive()) return Invalid("the records ended: ", end->message());
    for (const Frame& frame : std::exchange(ends.frames, {})) {
      if (digests.empty() || Digest(frame) != digests.front()) return Invalid("a frame differs");
      digests.pop_front();
    }
  }
  return absl::OkStatus();
}

std::vector<std::string> ScribbleSeeds(const std::string&) {
  return {{1, 0, 1, 1, 2, 0, 2, 1, 0, 0, 3, 5, 0, 0},
          {3, 100, 3, 101, 0, 0, 1, 1, 3, 127, 3, 126, 0, 0, 2, 0, 0, 0}};
}

}  // namespace gradwire
