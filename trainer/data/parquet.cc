#include "trainer/data/parquet.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <fstream>

#include "common/base/file.h"
#include "common/base/report.h"
#include "common/job/programs.h"
#include "trainer/data/standard_input.h"

namespace gradwire {
namespace {

// The file is DuckDB's standard input, so its name is never read as SQL or as a pattern. One thread
// keeps the memory small, and no extension is fetched from the network. A null becomes `""`, so
// that a row of one empty cell is still a line.
constexpr char kQuery[] = R"(
SET threads = 1;
SET autoinstall_known_extensions = false;
SET temp_directory = '';
COPY (
  SELECT coalesce(
    CASE WHEN typeof(COLUMNS(*)) LIKE '%]'
      THEN array_to_string(TRY_CAST(COLUMNS(*)::VARCHAR AS VARCHAR[]), '|')
      ELSE COLUMNS(*)::VARCHAR
    END, '')
  FROM read_parquet('/dev/stdin')
) TO '/dev/stdout' (FORMAT csv, HEADER, USE_TMP_FILE false))";

// Returns the process id. The three descriptors become its input, its output and its errors.
absl::StatusOr<pid_t> StartDuckDb(const std::array<int, 3>& streams) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (int i = 0; i < 3; ++i) posix_spawn_file_actions_adddup2(&actions, streams[i], i);
  // A signal to all of a job's processes must leave the trainer its data for a last step. DuckDB
  // ends when its pipe breaks instead.
  sigset_t blocked, fatal;
  sigemptyset(&blocked);
  sigemptyset(&fatal);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) sigaddset(&blocked, signal);
  sigaddset(&fatal, SIGPIPE);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &blocked);
  posix_spawnattr_setsigdefault(&attributes, &fatal);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  const std::string program = SiblingProgram("duckdb");
  const char* arguments[] = {program.c_str(), "-init", "/dev/null", "-batch",
                             "-bail",         "-c",    kQuery,      nullptr};
  // Times must become the same text on every machine.
  std::vector<const char*> variables = {"TZ=UTC"};
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!std::string_view(*variable).starts_with("TZ=")) variables.push_back(*variable);
  }
  variables.push_back(nullptr);
  pid_t child = 0;
  errno = posix_spawnp(&child, program.c_str(), &actions, &attributes,
                       const_cast<char**>(arguments), const_cast<char**>(variables.data()));
  absl::Status status = errno == ENOENT
                            ? Invalid(
                                  "it is a Parquet file, which needs the program duckdb on PATH; "
                                  "`pip install duckdb-cli` installs that")
                        : errno != 0 ? SystemError("cannot run " + program)
                                     : absl::OkStatus();
  posix_spawn_file_actions_destroy(&actions);
  posix_spawnattr_destroy(&attributes);
  if (!status.ok()) return status;
  return child;
}

class ParquetReader : public ByteReader {
 public:
  ParquetReader(pid_t child, Descriptor rows, Descriptor errors)
      : child_(child), rows_(std::move(rows)), errors_(std::move(errors)) {}
  ~ParquetReader() override {
    if (child_ != 0) kill(child_, SIGKILL);
    AwaitChild().IgnoreError();
  }

  uint64_t Capacity() override { return UINT64_MAX; }

  absl::StatusOr<size_t> Read(void* destination, size_t size) override {
    size_t done = 0;
    while (done < size) {
      const ssize_t count = TEMP_FAILURE_RETRY(
          read(rows_.get(), static_cast<char*>(destination) + done, size - done));
      if (count < 0) return SystemError("cannot read DuckDB's output");
      if (count == 0) break;
      done += count;
    }
    if (done < size) GW_RETURN_IF_ERROR(AwaitChild());
    return done;
  }

 private:
  absl::Status AwaitChild() {
    if (child_ == 0) return absl::OkStatus();
    int status = -1;
    TEMP_FAILURE_RETRY(waitpid(child_, &status, 0));
    child_ = 0;
    if (status == 0) return absl::OkStatus();
    std::string said(1024, ' ');
    said.resize(std::max<ssize_t>(0, pread(errors_.get(), said.data(), said.size(), 0)));
    return Invalid("DuckDB cannot read it as Parquet: ",
                   said.empty() ? "it has died" : Printable(said.substr(0, said.find('\n'))));
  }

  pid_t child_;
  const Descriptor rows_;
  const Descriptor errors_;
};

}  // namespace

bool IsParquet(const std::string& path) {
  const absl::StatusOr<std::string> file = RereadablePath(path);
  std::string start(5, ' ');
  return file.ok() && std::ifstream(*file).read(start.data(), 5) && start == "PAR1\x15";
}

absl::StatusOr<std::unique_ptr<ByteReader>> OpenParquet(const std::string& path) {
  constexpr int kPipeBytes = 1 << 20;
  GW_ASSIGN_OR_RETURN(const std::string real_path, RereadablePath(path));
  const Descriptor file(open(real_path.c_str(), O_RDONLY | O_CLOEXEC));
  Descriptor errors(memfd_create("duckdb", MFD_CLOEXEC));
  int ends[2];
  if (!file.valid() || !errors.valid() || pipe2(ends, O_CLOEXEC) != 0)
    return SystemError("cannot read " + path);
  Descriptor rows(ends[0]);
  const Descriptor output(ends[1]);
  fcntl(rows.get(), F_SETPIPE_SZ, kPipeBytes);
  const absl::StatusOr<pid_t> child = StartDuckDb({file.get(), output.get(), errors.get()});
  if (!child.ok()) return Annotate(child.status(), path);
  return std::make_unique<ParquetReader>(*child, std::move(rows), std::move(errors));
}

}  // namespace gradwire
