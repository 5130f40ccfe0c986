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

class Benchmark final : public CommandFor<pt2kit::BenchmarkRequest> {
 public:
  void describe(Flags& flags) override {
    flags.describe("Time loading, deltas and inference; exit 1 on a regression",
                   "pt2 benchmark model.pt2 --delta step.safetensors --baseline main.json");
    flags.flag("--markdown", markdown_, "Print Markdown, for a CI summary");
  }

  bool writes_files() const override { return !request.forward.save_outputs.empty(); }

  Status run(const Context& context) override {
    if (context.json && markdown_) fail_usage("give --json or --markdown, not both");
    if (request.runs_forward) restart_with_runtime(context.arguments);
    request.forward.first_answer = true;  // It forks, which only a process of our own may.
    return CommandFor::run(context);
  }

 private:
  void print() const override { print_benchmark(request.report, markdown_); }

  Status status() const override {
    return is_too_slow() || (request.report.forward && !request.report.forward->failures.empty()) ? Status::no
                                                                                                  : Status::done;
  }

  bool is_too_slow() const {
    const auto& gate = request.report.gate;
    return gate &&
           gate->verdict >= (request.fail_inconclusive ? pt2kit::Verdict::inconclusive : pt2kit::Verdict::regression);
  }

  bool markdown_ = false;
};

}  // namespace

std::unique_ptr<Command> make_benchmark() { return std::make_unique<Benchmark>(); }

}  // namespace pt2
