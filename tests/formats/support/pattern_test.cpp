#include "formats/support/pattern.h"
#include <regex>
#include "tests/support/check.h"

namespace pt2kit::test {
namespace {

std::string random_expression(Random& random, int depth) {
  constexpr std::array kAtoms = {"a",   "b",    "1",    "\\.", ".",           "\\d",
                                 "\\w", "[ab]", "[^.]", "\\_", "[[:digit:]]", "\\x61"};
  constexpr std::array kRepeats = {"", "", "", "*", "+", "?", "+?", "{1,2}"};
  std::string text = depth == 0 && random() % 5 == 0 ? "^" : "";
  for (int64_t left = pick(random, 1, 3); left > 0; --left) {
    const uint64_t choice = depth < 2 ? random() % 10 : 9;
    if (choice < 2) text += "(" + random_expression(random, depth + 1) + ")";
    if (choice == 2) text += "(?:" + random_expression(random, depth + 1) + "|" + random_expression(random, 2) + ")";
    if (choice == 3) text += (random() % 2 == 0 ? "(?=" : "(?!") + random_expression(random, 2) + ")";
    if (choice > 3) text += std::string(kAtoms[random() % kAtoms.size()]) + kRepeats[random() % kRepeats.size()];
  }
  return text + (depth == 0 && random() % 5 == 0 ? "$" : "");
}

TEST_CASE("a pattern matches and replaces as std::regex does") {
  constexpr std::array kReplacements = {"", "x", "$1", "<$2$1>", "$&$&", "$$1", "$`", "$'", "$12", "$x$", "$0"};
  Random random(31);
  for (int round = 0; round < 1500; ++round) {
    const std::string text = random_expression(random, 0);
    const std::string replacement = kReplacements[random() % kReplacements.size()];
    std::string name;
    for (int64_t left = pick(random, 0, 8); left > 0; --left) name += "ab1._"[random() % 5];
    INFO(text, " on ", name, " with ", replacement);
    const Pattern ours(text, fail_usage);
    const std::regex theirs(text);
    REQUIRE(ours.replace(name, replacement) == std::regex_replace(name, theirs, replacement));
    REQUIRE(ours.matches_whole(name) == std::regex_match(name, theirs));
  }
}

TEST_CASE("a group may be written as Python writes it, and may refer back") {
  CHECK(Pattern(R"(h\.(\d+)\.(\w+)\.\2)", fail_usage).replace("h.12.mlp.mlp.w", R"(\2s.\1)") == "mlps.12.w");
}

TEST_CASE("a pattern that is malformed or takes exponential time is an error") {
  CHECK_FAILS_AS(Pattern("(a", fail_usage), usage, "'(a' is not a regular expression");
  CHECK_FAILS_AS(Pattern("(*LIMIT_MATCH=4000000000)a", fail_invalid), invalid, "not a regular expression");
  CHECK_FAILS_AS(Pattern("(a+)+$", fail_usage).replace(std::string(80, 'a') + "!", ""), invalid, "past the limit");
}

}  // namespace

}  // namespace pt2kit::test
