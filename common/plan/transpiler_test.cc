#include "common/plan/transpiler.h"

#include "common/base/testing.h"

namespace gradwire {
namespace {

v1::Program WithSizes(const std::vector<int64_t>& sizes) {
  v1::Program program;
  for (const int64_t size : sizes) {
    v1::Parameter& parameter = *program.add_parameters();
    parameter.set_name(absl::StrCat("p", program.parameters_size()));
    parameter.add_shape(size);
  }
  return program;
}

std::vector<uint64_t> Loads(const v1::Plan& plan) {
  std::vector<uint64_t> loads;
  for (const v1::PserverProgram& pserver : plan.pservers()) {
    loads.push_back(0);
    for (const v1::Block& block : pserver.blocks()) loads.back() += block.size();
  }
  return loads;
}

TEST(TranspilerTest, TheCutIgnoresTheCluster) {
  for (const int pservers : {1, 2, 7}) {
    for (const auto placement : {Placement::kBalanced, Placement::kRoundRobin, Placement::kHash}) {
      const v1::Plan plan = Must(Transpile(WithSizes({7, 3, 1}), {pservers, 14, placement}));
      std::vector<std::string> blocks(5);
      for (int i = 0; i < pservers; ++i) {
        for (const v1::Block& block : plan.pservers(i).blocks()) {
          EXPECT_EQ(block.pserver(), static_cast<uint32_t>(i));
          absl::StrAppend(&blocks.at(block.id()), block.tensor(), ":", block.offset(), "+",
                          block.size());
        }
      }
      EXPECT_THAT(blocks, testing::ElementsAre("0:0+3", "0:3+3", "0:6+1", "1:0+3", "2:0+1"));
    }
  }
}

TEST(TranspilerTest, BalancesBytesWhereRoundRobinCannot) {
  const v1::Program program = WithSizes({100, 1, 100, 1});
  EXPECT_THAT(Loads(Must(Transpile(program, {.pservers = 2}))), testing::ElementsAre(101, 101));
  EXPECT_THAT(Loads(Must(Transpile(program, {.pservers = 2, .placement = Placement::kRoundRobin}))),
              testing::ElementsAre(200, 2));
}

TEST(TranspilerTest, CutsATensorOfMoreThanFourBillionElements) {
  const int64_t size = (int64_t{1} << 32) + 5;
  const v1::Plan plan = Must(Transpile(WithSizes({size}), {}));
  EXPECT_EQ(plan.trainer().blocks().rbegin()->offset(), uint64_t{1} << 32);
  EXPECT_THAT(Loads(plan), testing::ElementsAre(size));
}

TEST(TranspilerTest, RefusesWhatCannotBePlanned) {
  EXPECT_ERROR(Transpile(WithSizes({1 << 21}), {.block_bytes = 4}), "raise --block_bytes");
  EXPECT_ERROR(Transpile(WithSizes({-1}), {}), "parameter p1");
  EXPECT_ERROR(Transpile(WithSizes({1}), {.pservers = 0}), "pservers, not 0");
  EXPECT_ERROR(Transpile(WithSizes({1}), {.block_bytes = 3}), "bytes, not 3");
}

TEST(TranspilerTest, TensorsTakeTheirTurnsInTheOrderOfTheirFirstUse) {
  v1::Program program;
  for (const char* name : {"unused", "late", "early"}) program.add_parameters()->set_name(name);
  for (const char* name : {"early", "late", "early"}) program.add_nodes()->add_inputs(name);
  EXPECT_THAT(Must(Transpile(program, {})).pservers(0).turns(), testing::ElementsAre(3, 2, 1));
}

}  // namespace
}  // namespace gradwire
