#include "common/transport/peer_user.h"

#include <arpa/inet.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "common/transport/resources.h"

namespace gradwire {
namespace {

// `words` gets the address in network byte order.
bool ReadHost(int family, const std::string& host, uint32_t* words) {
  return inet_pton(family, host.substr(0, host.find('%')).c_str(), words) == 1;
}

int FamilyOf(const Endpoint& end) { return absl::StrContains(end.host, ':') ? AF_INET6 : AF_INET; }

// Looks the peer's socket up by its addresses, with sock_diag(7).
std::optional<uid_t> AskNetlink(Descriptor kernel, const Endpoint& own, const Endpoint& peer) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{{sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST},
            {.sdiag_family = static_cast<uint8_t>(FamilyOf(peer)),
             .sdiag_protocol = IPPROTO_TCP,
             .id = {.idiag_sport = htons(peer.port),
                    .idiag_dport = htons(own.port),
                    .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}}};
  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } reply{};
  const bool found = ReadHost(FamilyOf(peer), peer.host, request.body.id.idiag_src) &&
                     ReadHost(FamilyOf(peer), own.host, request.body.id.idiag_dst) &&
                     send(kernel.get(), &request, sizeof request, 0) == sizeof request &&
                     recv(kernel.get(), &reply, sizeof reply, MSG_DONTWAIT) == sizeof reply &&
                     reply.header.nlmsg_type == SOCK_DIAG_BY_FAMILY;
  // Where no connection fits, the kernel answers with a listener on the port. A socket that no
  // process holds has no inode, and is reported as root's.
  if (!found || reply.body.idiag_state == TCP_LISTEN || reply.body.idiag_inode == 0)
    return std::nullopt;
  return reply.body.idiag_uid;
}

// Writes an end as /proc/net/tcp or /proc/net/tcp6 does.
std::string AsInTable(int family, const Endpoint& end) {
  uint32_t words[4] = {};
  ReadHost(family, (FamilyOf(end) == family ? "" : "::ffff:") + end.host, words);
  std::string text;
  for (int i = 0; i < (family == AF_INET ? 1 : 4); ++i)
    absl::StrAppendFormat(&text, "%08X", words[i]);
  return absl::StrFormat("%s:%04X", text, end.port);
}

// Sandboxes such as gVisor have no sock_diag. Reading the whole table is slower, but works there.
std::optional<uid_t> SearchTable(int family, const Endpoint& own, const Endpoint& peer) {
  constexpr size_t kLocal = 1, kRemote = 2, kUid = 7, kInode = 9;
  const std::string local = AsInTable(family, peer), remote = AsInTable(family, own);
  std::ifstream table(family == AF_INET ? "/proc/self/net/tcp" : "/proc/self/net/tcp6");
  for (std::string line; std::getline(table, line);) {
    const std::vector<absl::string_view> fields = absl::StrSplit(line, ' ', absl::SkipEmpty());
    if (uid_t uid = 0; fields.size() > kInode && fields[kLocal] == local &&
                       fields[kRemote] == remote && fields[kInode] != "0" &&
                       absl::SimpleAtoi(fields[kUid], &uid)) {
      return uid;
    }
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<PeerUser> FindPeerUser(const Endpoint& own, const Endpoint& peer) {
  Descriptor kernel(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  if (const int error = errno; !kernel.valid() && (error == EMFILE || error == ENFILE)) {
    return absl::UnavailableError(
        absl::StrCat("cannot ask which user is at ", peer.ToString(), ": ", DescribeError(error)));
  }
  std::optional<uid_t> uid = AskNetlink(std::move(kernel), own, peer);
  if (!uid && !AllLoopback({peer.ToString()})) return PeerUser::kRemote;
  if (!uid) uid = SearchTable(FamilyOf(peer), own, peer);
  if (!uid && FamilyOf(peer) == AF_INET) uid = SearchTable(AF_INET6, own, peer);
  if (uid) return *uid == geteuid() ? PeerUser::kSame : PeerUser::kOther;
  return absl::UnavailableError(absl::StrCat("the system does not say which user is at ",
                                             peer.ToString(),
                                             "; if that persists, give the job a --token_file"));
}

}  // namespace gradwire
