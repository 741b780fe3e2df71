#include "tools/status/formats.h"

#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "common/base/report.h"

namespace gradwire {
namespace {

using Json = nlohmann::ordered_json;
using Rows = std::vector<std::vector<std::string>>;

std::string StateOf(const JobStatus::Pserver& pserver) {
  if (!pserver.error.ok()) return "unreachable";
  return absl::AsciiStrToLower(v1::PserverStatus::State_Name(pserver.own.state()));
}

std::string StateOf(const v1::TrainerStatus& trainer) {
  if (IsSilent(trainer)) return "silent";
  if (trainer.joining()) return "joining";
  if (trainer.leaving() && trainer.state() == v1::TrainerStatus::CONNECTED) return "leaving";
  return absl::AsciiStrToLower(v1::TrainerStatus::State_Name(trainer.state()));
}

// Of the rows that trainers have read, the share that was in memory.
std::optional<double> HitRate(const v1::TableStatus& table) {
  const uint64_t reads = table.hits() + table.misses();
  return reads == 0 ? std::nullopt : std::optional(double(table.hits()) / reads);
}

// With a blank line after it, unless it has only its heading.
std::string Columns(const Rows& rows) {
  if (rows.size() == 1) return "";
  std::vector<int> widths(rows[0].size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max<int>(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i)
      absl::StrAppendFormat(&text, "%-*s  ", widths[i], row[i]);
    absl::StripTrailingAsciiWhitespace(&text);
    text += "\n";
  }
  return text + "\n";
}

std::string Verdict(const JobStatus& job) {
  std::string text;
  for (const v1::TrainerStatus& trainer : job.trainers) {
    if (!trainer.awaited()) continue;
    absl::StrAppend(&text, "waiting for trainer ", trainer.id(), ", which ",
                    IsSilent(trainer)
                        ? absl::StrFormat("has been silent for %.0f s", trainer.silent_seconds())
                    : trainer.state() == v1::TrainerStatus::ABSENT       ? "has not joined"
                    : trainer.state() == v1::TrainerStatus::DISCONNECTED ? "has disconnected"
                                                                         : "is at work",
                    "\n");
  }
  return text.empty() && !job.trainers.empty() ? "no trainer is being waited for\n" : text;
}

// Says nothing of a job that has no slices and has never been resized.
std::string ViewLines(const JobStatus& job) {
  const v1::ViewStatus& view = job.view;
  if (view.epoch() == 0 && view.slices() == 0) return "";
  std::vector<std::string> pservers, trainers;
  for (const v1::ViewStatus::Pserver& pserver : view.pservers())
    pservers.push_back(absl::StrCat(pserver.id(), " (", Printable(pserver.endpoint()), ")"));
  for (const v1::TrainerStatus& trainer : job.trainers) {
    const uint32_t first = trainer.first_slice(), count = trainer.slices();
    if (trainer.joining()) continue;
    trainers.push_back(absl::StrCat(trainer.id()));
    if (count == 1) absl::StrAppend(&trainers.back(), " (slice ", first, ")");
    if (count > 1)
      absl::StrAppend(&trainers.back(), " (slices ", first, "-", first + count - 1, ")");
  }
  std::string text =
      absl::StrCat("view ", view.epoch(), "\n  pservers ", absl::StrJoin(pservers, ", "),
                   "\n  trainers ", absl::StrJoin(trainers, ", "), "\n");
  if (!view.setback().empty())
    absl::StrAppend(&text, "  the last change of pservers was undone; ", Printable(view.setback()),
                    "\n");
  for (const JobStatus::Pserver& pserver : job.pservers) {
    const v1::PserverStatus& own = pserver.own;
    if (own.moved_bytes() == 0 && own.pieces_left() == 0) continue;
    absl::StrAppend(
        &text, "  ", FormatBytes(own.moved_bytes()), " moved to pserver ", pserver.id,
        own.pieces_left() > 0 ? ", and " + Count(own.pieces_left(), "piece") + " to come" : "",
        "\n");
  }
  return text + "\n";
}

Json DescribeView(const v1::ViewStatus& view) {
  Json all = {{"epoch", view.epoch()}, {"slices", view.slices()}, {"pservers", Json::array()}};
  for (const v1::ViewStatus::Pserver& pserver : view.pservers())
    all["pservers"].push_back({{"pserver", pserver.id()}, {"endpoint", pserver.endpoint()}});
  if (!view.setback().empty()) all["setback"] = view.setback();
  return all;
}

Json DescribeTable(const v1::TableStatus& table, uint32_t pserver) {
  Json entry = {{"table", table.name()},
                {"pserver", pserver},
                {"rows", table.rows()},
                {"bytes", table.bytes()},
                {"disk_bytes", table.disk_bytes()},
                {"hits", table.hits()},
                {"misses", table.misses()}};
  if (const std::optional<double> rate = HitRate(table)) entry["hit_rate"] = *rate;
  return entry;
}

Json Describe(const JobStatus& job) {
  Json all = {{"pservers", Json::array()},
              {"trainers", Json::array()},
              {"tables", Json::array()},
              {"waiting_for", Json::array()},
              {"view", DescribeView(job.view)}};
  for (const JobStatus::Pserver& pserver : job.pservers) {
    const v1::PserverStatus& own = pserver.own;
    const uint32_t id = pserver.id;
    Json& entry = all["pservers"].emplace_back(Json{{"pserver", id},
                                                    {"endpoint", pserver.endpoint},
                                                    {"state", StateOf(pserver)},
                                                    {"up", pserver.error.ok()}});
    if (!pserver.error.ok()) {
      entry["error"] = std::string(pserver.error.message());
      continue;
    }
    entry.update({{"step", own.step()},
                  {"memory_bytes", own.resident_bytes()},
                  {"weight_bytes", own.shard_bytes()},
                  {"received_bytes", pserver.received_bytes},
                  {"sent_bytes", pserver.sent_bytes},
                  {"refused_calls", own.refused_calls()},
                  {"moved_bytes", own.moved_bytes()},
                  {"pieces_left", own.pieces_left()}});
    for (const v1::TableStatus& table : own.tables())
      all["tables"].push_back(DescribeTable(table, id));
  }
  for (const v1::TrainerStatus& trainer : job.trainers) {
    const uint32_t id = trainer.id();
    if (trainer.awaited()) all["waiting_for"].push_back(id);
    all["trainers"].push_back(
        {{"trainer", id},
         {"address", trainer.address()},
         {"state", StateOf(trainer)},
         {"up", trainer.state() >= v1::TrainerStatus::CONNECTED && !IsSilent(trainer)},
         {"step", trainer.step()},
         {"memory_bytes", trainer.resident_bytes()},
         {"received_bytes", trainer.received_bytes()},
         {"sent_bytes", trainer.sent_bytes()},
         {"silent_seconds", trainer.silent_seconds()},
         {"busy_seconds", trainer.busy_seconds()},
         {"awaited", trainer.awaited()},
         {"straggler", trainer.straggler()},
         {"first_slice", trainer.first_slice()},
         {"slices", trainer.slices()}});
  }
  return all;
}

struct Metric {
  const char* key;
  bool counts;
  const char* help;
};

// Each is there for every kind of entry in the description that has its key.
constexpr Metric kMetrics[] = {
    {"up", false, "Whether it answers."},
    {"step", false, "The steps that are done."},
    {"memory_bytes", false, "Resident memory."},
    {"weight_bytes", false, "The dense weights of its shard."},
    {"received_bytes", true, "In messages to it."},
    {"sent_bytes", true, "In messages from it."},
    {"refused_calls", true, "Calls that lacked the right token."},
    {"moved_bytes", true, "State that it has fetched from other pservers."},
    {"silent_seconds", false, "Since it was last heard."},
    {"busy_seconds", true, "Spent on loading and computing."},
    {"awaited", false, "Whether others wait for it."},
    {"straggler", false, "Whether it has lately been much slower than the others."},
    {"rows", false, "The rows on one pserver."},
    {"bytes", false, "Their memory."},
    {"disk_bytes", false, "The rows that are only in --table_dir."},
    {"hits", true, "Rows that trainers have read from memory, under --table_dir."},
    {"misses", true, "Rows that trainers have read from the disk."}};

std::string LabelsOf(const Json& entry) {
  std::vector<std::string> labels;
  for (const char* name : {"pserver", "trainer", "table"}) {
    if (!entry.contains(name)) continue;
    const std::string text =
        entry[name].is_string() ? entry[name].get<std::string>() : entry[name].dump();
    labels.push_back(absl::StrCat(
        name, "=\"", absl::StrReplaceAll(text, {{"\\", "\\\\"}, {"\"", "\\\""}, {"\n", "\\n"}}),
        "\""));
  }
  return absl::StrJoin(labels, ",");
}

}  // namespace

std::string AsText(const JobStatus& job) {
  Rows pservers = {
      {"pserver", "endpoint", "state", "step", "memory", "weights", "received", "sent"}};
  Rows trainers = {{"trainer", "address", "state", "step", "memory", "busy", "received", "sent"}};
  Rows tables = {{"table", "pserver", "rows", "memory"}};
  for (const JobStatus::Pserver& pserver : job.pservers) {
    const v1::PserverStatus& own = pserver.own;
    const std::string id = absl::StrCat(pserver.id);
    auto& row =
        pservers.emplace_back(Rows::value_type{id, Printable(pserver.endpoint), StateOf(pserver)});
    if (!pserver.error.ok()) continue;
    row.insert(row.end(), {absl::StrCat(own.step()), FormatBytes(own.resident_bytes()),
                           FormatBytes(own.shard_bytes()), FormatBytes(pserver.received_bytes),
                           FormatBytes(pserver.sent_bytes)});
    for (const v1::TableStatus& table : own.tables()) {
      tables.push_back(
          {Printable(table.name()), id, absl::StrCat(table.rows()), FormatBytes(table.bytes())});
      const std::optional<double> rate = HitRate(table);
      if (!rate && table.disk_bytes() == 0) continue;
      if (tables[0].back() == "memory") tables[0].insert(tables[0].end(), {"disk", "hit rate"});
      tables.back().push_back(FormatBytes(table.disk_bytes()));
      if (rate) tables.back().push_back(absl::StrFormat("%.1f%%", 100 * *rate));
    }
  }
  for (const v1::TrainerStatus& trainer : job.trainers) {
    trainers.push_back({absl::StrCat(trainer.id()), Printable(trainer.address()),
                        StateOf(trainer) + (trainer.straggler() ? ", a straggler" : ""),
                        absl::StrCat(trainer.step()), FormatBytes(trainer.resident_bytes()),
                        absl::StrFormat("%.1f s", trainer.busy_seconds()),
                        FormatBytes(trainer.received_bytes()), FormatBytes(trainer.sent_bytes())});
  }
  return absl::StrCat(Columns(pservers), Columns(trainers), Columns(tables), ViewLines(job),
                      Verdict(job));
}

std::string AsJson(const JobStatus& job) {
  return Describe(job).dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string AsMetrics(const JobStatus& job) {
  const Json all = Describe(job);
  std::string text;
  for (const std::string kind : {"pserver", "trainer", "table"}) {
    for (const auto& [key, counts, help] : kMetrics) {
      const std::string name = absl::StrCat("gradwire_", kind, "_", key, counts ? "_total" : "");
      std::string head = absl::StrCat("# HELP ", name, " ", help, "\n# TYPE ", name,
                                      counts ? " counter\n" : " gauge\n");
      for (const Json& entry : all[kind + "s"]) {
        if (!entry.contains(key)) continue;
        const double value =
            entry[key].is_boolean() ? entry[key].get<bool>() : entry[key].get<double>();
        absl::StrAppendFormat(&text, "%s%s{%s} %.15g\n", std::exchange(head, ""), name,
                              LabelsOf(entry), value);
      }
    }
  }
  return text;
}

}  // namespace gradwire
