// Single messages and their answers. tests/simulation covers whole jobs.

#include <google/protobuf/text_format.h>

#include <cmath>
#include <map>
#include <random>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "common/base/fingerprint.h"
#include "common/base/outcome.h"
#include "common/base/testing.h"
#include "pserver/core/host.h"

namespace gradwire::pserver {
namespace {

using testing::ElementsAre;

constexpr char kProgram[] = "program { tensors { name: 'w' } blocks { id: 3 size: 2 } }";
constexpr char kPush[] = "generation: 5 step: 1 push { blocks: 3 revisions: 0 }";
constexpr char kLoad[] = "request { load_pages { headers { tensor { size: 2 } } sizes: 8 } }";

constexpr char kLayout[] = "layout { copies: 1 pservers { endpoint: 'a:1' } }";
constexpr char kTwoPservers[] = "pservers { endpoint: 'a:1' } pservers { id: 1 endpoint: 'b:2' }";
constexpr char kTable[] = "buckets { ranges { end: 256 } } tables { name: 't' width: 1";

std::string Join(int trainer, int instance, const std::string& rest = kProgram) {
  return absl::StrCat("join { roster { trainers: [0, 1] ", kLayout,
                      " } timeout_ms: 10000 trainer: ", trainer, " instance: ", instance, " ", rest,
                      " }");
}

// A program with one table, and more fields for each of the two.
std::string WithTable(const std::string& program = "", const std::string& table = "") {
  return absl::StrCat("program { ", program, " ", kTable, " ", table, " } }");
}

std::string Replace(const std::string& text, const std::string& from, const std::string& to) {
  return absl::StrReplaceAll(text, {{from, to}});
}

std::string Commit(const std::string& sgd = "lr: 1", const std::string& rest = "") {
  return absl::StrCat("generation: 5 step: 1 commit { weight: 1 ", rest,
                      " hyperparameters { groups { sgd { ", sgd, " } } } }");
}

// Moves a message of step 1 to another round.
std::string InRound(int step, const std::string& text) {
  return absl::StrReplaceAll(text, {{"step: 1", absl::StrCat("step: ", step)}});
}

Frame MakeFrame(const std::string& text, const std::vector<float>& payload = {}) {
  wire::TrainerMessage message;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
  Frame frame{message.SerializeAsString()};
  frame.payload.AppendCopy(AsBytes(absl::MakeSpan(payload)));
  return frame;
}

// One pserver, whose tasks run at once.
struct Harness {
  explicit Harness(std::vector<std::string> endpoints = {"a:1"})
      : server({.endpoints = std::move(endpoints),
                .trainers = 2,
                .boot_id = 7,
                .memory_bytes = 1 << 20},
               now) {}

  void Apply(Effects effects) {
    for (const auto& [stream, frame] : effects.sends) {
      wire::PserverMessage message;
      EXPECT_TRUE(message.ParseFromString(frame.header));
      if (message.has_report()) members = message.report().members();
      if (message.has_block_norms()) norms = message.block_norms();
      if (message.values().has_totals()) totals = message.values().totals();
      if (message.has_response()) result = message.response().result();
      if (message.has_stop_after()) stop_after = message.stop_after();
      if (frame.payload.size() == 0) continue;
      values.resize(frame.payload.size() / sizeof(float));
      PayloadReader(frame.payload).CopyTo(values.data(), frame.payload.size());
    }
    for (const auto& [stream, status] : effects.closes) closed[stream] = status;
    if (effects.exit) outcome = effects.exit;
    for (Task& task : effects.tasks) {
      task.result = task.run();
      Apply(server.TaskDone(now, task));
    }
  }

  void Tell(StreamId stream, const std::string& text, const std::vector<float>& payload = {}) {
    // Unless a message names its share, each trainer has that of its own number.
    const bool second = stream == one && !absl::StrContains(text, "share:");
    Apply(server.Received(now, stream, MakeFrame(second ? "share: 1 " + text : text, payload)));
  }

  // Returns the status with which the stream has been closed, if it has.
  absl::Status Send(StreamId stream, const std::string& text,
                    const std::vector<float>& payload = {}) {
    Tell(stream, text, payload);
    return closed[stream];
  }

  StreamId Open() {
    Apply(server.Accepted(now, ++last_stream, "peer"));
    return last_stream;
  }

  void Start(const std::string& program = kProgram) {
    EXPECT_OK(Send(zero = Open(), Join(0, 10, program)));
    EXPECT_OK(Send(one = Open(), Join(1, 11, program)));
    absl::StrContains(program, "blocks") ? Launch({10, 20}) : Launch();
  }

  void Launch(const std::vector<float>& weights = {}, int slices = 0) {
    EXPECT_OK(Send(
        zero, absl::StrCat("request { open_view { view { generation: 5 members: ", members,
                           " origin: ORIGIN_INITIAL trainers: [0, 1] slices: ", slices, " } } }")));
    if (!weights.empty()) {
      EXPECT_OK(Send(zero, kLoad, weights));
    }
    EXPECT_OK(Send(zero, "request { activate_view {} }"));
  }

  void FinishStep(const std::vector<float>& second = {2, 4}) {
    Tell(zero, Commit());
    Tell(one, Commit());
    Tell(zero, kPush, {1, 1});
    Tell(one, kPush, second);
  }

  // The pushes of FinishStep, with more fields in each trainer's commit.
  void PlayRound(int step, const std::string& first, const std::string& second) {
    Tell(zero, InRound(step, kPush), {1, 1});
    Tell(one, InRound(step, kPush), {2, 4});
    Tell(zero, InRound(step, Commit("lr: 1", first)));
    Tell(one, InRound(step, Commit("lr: 1", second)));
  }

  absl::Status Exit() const { return outcome.value_or(absl::UnknownError("still running")); }

  absl::Time now;
  Host server;
  StreamId last_stream = 0, zero = 0, one = 0;
  std::map<StreamId, absl::Status> closed;
  uint64_t members = 0;
  std::vector<float> values;
  wire::Response::Result result = wire::Response::RESULT_DONE;
  wire::BlockNorms norms;
  wire::StepTotals totals;
  std::optional<uint64_t> stop_after;
  std::optional<absl::Status> outcome;
};

struct ServerTest : testing::Test, Harness {};

TEST_F(ServerTest, RefusesABadJoinAndNamesTheCause) {
  const auto join = [&](const std::string& text) { return Send(Open(), text); };
  EXPECT_ERROR(join("heartbeat {}"), "must begin with Join");
  EXPECT_ERROR(join(Replace(Join(0, 1), "[0, 1]", "[0, 1, 2]")),
               "--trainers=3 but the pserver has --trainers=2");
  EXPECT_ERROR(join(Join(2, 1)), "no trainer 2");
  EXPECT_ERROR(join(Replace(Join(0, 1), "pservers { endpoint: 'a:1' }", kTwoPservers)),
               "a:1,b:2 but reached pserver 0 of --endpoints=a:1");
  EXPECT_ERROR(join(Join(0, 1, "boot_id: 8")), "restarted");
  EXPECT_ERROR(join(Join(0, 1, "program { blocks { size: 1 } }")), "belongs to no tensor");
  EXPECT_ERROR(join(Join(0, 1, "program { tensors {} blocks { size: 1 } blocks { size: 1 } }")),
               "out of order");
  EXPECT_ERROR(join(Join(0, 1, "program { tensors {} blocks { size: 1000000 } }")),
               "use more pservers");
  Start();
  FinishStep();
  EXPECT_THAT(values, ElementsAre(7, 15));
}

TEST_F(ServerTest, RefusesBadRequestsAndPartsAndGoesOn) {
  const std::string program = WithTable("relaxed: true");
  EXPECT_ERROR(Send(Open(), Join(0, 10, "program { tables { width: 0 } buckets {} }")),
               "width must be");
  EXPECT_OK(Send(one = Open(), Join(1, 11, program)));
  EXPECT_OK(Send(zero = Open(), Join(0, 10, program)));
  Launch();
  const auto send = [&](const std::string& text, const std::vector<float>& payload = {}) {
    Tell(zero = Open(), Join(0, 10, program));
    return Send(zero, text, payload);
  };
  const auto ask = [&](const std::string& body) {
    return send("generation: 5 request { " + body + " }");
  };
  EXPECT_ERROR(ask(""), "asks for nothing");
  EXPECT_ERROR(ask("read_rows { rows { count: 1 } }"), "too short");
  EXPECT_ERROR(ask("read_state { rows { bucket: 256 } }"), "bucket 256 of table 0 is not");
  EXPECT_ERROR(ask("read_state { rows { count: 4000000000 } }"), "a page holds");
  EXPECT_ERROR(ask("claim { number: 2 }"), "claim 2 follows claim 0");
  EXPECT_ERROR(send(Commit("lr: 1 momentum: 0.5")), "no room for its optimizer's state");
  EXPECT_OK(Send(one, Commit("lr: 1", "part: 0")));
  EXPECT_ERROR(ask("read_state { tensor { size: 1 } }"), "has no block");
  EXPECT_ERROR(ask("write_state { rows { count: 1 } }"), "cannot have 0 bytes");
  EXPECT_ERROR(ask("write_state { rows { table: 1 } }"), "of table 1 is not");
  EXPECT_ERROR(ask("snapshot { steps: 1 writer: 0 }"), "has no checkpoints");
  EXPECT_OK(send("generation: 5 step: 1 commit { refresh: 1 }"));
  Tell(one, "generation: 5 step: 1 finish {}");
  EXPECT_ERROR(Exit(), "trainer 0 waits for step 1, which no trainer is left to complete");
}

TEST_F(ServerTest, NamesTheTrainerOfARowThatIsNotFinite) {
  const std::string program = WithTable();
  Tell(zero = Open(), Join(0, 10, program));
  Tell(one = Open(), Join(1, 11, program));
  Launch();
  for (const StreamId stream : {zero, one}) {
    Tell(stream, Commit("lr: 1", "rows: true"));
    Tell(stream, "generation: 5 step: 1 push_rows { rows { count: 1 } }",
         {0, 0, stream == one ? NAN : 1});
  }
  EXPECT_ERROR(Exit(), "trainer 1's gradient of table t is NaN or infinite at step 1");
}

TEST_F(ServerTest, TrainersMustAgreeAndHaveTheirOwnIds) {
  const std::string setting = std::string(kProgram) + " settings { name: '--lr' value: ";
  EXPECT_OK(Send(Open(), Join(0, 10, setting + "'0.1' }")));
  EXPECT_ERROR(Send(Open(), Join(1, 11, setting + "'0.2' }")),
               "--lr is 0.2 on trainer 1 but 0.1 on trainer 0");
  EXPECT_ERROR(Send(Open(), Join(0, 12, setting + "'0.1' }")), "id 0 is taken by a live trainer");
  now += absl::Seconds(11);
  Tell(1, "heartbeat {}");
  Apply(server.Tick(now));
  EXPECT_ERROR(Exit(), "trainer 1 did not join within 10s (one was refused: the trainers differ");
}

TEST_F(ServerTest, AnOlderIncarnationIsFenced) {
  const StreamId old = Open();
  EXPECT_OK(Send(old, Join(1, 99)));
  Apply(server.Closed(now, old, absl::OkStatus()));
  Start();
  Tell(one, Commit());
  Apply(server.Closed(now, one, absl::OkStatus()));
  EXPECT_ERROR(Send(Open(), Join(1, 99, std::string(kProgram) + " incarnation: 1")),
               "a newer process");
  EXPECT_OK(Send(Open(), Join(1, 98)));
  EXPECT_TRUE(OutcomeOf(closed[zero]) == Outcome::kViewEnded);
  EXPECT_ERROR(Send(Open(), Join(0, 10)), "its view of the cluster has ended");
}

TEST_F(ServerTest, AnIdIsFreeUntilItsTrainerHasTakenPart) {
  Start();
  Tell(one, "abort { reason: 'a typo' }");
  EXPECT_OK(Send(one = Open(), Join(1, 12)));
  EXPECT_OK(Send(zero = Open(), Join(0, 13)));
  Launch({10, 20});
  FinishStep();
  EXPECT_THAT(values, ElementsAre(7, 15));
  Tell(one, "abort { reason: 'a full disk' }");
  EXPECT_ERROR(Exit(), "trainer 1: a full disk");
}

TEST_F(ServerTest, AMalformedMessageCostsOnlyItsStream) {
  Start();
  const auto refusal = [&](const std::string& text, const std::vector<float>& payload = {}) {
    absl::Status status = Send(one, text, payload);
    EXPECT_OK(Send(one = Open(), Join(1, 11)));
    return status;
  };
  EXPECT_ERROR(refusal(kPush, {9}),
               "malformed Push: its blocks take 8 bytes, but its payload has 4");
  EXPECT_ERROR(refusal("generation: 5 step: 1 push { blocks: 4 }"),
               "block 4 is not on this pserver");
  EXPECT_ERROR(refusal("generation: 5 step: 1 push { blocks: 3 }", {9, 9}),
               "one revision for each");
  EXPECT_ERROR(refusal("generation: 5 step: 2 push {}"), "for step 2 while step 1 is open");
  EXPECT_ERROR(refusal("generation: 6 step: 1 push {}"), "generation 0000000000000006");
  EXPECT_ERROR(refusal(Commit("lr: nan")), "lr must be finite");
  EXPECT_ERROR(refusal(Commit("lr: 1", "absent: 1")), "no tensor 1");
  EXPECT_ERROR(refusal("generation: 5 step: 1 commit {}"), "no optimizer for tensor w");
  EXPECT_ERROR(refusal("generation: 5 step: 1 global_norm { sum: -1 }"), "its sum is -1");
  EXPECT_ERROR(refusal("generation: 5 step: 3 finish {}"), "ends at step 3");
  EXPECT_ERROR(refusal(kLoad), "only the lead");
  EXPECT_ERROR(refusal(""), "no body");
  FinishStep();
  EXPECT_THAT(values, ElementsAre(7, 15));
  EXPECT_FALSE(outcome);
}

TEST_F(ServerTest, NamesTheTrainerAndTensorOfANanAndSendsNothing) {
  Start();
  FinishStep({0, NAN});
  EXPECT_ERROR(Exit(), "trainer 1's gradient of w is NaN or infinite at step 1");
  EXPECT_TRUE(OutcomeOf(closed[zero]) == Outcome::kPeerFailed);
  EXPECT_TRUE(values.empty());
}

TEST_F(ServerTest, ATrainerPushesOnlyItsOwnShare) {
  const std::string sliced = absl::StrCat(kProgram, " slices: 5");
  Tell(zero = Open(), Join(0, 10, sliced));
  Tell(one = Open(), Join(1, 11, sliced));
  Launch({10, 20}, 5);
  EXPECT_ERROR(Send(zero, absl::StrCat("share: 1 ", kPush), {0, 0}),
               "share 1 is not this trainer's");
  Tell(zero = Open(), Join(0, 10, sliced));
  FinishStep();
  EXPECT_THAT(values, ElementsAre(7, 15));
}

TEST_F(ServerTest, EveryRoundBringsAllNotesInOrderOfSlice) {
  Start();
  EXPECT_ERROR(Send(one, Commit("lr: 1", "note: '" + std::string(4097, 'x') + "'")),
               "a note has 4096 bytes at most");
  Tell(one = Open(), Join(1, 11));
  Tell(one, "generation: 5 step: 1 commit { activity: ACTIVITY_WAITING note: 'idle' }");
  Tell(zero, Commit("lr: 1", "absent: 0"));
  EXPECT_THAT(totals.notes(), ElementsAre("", "idle"));
  PlayRound(2, "", "");
  EXPECT_THAT(totals.notes(), ElementsAre());
}

TEST_F(ServerTest, AMeetingPostponesTheRoundOnceThePromisedPushesAreThere) {
  Start();
  Tell(one, kPush, {9, 9});
  Tell(one, "generation: 5 step: 1 commit { meeting: true stop_requested: true }");
  Tell(zero, Commit("lr: 1", "measure: true"));
  EXPECT_FALSE(totals.postponed());
  Tell(zero, kPush, {1, 1});
  EXPECT_TRUE(totals.postponed());
  EXPECT_EQ(totals.complete_steps(), 0);
  EXPECT_FALSE(totals.has_gradient_norm() || stop_after);
  EXPECT_TRUE(values.empty());
  PlayRound(2, "", "");
  EXPECT_THAT(values, ElementsAre(7, 15));
  EXPECT_EQ(stop_after, 1);
}

TEST_F(ServerTest, DifferentAgendasPostponeTheRoundWhateverTheHyperparameters) {
  Start();
  Tell(zero, Commit("lr: 1", "agenda: 'a' absent: 0"));
  Tell(one, Commit("lr: 2", "agenda: 'b' absent: 0 continues: true"));
  EXPECT_TRUE(totals.postponed());
  PlayRound(2, "agenda: 'b'", "agenda: 'b'");
  EXPECT_FALSE(totals.postponed());
  EXPECT_THAT(values, ElementsAre(7, 15));
}

TEST_F(ServerTest, APostponedRoundSendsOnlyBlocksThatWereWrittenEvenToAMendedStream) {
  Start();
  PlayRound(1, "meeting: true", "");
  Tell(one = Open(), Join(1, 11));
  totals.Clear();
  Tell(one, "generation: 5 step: 1 pull { blocks: 3 }");
  EXPECT_TRUE(totals.postponed());
  EXPECT_TRUE(values.empty());
  Tell(zero, "generation: 5 request { write_state { tensor { size: 2 } } }", {5, 6});
  PlayRound(2, "meeting: true", "");
  EXPECT_THAT(values, ElementsAre(5, 6));
}

TEST_F(ServerTest, ARelaxedJobHasNoMeetingsAndStopsAtTheMostStepsBegun) {
  Start(absl::StrReplaceAll(kProgram, {{"program {", "program { relaxed: true"}}));
  for (const int step : {1, 2, 3})
    Tell(zero,
         InRound(step, Commit("lr: 1", step == 2 ? "absent: 0 continues: true" : "absent: 0")));
  Tell(one, Commit("lr: 1", "absent: 0 stop_requested: true note: 'own'"));
  EXPECT_EQ(stop_after, 3);
  EXPECT_THAT(totals.notes(), ElementsAre("own"));
  EXPECT_ERROR(Send(one, "generation: 5 step: 2 commit { meeting: true }"), "only a sync job");
}

TEST_F(ServerTest, AContinuationIsAppliedButIsNoStep) {
  Start();
  FinishStep();
  PlayRound(2, "continues: true stop_requested: true", "continues: true");
  EXPECT_THAT(values, ElementsAre(4, 10));
  EXPECT_EQ(totals.complete_steps(), 1);
  EXPECT_FALSE(stop_after);
  PlayRound(3, "", "continues: true");
  EXPECT_ERROR(Exit(), "disagree at step 2");
}

TEST_F(ServerTest, ARoundThatSkipsTheTablesOrIsPostponedNeitherUpdatesNorAgesThem) {
  Start(WithTable("", "limits { expire_after: 1 }"));
  const auto row_after = [&](int step, const std::string& first, const std::string& second) {
    Tell(zero, InRound(step, Commit("lr: 1", first)));
    Tell(one, InRound(step, Commit("lr: 1", second)));
    Tell(zero, InRound(step, "generation: 5 step: 1 push_rows { rows { count: 1 } }"), {0, 0, -1});
    Tell(zero, "generation: 5 request { read_rows { rows { count: 1 } } }", {0, 0});
    return values.at(0);
  };
  EXPECT_EQ(row_after(1, "rows: true", ""), 1);
  for (const int step : {2, 4}) {
    EXPECT_EQ(row_after(step, "rows: true skips_tables: true", "skips_tables: true"), 1);
    EXPECT_EQ(row_after(step + 1, "rows: true", "meeting: true"), 1);
  }
  row_after(6, "", "");
  EXPECT_EQ(row_after(7, "", ""), 0);
  row_after(8, "skips_tables: true", "");
  EXPECT_ERROR(Exit(), "without the tables");
}

TEST_F(ServerTest, OneTrainersWishMeasuresTheNormAndClipsNothing) {
  Start();
  PlayRound(1, "", "measure: true");
  EXPECT_THAT(norms.sums(), ElementsAre(3 * 3 + 5 * 5));
  EXPECT_TRUE(values.empty());
  Tell(zero, "generation: 5 step: 1 global_norm { sum: 49 }");
  EXPECT_EQ(totals.gradient_norm(), 7);
  EXPECT_THAT(values, ElementsAre(7, 15));
}

TEST_F(ServerTest, OneTrainersWishKeepsTheMergedGradientUntilTheNextStep) {
  const auto read = [this](int block) {
    values.clear();
    return Send(zero, absl::StrCat("generation: 5 request { read_gradient: ", block, " }"));
  };
  Start();
  PlayRound(1, "", "keep_gradient: true");
  EXPECT_THAT(values, ElementsAre(7, 15));
  PlayRound(2, "meeting: true", "");
  EXPECT_OK(read(3));
  EXPECT_THAT(values, ElementsAre(3, 5));
  PlayRound(3, "", "");
  EXPECT_OK(read(3));
  EXPECT_TRUE(values.empty());
  EXPECT_ERROR(read(4), "block 4 is not on this pserver");
}

TEST_F(ServerTest, AnAdoptedTensorIsOptimizedForThatStepAndKeepsItsState) {
  const std::string program =
      "program { tensors { rule: RULE_ASSIGN } tensors {} tensors { rule: "
      "RULE_ASSIGN dtype: 'int64' } blocks { id: 3 size: 2 } }";
  Start(program);
  const auto commit = [](int step, const std::string& adopted) {
    return InRound(step,
                   "generation: 5 step: 1 commit { weight: 1 hyperparameters { groups { sgd {} } "
                   "groups { sgd { lr: 1 momentum: 0.5 } } adopted { " +
                       adopted + " } } }");
  };
  for (const auto& [adopted, error] : {std::pair("key: 3", "no tensor 3"),
                                       {"key: 1", "cannot be adopted"},
                                       {"key: 2", "cannot be adopted"},
                                       {"value: 2", "no optimizer 2"}}) {
    EXPECT_ERROR(Send(one, commit(1, adopted)), error);
    Tell(one = Open(), Join(1, 11, program));
  }
  const auto adopt = [&](int step) {
    for (const StreamId stream : {zero, one}) {
      Tell(stream, commit(step, "value: 1"));
      Tell(stream, InRound(step, kPush), {1, 2});
    }
  };
  adopt(1);
  EXPECT_THAT(values, ElementsAre(8, 16));
  PlayRound(2, "", "");
  EXPECT_THAT(values, ElementsAre(1, 1));
  adopt(3);
  EXPECT_THAT(values, ElementsAre(-2, -5));
}

TEST_F(ServerTest, APeerIsServedPagesOnlyOfTheVersionThatItAsksFor) {
  Start();
  FinishStep();
  values.clear();
  for (const char* other : {"generation: 5 step: 2", "generation: 6 step: 1"}) {
    EXPECT_OK(Send(Open(), absl::StrCat(other, " fetch_pages { blocks: 3 }")));
    EXPECT_EQ(result, wire::Response::RESULT_LOST);
  }
  EXPECT_TRUE(values.empty());
  EXPECT_OK(Send(Open(), "generation: 5 step: 1 fetch_pages { blocks: 3 }"));
  EXPECT_THAT(values, ElementsAre(7, 15));
}

TEST_F(ServerTest, CommitsMustAgree) {
  Start();
  Tell(zero, Commit("lr: 1"));
  Tell(one, Commit("lr: 2"));
  EXPECT_ERROR(Exit(), "but trainer 1 has {groups { sgd { lr: 2 } }}");
}

TEST_F(ServerTest, AGroupKeepsItsKindOfOptimizer) {
  Start();
  FinishStep();
  const std::string commit = "generation: 5 step: 2 commit { hyperparameters { groups { adam { ";
  EXPECT_ERROR(Send(zero, commit + "} } } }"), "group 0 has changed its kind of optimizer");
  EXPECT_ERROR(Send(one, commit + "beta2: 1 } } } }"), "beta must be from 0 to below 1");
}

TEST_F(ServerTest, NobodyWaitsForATrainerThatHasFinished) {
  Start();
  Tell(zero, "generation: 5 finish {}");
  Tell(one, Commit());
  EXPECT_ERROR(Exit(), "trainer 0 has finished, but trainer 1 began step 1");
}

struct FirstOfTwoServersTest : testing::Test, Harness {
  FirstOfTwoServersTest() : Harness({"a:1", "b:2"}) {}
};

TEST_F(FirstOfTwoServersTest, AStrayTrainerWithMoreReplicasDoesNotEndTheJob) {
  const auto with_copies = [](int copies, const std::string& join) {
    return Replace(join, kLayout,
                   absl::StrCat("layout { copies: ", copies, " ", kTwoPservers, "}"));
  };
  Tell(zero = Open(), with_copies(1, Join(0, 10)));
  Tell(one = Open(), with_copies(1, Join(1, 11)));
  Launch({10, 20});
  const StreamId stray = Open();
  Tell(stray, with_copies(2, Join(1, 12, absl::StrCat(kProgram, " replica: 3"))));
  for (int second = 0; second < 30; ++second) {
    Apply(server.Tick(now += absl::Seconds(1)));
    for (const StreamId stream : {zero, one}) Tell(stream, "heartbeat {}");
  }
  EXPECT_FALSE(outcome.has_value());
  EXPECT_THAT(closed[stray].message(), testing::HasSubstr("fewer replicas"));
  FinishStep();
  EXPECT_THAT(values, ElementsAre(7, 15));
}

TEST_F(ServerTest, ATaskMayOutliveItsPserver) {
  Start();
  for (const StreamId stream : {zero, one}) Tell(stream, Commit());
  Tell(zero, kPush, {1, 1});
  const Effects effects =
      server.Received(now, one, MakeFrame(std::string("share: 1 ") + kPush, {2, 4}));
  Tell(zero, "abort { reason: 'bad' }");
  ASSERT_TRUE(outcome.has_value());
  ASSERT_EQ(effects.tasks.size(), 1);
  EXPECT_OK(effects.tasks[0].run());
}

TEST_F(ServerTest, StreamsThatNeverJoinAreBounded) {
  Start();
  for (int i = 0; i < 40; ++i) Open();
  EXPECT_ERROR(closed[last_stream], "too many streams");
  now += absl::Seconds(11);
  FinishStep();
  Apply(server.Tick(now));
  EXPECT_ERROR(closed[one + 1], "did not join in time");
  EXPECT_FALSE(outcome);
}

TEST(ServerFuzzTest, DamagedMessagesNeverCrashIt) {
  const Frame samples[] = {
      MakeFrame(Join(0, 10)),
      MakeFrame(Join(1, 11)),
      MakeFrame(Commit()),
      MakeFrame(Commit("lr: 1 momentum: 0.5", "absent: 0 revisions { value: 1 }")),
      MakeFrame(Commit("lr: 1", "note: 'n' agenda: 'a' continues: true measure: true")),
      MakeFrame(kPush, {1, 2}),
      MakeFrame("share: 1 " + Commit()),
      MakeFrame(absl::StrCat("share: 1 ", kPush), {1, 2}),
      MakeFrame("generation: 5 fetch_pages { blocks: 3 }"),
      MakeFrame("resize { trainers: 1 pservers { id: 1 endpoint: 'b:2' } }"),
      MakeFrame("generation: 5 pause {}"),
      MakeFrame(absl::StrCat("roster { epoch: 1 trainers: 0 ", kLayout, " }")),
      MakeFrame("generation: 5 step: 1 pull { blocks: 3 }"),
      MakeFrame(kLoad, {1, 2}),
      MakeFrame("generation: 5 request { write_state { tensor { offset: 1 size: 1 plane: 1 } } }",
                {1}),
      MakeFrame("generation: 5 step: 1 global_norm { sum: 2 }"),
      MakeFrame("generation: 5 step: 1 finish {}")};
  std::mt19937 random(1);
  int updates = 0;
  for (int round = 0; round < 2000; ++round) {
    Harness harness;
    if (round % 4 != 0) harness.Start();
    StreamId streams[] = {harness.zero, harness.one};
    for (int i = 0; i < 60 && !harness.outcome; ++i) {
      const int trainer = random() % 2;
      if (streams[trainer] == 0 || !harness.closed[streams[trainer]].ok()) {
        streams[trainer] = harness.Open();
        if (random() % 4 != 0)
          harness.Apply(harness.server.Received(harness.now, streams[trainer], samples[trainer]));
      }
      Frame frame = samples[random() % std::size(samples)];
      if (random() % 2)
        frame.header[random() % frame.header.size()] = random() % 2 ? random() : random() % 4;
      harness.Apply(harness.server.Received(harness.now, streams[trainer], frame));
    }
    updates += !harness.values.empty();
  }
  EXPECT_GT(updates, 100) << "the fuzzer no longer gets as far as an update";
}

}  // namespace
}  // namespace gradwire::pserver
