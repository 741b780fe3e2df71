#include "collective/rendezvous.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_join.h"
#include "common/base/clock.h"
#include "common/base/fingerprint.h"
#include "common/base/report.h"
#include "common/plan/limits.h"
#include "common/process/launcher_heartbeat.h"
#include "common/process/wait_notice.h"
#include "common/transport/endpoint.h"
#include "proto/internal/collective.pb.h"

namespace gradwire::collective {
namespace {

using Event = Transport::Event;

// Gives a transport's events until the timeout has passed or the caller is interrupted.
class Vigil {
 public:
  Vigil(const Options& options, Transport& transport)
      : options_(options), transport_(transport), start_(clock_.Now()) {}

  // Nothing if none came within a tick. `absent` describes the wait, if it is long or fails.
  absl::StatusOr<std::optional<Event>> Next(const std::function<std::string()>& absent) {
    if (options_.interruption) GW_RETURN_IF_ERROR(options_.interruption());
    const absl::Time now = clock_.Now();
    if (launcher_.HasBeaten()) start_ = now;
    if (now - start_ > options_.timeout)
      return TimedOut(absent(), " within ", absl::FormatDuration(options_.timeout));
    if (const auto line = notice_.Update(now, "the other ranks"))
      Log(absl::StrCat("rank ", options_.rank, " is ", *line, ": ", absent(), " so far"));
    return transport_.Next(AwakeClock::kTick);
  }

 private:
  const Options& options_;
  Transport& transport_;
  AwakeClock clock_;
  absl::Time start_;
  LauncherHeartbeat launcher_;
  WaitNotice notice_;
};

wire::PeerMessage HelloOf(const Options& options) {
  wire::PeerMessage message;
  wire::Hello& hello = *message.mutable_hello();
  hello.set_rank(options.rank);
  hello.set_world_size(options.world_size);
  hello.set_timeout_ms(absl::ToInt64Milliseconds(options.timeout));
  return message;
}

absl::StatusOr<wire::Hello> ReadHello(const Options& options, const Frame& frame) {
  wire::PeerMessage message;
  if (!message.ParseFromString(frame.header) || !message.has_hello())
    return Invalid("a stream must begin with a Hello");
  const wire::Hello& hello = message.hello();
  if (hello.world_size() != static_cast<uint32_t>(options.world_size) ||
      hello.rank() >= hello.world_size()) {
    return Refused("rank ", hello.rank(), " has a world size of ", hello.world_size(), " but rank ",
                   options.rank, " has ", options.world_size);
  }
  return hello;
}

absl::StatusOr<std::string> ReadAddress(const std::string& text) {
  std::string address = Printable(text);
  GW_RETURN_IF_ERROR(ParseEndpoint(address).status());
  return address;
}

template <typename Ranks>
std::string DidNotJoin(const Ranks& ranks) {
  return absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ", absl::StrJoin(ranks, ", "),
                      " did not join");
}

class Master {
 public:
  Master(const Options& options, const Access& access, const std::string& own_address)
      : options_(options),
        transport_(kRendezvousMethod, Route::kTcp, access),
        addresses_(options.world_size) {
    addresses_[0] = own_address;
  }

  absl::StatusOr<std::vector<std::string>> Run(const std::string& address) {
    GW_RETURN_IF_ERROR(
        Annotate(transport_.Listen(address).status(), "rank 0 needs MASTER_ADDR and MASTER_PORT"));
    absl::Status status;
    for (Vigil vigil(options_, transport_); status.ok() && !Absent().empty();) {
      const auto event = vigil.Next([&] {
        return DidNotJoin(Absent()) + remark_ +
               (transport_.refused_calls() > 0
                    ? " (a caller was refused for its release, token, certificate or user)"
                    : "");
      });
      status = event.status();
      if (event.ok() && *event) Handle(**event);
    }
    for (const auto& [stream, rank] : ranks_) transport_.Close(stream, status);
    transport_.Drain();
    GW_RETURN_IF_ERROR(status);
    return addresses_;
  }

 private:
  std::vector<uint32_t> Absent() const {
    std::vector<uint32_t> absent;
    for (size_t i = 0; i < addresses_.size(); ++i) {
      if (addresses_[i].empty()) absent.push_back(i);
    }
    return absent;
  }

  void Handle(const Event& event) {
    const auto known = ranks_.find(event.stream);
    if (event.kind == Event::kClosed && known != ranks_.end()) {
      addresses_[known->second].clear();
      ranks_.erase(known);
    } else if (event.kind != Event::kFrame || known != ranks_.end()) {
      return;
    } else if (const absl::Status status = Admit(event); !status.ok()) {
      remark_ = absl::StrCat(" (one was refused: ", status.message(), ")");
      return transport_.Close(event.stream, status);
    }
    wire::PeerMessage message;
    wire::Directory& directory = *message.mutable_directory();
    for (const uint32_t rank : Absent()) directory.add_absent(rank);
    if (directory.absent().empty())
      directory.mutable_addresses()->Add(addresses_.begin(), addresses_.end());
    for (const auto& [stream, rank] : ranks_)
      transport_.Send(stream, {message.SerializeAsString()});
  }

  absl::Status Admit(const Event& event) {
    GW_ASSIGN_OR_RETURN(const wire::Hello hello, ReadHello(options_, event.frame));
    GW_ASSIGN_OR_RETURN(std::string claimed, ReadAddress(hello.address()));
    std::string& address = addresses_[hello.rank()];
    if (!address.empty())
      return Refused("rank ", hello.rank(), " is taken by the process at ", address);
    address = std::move(claimed);
    ranks_[event.stream] = hello.rank();
    return absl::OkStatus();
  }

  const Options& options_;
  Transport transport_;
  std::vector<std::string> addresses_;
  std::map<StreamId, uint32_t> ranks_;
  std::string remark_;
};

absl::StatusOr<std::vector<std::string>> ReadDirectory(const Options& options,
                                                       const wire::Directory& directory) {
  if (directory.addresses_size() != options.world_size) {
    return Invalid("rank 0 gave ", directory.addresses_size(), " addresses for ",
                   options.world_size, " ranks");
  }
  std::vector<std::string> addresses;
  for (const std::string& text : directory.addresses()) {
    const absl::StatusOr<std::string> address = ReadAddress(text);
    GW_RETURN_IF_ERROR(Annotate(address.status(), "rank 0's list"));
    addresses.push_back(*address);
  }
  return addresses;
}

absl::StatusOr<std::vector<std::string>> AskMaster(const Options& options, const Access& access,
                                                   const std::string& master,
                                                   const std::string& address) {
  Transport transport(kRendezvousMethod, Route::kTcp, access);
  wire::PeerMessage hello = HelloOf(options), reply;
  hello.mutable_hello()->set_address(address);
  std::string absent = "rank 0 did not answer at " + master;
  Vigil vigil(options, transport);
  for (bool connected = false;;) {
    GW_ASSIGN_OR_RETURN(const std::optional<Event> event, vigil.Next([&] { return absent; }));
    if (!event) {
      if (!std::exchange(connected, true))
        transport.Send(transport.Connect(master), {hello.SerializeAsString()});
    } else if (event->kind == Event::kClosed) {
      if (!absl::IsUnavailable(event->status)) {
        return Refused("rank 0 at ", master, ": ",
                       event->status.ok() ? "it hung up" : event->status.message());
      }
      connected = false;
      absent =
          absl::StrCat("rank 0 did not answer at ", master, " (", event->status.message(), ")");
    } else if (reply.ParseFromString(event->frame.header)) {
      if (!reply.directory().addresses().empty()) return ReadDirectory(options, reply.directory());
      absent = Printable(DidNotJoin(reply.directory().absent()));
    }
  }
}

}  // namespace

std::string NamedHost(const Options& options) {
  if (!options.advertise.empty()) return options.advertise;
  const bool everywhere = options.listen == "0.0.0.0" || options.listen == "::";
  return everywhere ? "" : options.listen;
}

absl::StatusOr<std::string> AdvertisedHost(const Options& options) {
  if (std::string host = NamedHost(options); !host.empty()) return host;
  return LocalHostToward(options.master_addr);
}

absl::StatusOr<std::vector<std::string>> ExchangeThroughMaster(const Options& options,
                                                               const Access& access,
                                                               const std::string& address) {
  const std::string master = Endpoint{options.master_addr, options.master_port}.ToString();
  if (options.rank != 0) return AskMaster(options, access, master, address);
  return Master(options, access, address)
      .Run(options.listen.empty() ? master
                                  : Endpoint{options.listen, options.master_port}.ToString());
}

absl::StatusOr<Mesh> ConnectMesh(const Options& options, const std::vector<std::string>& addresses,
                                 Transport& transport) {
  wire::PeerMessage own = HelloOf(options);
  own.mutable_hello()->set_job(Fingerprint(absl::StrJoin(addresses, ",")));
  const Frame hello{own.SerializeAsString()};
  Mesh mesh{std::vector<StreamId>(options.world_size),
            std::vector(options.world_size, options.timeout), addresses};
  std::vector<int> absent;
  for (int rank = 0; rank < options.world_size; ++rank) {
    if (rank != options.rank) absent.push_back(rank);
    if (rank < options.rank)
      transport.Send(mesh.streams[rank] = transport.Connect(addresses[rank]), hello);
  }

  for (Vigil vigil(options, transport); !absent.empty();) {
    GW_ASSIGN_OR_RETURN(std::optional<Event> event, vigil.Next([&] { return DidNotJoin(absent); }));
    if (!event || event->kind == Event::kAccepted) continue;
    const int known =
        std::find(mesh.streams.begin(), mesh.streams.end(), event->stream) - mesh.streams.begin();
    const bool ours = known < options.world_size;
    if (ours && std::count(absent.begin(), absent.end(), known) == 0) {
      mesh.backlog.push_back(*std::move(event));
      continue;
    }
    const absl::StatusOr<wire::Hello> peer = event->kind == Event::kFrame
                                                 ? ReadHello(options, event->frame)
                                                 : Refused(event->status.message());
    const int rank = peer.ok() ? peer->rank() : -1;
    const bool fits = peer.ok() && peer->job() == own.hello().job() &&
                      (ours ? rank == known : rank > options.rank && mesh.streams[rank] == 0);
    if (!fits) {
      const absl::Status status = peer.ok() ? Refused("it belongs to another job") : peer.status();
      if (ours)
        return Annotate(status,
                        absl::StrCat("cannot reach rank ", known, " at ", addresses[known]));
      transport.Close(event->stream, status);
      continue;
    }
    if (!ours) transport.Send(mesh.streams[rank] = event->stream, hello);
    mesh.timeouts[rank] =
        std::max(kMinTimeout, absl::Milliseconds(static_cast<double>(peer->timeout_ms())));
    std::erase(absent, rank);
  }
  return mesh;
}

}  // namespace gradwire::collective
