#include "lib/benchmark/samples.h"

#include "tests/support/check.h"

namespace pt2kit::test {
namespace {

TEST_CASE("the gate needs both a worse median and samples that separate") {
  const std::vector<double> baseline = {10, 11, 9, 10, 12, 8};
  CHECK(judge_samples(baseline, {15, 16, 14, 15, 17, 13}, 20) == Verdict::regression);
  CHECK(judge_samples(baseline, {15, 16, 14, 15, 17, 13}, 60) == Verdict::pass);
  CHECK(judge_samples(baseline, {7, 8, 30, 13, 14, 9, 15}, 20) == Verdict::inconclusive);
  CHECK(judge_samples(baseline, {10, 10, 9, 11, 500, 900, 10}, 20) == Verdict::pass);
  CHECK(judge_samples({1, 1}, {100, 100}, 20) == Verdict::inconclusive);
  CHECK(quantile({4, 1, 3, 2}, 0.5) == 2.5);
}

TEST_CASE("noise alone is seldom called a regression, even with no threshold") {
  Random random(7);
  const auto draw = [&] {
    std::vector<double> samples(10);
    for (double& sample : samples) sample = std::lognormal_distribution<double>(0, 0.5)(random);
    return samples;
  };
  int alarms = 0;
  for (int round = 0; round < 2000; ++round) alarms += judge_samples(draw(), draw(), 0) == Verdict::regression ? 1 : 0;
  CHECK(alarms < 2000 * 6 / 100);
}

}  // namespace
}  // namespace pt2kit::test
