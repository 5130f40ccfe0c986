#include <unistd.h>

#include "cli/benchmark_report.h"
#include "cli/command.h"
#include "cli/output.h"

namespace pt2 {
namespace {

/// Returns only if this process already has the C++ runtime that libtorch needs, or has tried to get it.
void restart_with_runtime(char** arguments) {
  const std::string runtime = pt2kit::runtime_to_preload();
  const char* given = secure_getenv("LD_PRELOAD");
  const std::string preloaded = given != nullptr ? given : "";
  if (runtime.empty() || preloaded.find(runtime) != std::string::npos) return;
  const std::string wanted = preloaded.empty() ? runtime : preloaded + ":" + runtime;
  setenv("LD_PRELOAD", wanted.c_str(), 1);  // NOLINT(concurrency-mt-unsafe): there is one thread so far.
  execv(std::filesystem::read_symlink("/proc/self/exe").c_str(), arguments);
}

class Benchmark final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.describe("Time loading, deltas and inference; exit 1 on a regression",
                   "pt2 benchmark model.pt2 --delta step.safetensors --baseline main.json");
    flags.text("ARCHIVE", "", archive_, "A .pt2 file or its folder", Flags::Times::required);
    flags.list("--delta", "DELTA", options_.deltas, "Time preparing and committing it");
    flags.count("--repetitions", options_.repetitions, 1, "Samples of each phase; by default, 10");
    flags.flag("--cold", options_.cold, "Drop the files from the page cache each time");
    flags.flag("--markdown", markdown_, "Print Markdown, for a CI summary");
    flags.text("--baseline", "FILE", gate_.baseline, "Compare with an earlier --json output");
    flags.percent("--max-regression", max_regression_, "The percentage that a median may worsen; by default, 10");
    flags.list("--gate", "PHASE", gate_.phases, "Compare only these phases");
    flags.flag("--fail-inconclusive", fail_inconclusive_, "Exit 1 when the comparison cannot tell");
    flags.flag("--ignore-mismatch", gate_.ignore_mismatch, "Accept a baseline of other hardware or another workload");
    flags.flag("--forward", runs_forward_, "Run the model too; a compiled package's code is run");
    flags.count("--batch-size", forward_.batch_size, 1, "Tile the inputs along their dynamic first dimension");
    flags.count("--concurrency", forward_.concurrency, 1, "Callers that run at once");
    flags.flag("--profile", forward_.profile, "List time by operator and by module");
    flags.list("--load-library", "FILE", forward_.libraries, "Load a library of custom operators");
    flags.text("--save-outputs", "FILE", forward_.save_outputs, "Write the outputs as safetensors");
    flags.text("--expect-outputs", "FILE", forward_.expect_outputs, "Exit 1 if the outputs differ from these");
    flags.number("--atol", atol_, "Absolute tolerance for that; by default, 1e-5");
    flags.number("--rtol", rtol_, "Relative tolerance for that; by default, 1e-4");
    flags.flag("--allow-nan", options_.delta.allow_nan, "Let the delta bring in NaNs");
    flags.flag("--ignore-unknown", options_.delta.ignore_unknown, "Skip the delta's names that the archive lacks");
    flags.load_with_inputs(options_.load);
  }

  Status run(const Context& context) override {
    complete_options(context);
    if (runs_forward_) restart_with_runtime(context.arguments);
    const pt2kit::BenchmarkReport report = pt2kit::benchmark(archive_, options_, context.execution);
    print_warnings(report.warnings);
    context.json ? print_benchmark_json(report) : print_benchmark(report, markdown_);
    const auto& gate = report.gate;
    const bool too_slow =
        gate && gate->verdict >= (fail_inconclusive_ ? pt2kit::Verdict::inconclusive : pt2kit::Verdict::regression);
    return too_slow || (report.forward && !report.forward->failures.empty()) ? Status::no : Status::done;
  }

  bool writes_files() const override { return !forward_.save_outputs.empty(); }

 private:
  void complete_options(const Context& context) {
    if (context.json && markdown_) fail_usage("give --json or --markdown, not both");
    if (gate_.baseline.empty() &&
        (max_regression_ || !gate_.phases.empty() || fail_inconclusive_ || gate_.ignore_mismatch))
      fail_usage("--max-regression, --gate, --fail-inconclusive and --ignore-mismatch need --baseline FILE");
    if (!runs_forward_ &&
        (forward_.batch_size != 0 || forward_.concurrency != 1 || forward_.profile || !forward_.libraries.empty() ||
         !forward_.save_outputs.empty() || !forward_.expect_outputs.empty() || !options_.load.inputs.empty())) {
      fail_usage("the flags for running the model need --forward");
    }
    if ((atol_ || rtol_) && forward_.expect_outputs.empty()) fail_usage("--atol and --rtol need --expect-outputs FILE");
    gate_.max_regression_percent = max_regression_.value_or(gate_.max_regression_percent);
    forward_.atol = atol_.value_or(forward_.atol);
    forward_.rtol = rtol_.value_or(forward_.rtol);
    forward_.first_answer = true;
    if (runs_forward_) options_.forward = forward_;
    if (!gate_.baseline.empty()) options_.gate = gate_;
    options_.delta.names = options_.load.names;
    options_.delta.saturate = options_.load.saturate;
  }

  std::filesystem::path archive_;

  pt2kit::BenchmarkOptions options_;
  pt2kit::ForwardOptions forward_;
  pt2kit::GateOptions gate_;
  std::optional<double> max_regression_;
  std::optional<double> atol_;
  std::optional<double> rtol_;
  bool runs_forward_ = false;
  bool markdown_ = false;
  bool fail_inconclusive_ = false;
};

}  // namespace

std::unique_ptr<Command> make_benchmark() { return std::make_unique<Benchmark>(); }

}  // namespace pt2
