#include "lib/match/name_matcher.h"
#include "lib/match/ties.h"
#include "tests/support/check.h"
#include "tests/support/targets.h"

namespace pt2kit::test {
namespace {

using Names = std::vector<std::string>;

Target target_with(const Names& names) {
  Target target;
  for (const std::string& name : names) add_weight(target, name, {0});
  return target;
}

/// For each name, the weight that it matches, "skipped" or "unknown".
Names matches_in(const Target& target, const Names& names, const NameRules& rules = {}, const std::string& model = {}) {
  Faults faults;
  Names notes;
  Names found;
  for (const NameMatch& match :
       NameMatcher(QuantizedIndex(target), target.select_models(model), rules).match(names, faults, notes))
    found.push_back(match.id ? target.label_of(*match.id) : match.skipped ? "skipped" : "unknown");
  faults.refuse_if_any("no match");
  return found;
}

TEST_CASE("wrapper prefixes are dropped only as far as is needed") {
  const Target target = target_with({"w", "module.w", "layer.b"});
  CHECK(matches_in(target, {"w", "module.w", "x"}) == Names{"w", "module.w", "unknown"});
  CHECK(matches_in(target, {"module.w", "module.module.w", "module.layer.b"}) == Names{"w", "module.w", "layer.b"});
  CHECK(matches_in(target, {"layer._orig_mod.b", "_orig_mod.w"}) == Names{"layer.b", "w"});
}

TEST_CASE("of two names for one weight the less changed wins, and equals are refused") {
  const Target target = target_with({"w"});
  CHECK(matches_in(target, {"_orig_mod.w", "w"}) == Names{"unknown", "w"});
  CHECK(matches_in(target, {"w", "_orig_mod.w"}) == Names{"w", "unknown"});
  CHECK_FAILS(matches_in(target, {"a.w", "b.w"}, {.rename = {{"a.", ""}, {"b.", ""}}}), "both a.w and b.w");
}

TEST_CASE("the longest prefix renames, patterns follow, and a name that needs no rule survives them") {
  const Target target = target_with({"x.weight", "y.weight", "a.kept"});
  const NameRules rules{.rename = {{"a.", "x."}, {"a.b.", "y."}}, .rename_regex = {{"gamma$", "weight"}}};
  CHECK(matches_in(target, {"a.gamma", "a.b.gamma", "a.kept"}, rules) == Names{"x.weight", "y.weight", "a.kept"});
}

TEST_CASE("a glob may speak of either side's name") {
  const Target target = target_with({"new.a", "new.b"});
  for (const char* glob : {"old.a", "new.a"}) {
    CHECK(matches_in(target, {"old.a", "old.b", "old.c"}, {.rename = {{"old", "new"}}, .only = {glob}}) ==
          Names{"new.a", "skipped", "skipped"});
    CHECK(matches_in(target, {"old.a", "old.b"}, {.rename = {{"old", "new"}}, .exclude = {glob}}) ==
          Names{"skipped", "new.b"});
  }
}

TEST_CASE("a name that two models hold needs its model") {
  Target target = target_with({"w"});
  target.models.push_back({.name = "other"});
  add_weight(target, "w", {0});
  CHECK_FAILS(matches_in(target, {"w"}), "could be model:w or other:w");
  CHECK(matches_in(target, {"other:w"}) == Names{"other:w"});
  CHECK(matches_in(target, {"w", "model:w"}, {}, "other") == Names{"other:w", "skipped"});
}

TEST_CASE("ties reach along a chain, in any order") {
  const Target target = target_with({"a", "b", "c", "d", "e"});
  const NameRules rules{.ties = {{"e", "d"}, {"b", "a"}, {"d", "b"}}};
  const LogicalWeights logical(target);
  const TieGroups ties = find_ties(logical, {0}, NameMatcher(logical.quantized(), {0}, rules), rules).all;
  CHECK(ties.group_of({0, 4}) == std::vector<WeightId>{{0, 0}, {0, 1}, {0, 3}, {0, 4}});
  CHECK(ties.first_of({0, 3}) == WeightId{0, 0});
  CHECK_FALSE(ties.is_tied({0, 2}));
}

}  // namespace
}  // namespace pt2kit::test
