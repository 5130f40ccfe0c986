#include <unistd.h>
#include <array>
#include <ctime>
#include "formats/support/fail.h"
#include "lib/commands/phase_figures.h"
#include "lib/commands/report_json.h"
#include "lib/commands/requests.h"

namespace pt2kit {
namespace {

void add_rows(const BenchmarkReport& report, const Phase& phase, size_t family, Json& rows) {
  const auto row = [&](const std::string& name, const char* type, double seconds) {
    // Only wall time is measured, and Google Benchmark's tools want both.
    Json json = {{"name", name},
                 {"family_index", family},
                 {"per_family_instance_index", 0},
                 {"run_name", phase.name},
                 {"run_type", type},
                 {"repetitions", phase.seconds.size()},
                 {"threads", 1},
                 {"iterations", 1},
                 {"real_time", seconds * 1e3},
                 {"cpu_time", seconds * 1e3},
                 {"time_unit", "ms"}};
    if (phase.bytes > 0) json["bytes_per_second"] = json_number(static_cast<double>(phase.bytes) / seconds);
    return json;
  };
  for (size_t i = 0; i < phase.seconds.size(); ++i)
    rows.emplace_back(row(phase.name, "iteration", phase.seconds[i]))["repetition_index"] = i;
  Json& median = rows.emplace_back(row(phase.name + "_median", "aggregate", phase.median()));
  median.update({{"aggregate_name", "median"},
                 {"aggregate_unit", "time"},
                 {"spread", json_number(spread_of(phase))},
                 {"peak_memory_bytes", phase.peak_memory_bytes}});
  if (const auto share = share_of_ceiling(report, phase))
    median.update({{"ceiling", phase.ceiling}, {"share_of_ceiling", json_number(*share)}});
}

Json json_context(const BenchmarkReport& report) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  std::array<char, 32> date{};
  const std::time_t now = std::time(nullptr);
  std::tm utc{};
  std::strftime(date.data(), date.size(), "%FT%T+00:00", gmtime_r(&now, &utc));
  const Machine& machine = report.machine;
  return {{"date", date.data()},
          {"host_name", host.data()},
          {"executable", "pt2"},
          {"library_version", PT2KIT_VERSION},
          {"json_schema_version", 1},
          {"num_cpus", machine.cores},
          {"mhz_per_cpu", machine.megahertz},
          {"caches", Json::array()},
          {"cpu", machine.cpu},
          {"memory_bytes", machine.memory_bytes},
          {"gpus", machine.gpus},
          {"hardware", report.hardware},
          {"workload", report.workload}};
}

Json json_forward(const ForwardReport& forward) {
  const auto profile = [](const std::vector<ProfileRow>& rows) {
    Json list = Json::array();
    for (const ProfileRow& row : rows)
      list.push_back({{"name", row.name}, {"calls", row.calls}, {"seconds", row.seconds}});
    return list;
  };
  return {{"runs", forward.runs},
          {"p50_seconds", forward.p50_seconds},
          {"p90_seconds", forward.p90_seconds},
          {"p99_seconds", forward.p99_seconds},
          {"runs_per_second", forward.runs_per_second},
          {"old_answers", forward.old_answers},
          {"new_answers", forward.new_answers},
          {"failures", forward.failures},
          {"by_operator", profile(forward.by_operator)},
          {"by_module", profile(forward.by_module)}};
}

}  // namespace

void BenchmarkRequest::declare(OptionSet& set) {
  set.text("TARGET", "", archive, "An archive; without --forward, a checkpoint too", OptionSet::Times::required);
  set.list("--delta", "DELTA", options.deltas, "Time preparing and committing it");
  set.count("--repetitions", options.repetitions, 1, "Samples of each phase; by default, 10");
  set.flag("--cold", options.cold, "Drop the files from the page cache each time");
  set.text("--baseline", "FILE", gate.baseline, "Compare with an earlier --json output");
  set.percent("--max-regression", max_regression, "The percentage that a median may worsen; by default, 10");
  set.list("--gate", "PHASE", gate.phases, "Compare only these phases");
  set.flag("--fail-inconclusive", fail_inconclusive, "Exit 1 when the comparison cannot tell");
  set.flag("--ignore-mismatch", gate.ignore_mismatch, "Accept a baseline of other hardware or another workload");
  set.flag("--forward", runs_forward, "Run the model too; a compiled package's code is run");
  set.count("--concurrency", forward.concurrency, 1, "Callers that run at once");
  set.flag("--profile", forward.profile, "List time by operator and by module");
  set.shard(options.load.shard);
  set.text("--save-outputs", "FILE", forward.save_outputs, "Write the outputs as safetensors");
  set.text("--expect-outputs", "FILE", forward.expect_outputs, "Exit 1 if the outputs differ from these");
  set.number("--atol", atol, "Absolute tolerance for that; by default, 1e-5");
  set.number("--rtol", rtol, "Relative tolerance for that; by default, 1e-4");
  set.forward(options.load, options.delta, forward);
}

void BenchmarkRequest::run(const Execution& execution) {
  if (gate.baseline.empty() && (max_regression || !gate.phases.empty() || fail_inconclusive || gate.ignore_mismatch))
    fail_usage("--max-regression, --gate, --fail-inconclusive and --ignore-mismatch need --baseline FILE");
  if (!runs_forward &&
      (forward.batch_size != 0 || forward.concurrency != 1 || forward.profile || !forward.libraries.empty() ||
       !forward.save_outputs.empty() || !forward.expect_outputs.empty() || !options.load.inputs.empty())) {
    fail_usage("the flags for running the model need --forward");
  }
  if ((atol || rtol) && forward.expect_outputs.empty()) fail_usage("--atol and --rtol need --expect-outputs FILE");
  gate.max_regression_percent = max_regression.value_or(gate.max_regression_percent);
  forward.atol = atol.value_or(forward.atol);
  forward.rtol = rtol.value_or(forward.rtol);
  if (runs_forward) options.forward = forward;
  if (!gate.baseline.empty()) options.gate = gate;
  share_with_delta(options.load, options.delta);
  report = benchmark(archive, options, execution);
}

Json BenchmarkRequest::json() const {
  // The document has Google Benchmark's form, with pt2kit's own keys added.
  const std::optional<GateReport>& judged = report.gate;
  Json rows = Json::array();
  for (size_t i = 0; i < report.phases.size(); ++i) add_rows(report, report.phases[i], i, rows);
  Json ceilings = Json::array();
  for (const Phase& ceiling : report.ceilings)
    ceilings.push_back({{"name", ceiling.name}, {"bytes_per_second", json_number(rate_of(ceiling))}});
  Json verdicts = Json::array();
  for (const PhaseVerdict& phase : judged ? judged->phases : std::vector<PhaseVerdict>()) {
    verdicts.push_back({{"name", phase.name},
                        {"baseline_seconds", phase.baseline_seconds},
                        {"seconds", phase.seconds},
                        {"verdict", verdict_text(phase.verdict)}});
  }
  return {{"context", json_context(report)},
          {"verdict", judged ? Json(verdict_text(judged->verdict)) : Json()},
          {"gate", std::move(verdicts)},
          {"ceilings", std::move(ceilings)},
          {"forward", report.forward ? json_forward(*report.forward) : Json()},
          {"warnings", report.warnings},
          {"benchmarks", std::move(rows)}};
}

}  // namespace pt2kit
