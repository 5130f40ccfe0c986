#include "lib/fill/fill.h"
#include "lib/checks/judge.h"
#include "tests/support/check.h"
#include "tests/support/targets.h"

namespace pt2kit::test {
namespace {

struct Filling {
  /// Each element of `sources` is one file.
  Plan plan(const std::vector<std::vector<TestTensor>>& sources) {
    for (const auto& tensors : sources)
      options.weights.push_back(write_tensors(folder / std::to_string(options.weights.size()), tensors));
    Plan result(target, {0});
    plan_fill(operation, result, options);
    return result;
  }

  TemporaryFolder folder;
  Target target;
  MaterializeOptions options;
  Operation operation{{}};
};

TEST_CASE_FIXTURE(Filling, "the later source wins, other weights are kept, and the target itself stays as it was") {
  add_placeholder(target, "a", 2);
  add_placeholder(target, "b", 1);
  add_weight(target, "c", {9});
  const Plan filled = plan({{floats_named("a", {1, 2}), floats_named("b", {3})}, {floats_named("a", {4, 5})}});
  CHECK(planned_floats(filled, 0) == Floats{4, 5});
  CHECK(planned_floats(filled, 1) == Floats{3});
  CHECK(planned_floats(filled, 2) == Floats{9});
  CHECK(filled.restructured == std::set<size_t>{0});
  CHECK_FALSE(filled.result().at({0, 0}).is_placeholder());
  CHECK(target.at({0, 0}).is_missing());
}

TEST_CASE_FIXTURE(Filling, "tied placeholders share one new storage") {
  add_placeholder(target, "a", 1);
  add_placeholder(target, "b", 1);
  options.names.ties = {{"a", "b"}};
  const Plan filled = plan({{floats_named("b", {7})}});
  CHECK(filled.result().storages.size() == 1);
  CHECK(planned_floats(filled, 0) == Floats{7});
}

TEST_CASE_FIXTURE(Filling, "a placeholder takes the values of the weight that it is tied to") {
  add_weight(target, "a", {6});
  add_placeholder(target, "b", 1);
  options.names.ties = {{"b", "a"}};
  CHECK(planned_floats(plan({}), 1) == Floats{6});
}

TEST_CASE_FIXTURE(Filling, "a source that contradicts a tie is refused once its values are seen") {
  add_weight(target, "a", {0});
  add_tied_name(target, "b");
  Plan filled = plan({{floats_named("a", {1}), floats_named("b", {2})}});
  planned_floats(filled, 0);
  CHECK_FAILS_AS(judge(filled, {}), refused, "different values");
}

TEST_CASE_FIXTURE(Filling, "an xl storage is adopted as it is, and keeps the version") {
  add_weight(target, "a", {5}).content = Weight::Content::placeholder;
  target.storages[0].is_xl = true;
  target.provenance.version = "3";
  const Plan adopted = plan({});
  CHECK(adopted.changes.empty());
  CHECK(adopted.provenance.version == "3");
  CHECK_FALSE(plan({{floats_named("a", {1})}}).provenance.version);
}

TEST_CASE_FIXTURE(Filling, "what cannot be filled is refused by name") {
  add_placeholder(target, "a", 1);
  add_weight(target, "b", {0, 0});
  SUBCASE("no values") { CHECK_FAILS(plan({}), "a: no values"); }
  SUBCASE("a shape") { CHECK_FAILS(plan({{floats_named("a", {1, 2})}}), "a: expected shape [1], found [2]"); }
  SUBCASE("a tie") {
    options.names.ties = {{"a", "b"}};
    CHECK_FAILS(plan({}), "shapes [1] and [2] differ");
  }
  SUBCASE("leftovers") {
    options.strict = true;
    const std::string message = error_of([&] { plan({{floats_named("a", {1}), floats_named("z", {1})}}); });
    check_mentions(message, "z: no tensor of the archive takes it");
    check_mentions(message, "b: no source replaces it");
  }
}

}  // namespace
}  // namespace pt2kit::test
