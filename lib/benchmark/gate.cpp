#include "lib/benchmark/gate.h"

#include <algorithm>
#include <cmath>

#include "formats/io/file.h"
#include "formats/io/json.h"
#include "formats/support/text.h"
#include "lib/benchmark/samples.h"

namespace pt2kit {
namespace {

constexpr int64_t kBaselineFormatVersion = 1;

double seconds_of(const Json& row) {
  const std::map<std::string, double> units = {{"ns", 1e-9}, {"us", 1e-6}, {"ms", 1e-3}, {"s", 1}};
  const auto unit = units.find(to_text(row.at("time_unit")));
  const auto time = row.at("real_time").get<double>();
  if (unit == units.end() || !(time >= 0) || !std::isfinite(time))
    fail_invalid("a row has no usable real_time and time_unit");
  return time * unit->second;
}

}  // namespace

Baseline read_baseline(const Path& path) {
  const Json document = read_json(*open_bytes(path));
  return reading_json(path.string(), [&] {
    if (!member_or_null(document, "benchmarks").is_array())
      fail_invalid("it is not the output of 'pt2 benchmark --json'");
    if (const Json& version = member_or_null(document, "format_version");
        !version.is_null() && version != kBaselineFormatVersion) {
      fail_invalid("baseline version {} is not one that this pt2kit knows; upgrade pt2kit", dump_json(version));
    }
    Baseline report;
    const auto context = [&](std::string_view key) {
      const Json& value = member_or_null(member_or_null(document, "context"), key);
      return value.is_null() ? "unknown" : to_text(value);
    };
    report.hardware = context("hardware");
    report.workload = context("workload");
    for (const Json& row : document.at("benchmarks")) {
      if (row.at("run_type") != "iteration") continue;
      const std::string& name = to_text(row.at("run_name"));
      const auto known = std::ranges::find(report.phases, name, &Phase::name);
      (known != report.phases.end() ? *known : report.phases.emplace_back(Phase{name, {}}))
          .seconds.push_back(seconds_of(row));
    }
    return report;
  });
}

GateReport compare_runs(const Baseline& baseline, const BenchmarkReport& current, const GateOptions& options,
                        std::vector<std::string>& warnings) {
  GateReport report;
  Faults faults;
  const auto compare = [&](std::string_view what, const std::string& before, const std::string& now) {
    if (before == now) return;
    const std::string text = fmt::format("the baseline's {} is \"{}\", and this run's is \"{}\"", what, before, now);
    if (options.ignore_mismatch) return warnings.push_back(text);
    faults.add("{}", text);
    faults.advise("Record a new baseline, or compare anyway with --ignore-mismatch.");
  };
  compare("hardware", baseline.hardware, current.hardware);
  compare("workload", baseline.workload, current.workload);
  std::vector<std::string> shared;
  for (const Phase& phase : current.phases) {
    const auto old = std::ranges::find(baseline.phases, phase.name, &Phase::name);
    if (old == baseline.phases.end() || old->seconds.empty()) continue;
    shared.push_back(phase.name);
    if (!options.phases.empty() && !matches_any(options.phases, phase.name)) continue;
    report.phases.push_back({phase.name, old->median(), phase.median(),
                             judge_samples(old->seconds, phase.seconds, options.max_regression_percent)});
    report.verdict = std::max(report.verdict, report.phases.back().verdict);
  }
  for (const std::string& wanted : options.phases) {
    if (std::ranges::none_of(shared, [&](const std::string& name) { return matches_any({wanted}, name); })) {
      faults.add("--gate {}: the phases that both runs have are {}", wanted, join(shared, ", "));
    }
  }
  if (shared.empty()) faults.add("the two runs have no phase in common");
  faults.refuse_if_any("cannot compare with the baseline");
  return report;
}

}  // namespace pt2kit
