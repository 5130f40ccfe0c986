#include "cli/benchmark_report.h"

#include <algorithm>

#include "cli/output.h"
#include "cli/page.h"
#include "lib/commands/phase_figures.h"

namespace pt2 {
namespace {

using pt2kit::BenchmarkReport;
using pt2kit::GateReport;
using pt2kit::Phase;

void print_forward(const Page& page, const pt2kit::ForwardReport& forward) {
  constexpr size_t kMostRows = 15;
  page.text(fmt::format("forward: p50 {}, p90 {}, p99 {}, {:.1f} runs/s, over {}", seconds_text(forward.p50_seconds),
                        seconds_text(forward.p90_seconds), seconds_text(forward.p99_seconds), forward.runs_per_second,
                        counted(forward.runs, "run")));
  if (forward.old_answers > 0)
    page.text(fmt::format("swap: {} from the old weights, {} from the new", counted(forward.old_answers, "answer"),
                          count_text(forward.new_answers)));
  for (const auto& [title, rows] :
       {std::pair("operator", &forward.by_operator), std::pair("module", &forward.by_module)}) {
    if (rows->empty()) continue;
    double total = 0;
    for (const pt2kit::ProfileRow& row : *rows) total += row.seconds;
    Table table("lrrr", {title, "calls", "time", "share"});
    for (size_t i = 0; i < std::min(rows->size(), kMostRows); ++i) {
      const pt2kit::ProfileRow& row = (*rows)[i];
      table.add({row.name, count_text(row.calls), seconds_text(row.seconds),
                 fmt::format("{:.1f}%", 100 * row.seconds / total)});
    }
    page.table(table);
  }
  for (const std::string& failure : forward.failures) page.text("failed: " + failure);
}

}  // namespace

void print_benchmark(const BenchmarkReport& report, bool markdown) {
  const std::optional<GateReport>& gate = report.gate;
  const Page page(markdown);
  page.text("machine: " + report.hardware);
  page.text("workload: " + report.workload);
  Table table("lrrrrl", {"phase", "median", "spread", "GB/s", "peak memory", "of ceiling"});
  for (const Phase& phase : report.phases) {
    const auto share = share_of_ceiling(report, phase);
    table.add({phase.name, seconds_text(phase.median()), fmt::format("±{:.0f}%", 100 * spread_of(phase)),
               phase.bytes == 0 ? "" : fmt::format("{:.2f}", rate_of(phase) / 1e9),
               phase.peak_memory_bytes == 0 ? "" : bytes_text(phase.peak_memory_bytes),
               share ? fmt::format("{:.0f}% of {}", 100 * *share, phase.ceiling) : ""});
  }
  page.table(table);
  std::vector<std::string> ceilings;
  for (const Phase& ceiling : report.ceilings)
    ceilings.push_back(fmt::format("{} {:.2f} GB/s", ceiling.name, rate_of(ceiling) / 1e9));
  page.text("ceilings: " + listed(ceilings));
  if (report.forward) print_forward(page, *report.forward);
  if (!gate) return;
  Table verdicts("lrrrl", {"phase", "baseline", "now", "change", "verdict"});
  for (const pt2kit::PhaseVerdict& phase : gate->phases) {
    verdicts.add({phase.name, seconds_text(phase.baseline_seconds), seconds_text(phase.seconds),
                  fmt::format("{:+.1f}%", 100 * (phase.seconds / phase.baseline_seconds - 1)),
                  verdict_text(phase.verdict)});
  }
  page.table(verdicts);
  page.text(fmt::format(
      "verdict: {}{}", verdict_text(gate->verdict),
      gate->verdict == pt2kit::Verdict::inconclusive ? " (cannot tell; more --repetitions would help)" : ""));
}

}  // namespace pt2
