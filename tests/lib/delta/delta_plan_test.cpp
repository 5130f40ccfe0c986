#include "lib/delta/delta_plan.h"
#include "lib/checks/judge.h"
#include "tests/support/check.h"
#include "tests/support/targets.h"

namespace pt2kit::test {
namespace {

struct Patching {
  Patching() {
    add_weight(target, "a", {1, 2, 3});
    add_weight(target, "b", {4, 5, 6});
  }

  void add(const std::vector<TestTensor>& tensors, const std::map<std::string, std::string>& metadata = {}) {
    deltas.push_back(write_tensors(folder / std::to_string(deltas.size()), tensors, metadata));
  }

  Plan plan() {
    Plan result(target, {0});
    plan_deltas(operation, result, deltas, options);
    return result;
  }

  TemporaryFolder folder;
  Target target;
  DeltaPaths deltas;
  DeltaOptions options;
  Operation operation{{}};
};

TEST_CASE_FIXTURE(Patching, "a later delta overrides an earlier one, and --tie passes both on") {
  add({floats_named("a", {7, 8, 9})});
  add({floats_named("a.values", {0}), {"a.indices", DType::int32, {1}, packed<int32_t>({1})}});
  CHECK(planned_floats(plan(), 0) == Floats{7, 0, 9});
  CHECK(planned_floats(plan(), 1) == Floats{4, 5, 6});
  options.names.ties = {{"b", "a"}};
  CHECK(planned_floats(plan(), 1) == Floats{7, 0, 9});
}

TEST_CASE_FIXTURE(Patching, "versions must follow one another") {
  target.provenance.version = "1";
  add({floats_named("a", {0, 0, 0})}, {{kBaseVersionKey, "1"}, {kVersionKey, "2"}});
  CHECK(plan().provenance.version == "2");
  add({floats_named("a", {0, 0, 0})}, {{kBaseVersionKey, "3"}, {kVersionKey, "4"}});
  CHECK_FAILS_AS(plan(), wrong_base, "is for version 3, but the weights are at version 2");
}

TEST_CASE_FIXTURE(Patching, "an unknown name is refused unless it is to be ignored") {
  add({floats_named("a", {0, 0, 0}), floats_named("z", {0})});
  CHECK_FAILS_AS(plan(), refused, "z: ");
  options.ignore_unknown = true;
  Plan lenient = plan();
  judge(lenient, {});
  CHECK(lenient.report.unused == std::vector<std::string>{"z"});
  CHECK(lenient.report.unchanged == std::vector<std::string>{"b"});
}

}  // namespace
}  // namespace pt2kit::test
