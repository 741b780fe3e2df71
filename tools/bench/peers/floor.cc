// The floor of a dense sync round: two servers and two workers, with no protocol, no checks and no
// recovery. The workers send a gradient, the servers add both and update, and the weights come
// back.
//
// Usage: floor tcp|shm BYTES STEPS
//
// With tcp, the weights are received in place, and the gradients into a ring that stays in the
// cache. With shm, both lie in shared mappings and are never copied, and a socket carries one byte
// each way. BYTES is a power of two. Up to 64 KiB, one server has it all.

#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

namespace {

constexpr int kWarmup = 4, kWorkers = 2;
constexpr float kRate = 1.0f / 128;

char* Allocate(size_t bytes, bool shared) {
  constexpr size_t kHugePage = 2 << 20;
  const int flags = MAP_ANONYMOUS | (shared ? MAP_SHARED : MAP_PRIVATE);
  void* const start = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, flags, -1, 0);
  char* const aligned = static_cast<char*>(start) + -reinterpret_cast<size_t>(start) % kHugePage;
  madvise(aligned, bytes, MADV_HUGEPAGE);
  return static_cast<char*>(memset(aligned, 0, bytes));
}

void Update(char* weights, const char* first, const char* second, size_t bytes) {
  float* __restrict w = reinterpret_cast<float*>(weights);
  const float* __restrict x = reinterpret_cast<const float*>(first);
  const float* __restrict y = reinterpret_cast<const float*>(second);
  for (size_t i = 0; i < bytes / sizeof(float); ++i) w[i] -= kRate * (x[i] + y[i]);
}

// These return how many bytes they have moved.
size_t Receive(int socket, char* to, size_t bytes) {
  return std::max<ssize_t>(0, recv(socket, to, bytes, 0));
}
size_t Send(int socket, const char* from, size_t bytes) {
  return std::max<ssize_t>(0, send(socket, from, bytes, 0));
}

void Signal(int socket) {
  if (Send(socket, "s", 1) != 1) _exit(1);
}
void AwaitSignal(int socket) {
  if (char byte = 0; Receive(socket, &byte, 1) != 1) _exit(1);
}

void Connect(int& client, int& server, bool blocks) {
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  socklen_t size = sizeof address;
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  const int listener = socket(AF_INET, SOCK_STREAM, 0), one = 1;
  client = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(listener, generic, size) != 0 || listen(listener, 1) != 0 ||
      getsockname(listener, generic, &size) != 0 || connect(client, generic, size) != 0) {
    _exit(1);
  }
  server = accept(listener, nullptr, nullptr);
  for (const int end : {client, server}) {
    setsockopt(end, IPPROTO_TCP, TCP_NODELAY, &one, sizeof one);
    if (!blocks) fcntl(end, F_SETFL, O_NONBLOCK);
  }
}

class Floor {
 public:
  Floor(bool shares, size_t bytes, int steps)
      : shares_(shares), bytes_(bytes), steps_(kWarmup + steps) {
    for (int server = 0; server < servers_; ++server) {
      for (const int worker : {0, 1})
        Connect(to_worker_[server][worker], to_server_[worker][server], shares);
    }
    if (!shares) return;
    for (char** memory : {&gradients_[0], &gradients_[1], &weights_})
      *memory = Allocate(bytes, true);
  }

  int servers() const { return servers_; }

  void Serve(int server) {
    const size_t first = server * shard_;
    char* const weights = shares_ ? weights_ + first : Allocate(shard_, false);
    char* const rings[] = {Allocate(ring_, false), Allocate(ring_, false)};
    for (int step = 0; step < steps_; ++step) {
      if (!shares_) {
        ServeRound(to_worker_[server], weights, rings);
        continue;
      }
      for (const int socket : to_worker_[server]) AwaitSignal(socket);
      Update(weights, gradients_[0] + first, gradients_[1] + first, shard_);
      for (const int socket : to_worker_[server]) Signal(socket);
    }
  }

  // Returns the median round's milliseconds.
  double Work(int worker) {
    char* const gradient = shares_ ? gradients_[worker] : Allocate(bytes_, false);
    if (!shares_) weights_ = Allocate(bytes_, false);
    const size_t count = bytes_ / sizeof(float);
    std::fill_n(reinterpret_cast<float*>(gradient), count, 1.0f);
    std::vector<double> times;
    for (int step = 0; step < steps_; ++step) {
      const auto start = std::chrono::steady_clock::now();
      if (shares_) {
        std::for_each_n(to_server_[worker], servers_, Signal);
        std::for_each_n(to_server_[worker], servers_, AwaitSignal);
      } else {
        WorkRound(to_server_[worker], gradient);
      }
      const std::chrono::duration<double, std::milli> took =
          std::chrono::steady_clock::now() - start;
      if (step >= kWarmup) times.push_back(took.count());
    }
    const auto is_right = [this](float weight) { return weight == -kWorkers * kRate * steps_; };
    const float* const result = reinterpret_cast<float*>(weights_);
    if (!std::all_of(result, result + count, is_right)) _exit(1);
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
  }

 private:
  void ServeRound(const int* workers, char* weights, char* const* rings) const {
    size_t got[kWorkers] = {}, sent[kWorkers] = {}, done = 0;
    while (sent[0] < shard_ || sent[1] < shard_) {
      const size_t before = got[0] + got[1] + sent[0] + sent[1];
      pollfd waits[kWorkers];
      for (const int w : {0, 1}) {
        const size_t room =
            std::min({shard_ - got[w], done + ring_ - got[w], ring_ - got[w] % ring_});
        waits[w] = {workers[w], static_cast<int16_t>(room > 0 ? POLLIN : 0), 0};
        if (room > 0) got[w] += Receive(workers[w], rings[w] + got[w] % ring_, room);
      }
      for (; std::min(got[0], got[1]) >= done + block_; done += block_)
        Update(weights + done, rings[0] + done % ring_, rings[1] + done % ring_, block_);
      for (const int w : {0, 1}) {
        if (sent[w] == done) continue;
        sent[w] += Send(workers[w], weights + sent[w], done - sent[w]);
        waits[w].events |= POLLOUT;
      }
      if (before == got[0] + got[1] + sent[0] + sent[1]) poll(waits, kWorkers, -1);
    }
  }

  void WorkRound(const int* servers, const char* gradient) const {
    size_t got[2] = {}, sent[2] = {};
    while (got[0] + got[1] < bytes_) {
      const size_t before = got[0] + got[1] + sent[0] + sent[1];
      pollfd waits[2];
      for (int s = 0; s < servers_; ++s) {
        const size_t left = std::min<size_t>(shard_ - sent[s], 1 << 20);
        if (left > 0) sent[s] += Send(servers[s], gradient + s * shard_ + sent[s], left);
        const int events = (got[s] < shard_ ? POLLIN : 0) | (sent[s] < shard_ ? POLLOUT : 0);
        waits[s] = {servers[s], static_cast<int16_t>(events), 0};
        if (got[s] < shard_)
          got[s] += Receive(servers[s], weights_ + s * shard_ + got[s], shard_ - got[s]);
      }
      if (before == got[0] + got[1] + sent[0] + sent[1]) poll(waits, servers_, -1);
    }
  }

  const bool shares_;
  const size_t bytes_;
  const int steps_;
  const int servers_ = bytes_ <= (64 << 10) ? 1 : 2;
  const size_t shard_ = bytes_ / servers_;
  const size_t block_ = std::min<size_t>(shard_, 256 << 10);
  const size_t ring_ = 4 * block_;
  int to_worker_[2][kWorkers] = {};
  int to_server_[kWorkers][2] = {};
  char* gradients_[kWorkers] = {};
  char* weights_ = nullptr;
};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return fprintf(stderr, "Usage: floor tcp|shm BYTES STEPS\n"), 2;
  Floor floor(std::string(argv[1]) == "shm", std::stoul(argv[2]), std::stoi(argv[3]));
  for (int server = 0; server < floor.servers(); ++server) {
    if (fork() != 0) continue;
    floor.Serve(server);
    return 0;
  }
  for (int worker = 0; worker < kWorkers; ++worker) {
    if (fork() != 0) continue;
    const double ms = floor.Work(worker);
    if (worker == 0) printf("{\"median_ms\": %.4f}\n", ms);
    return 0;
  }
  int failed = 0;
  for (int status = 0; wait(&status) > 0;) failed |= status;
  return failed != 0;
}
