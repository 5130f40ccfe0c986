#include "cli/benchmark_report.h"
#include "cli/command.h"
#include "cli/output.h"
#include "cli/runtime.h"

namespace pt2 {
namespace {

class Benchmark final : public SummaryCommand<pt2kit::BenchmarkRequest> {
 public:
  void describe(Flags& flags) override {
    flags.describe("Time loading, deltas and inference; exit 1 on a regression",
                   "pt2 benchmark model.pt2 --delta step.safetensors --baseline main.json");
    declare_markdown(flags);
  }

  bool writes_files() const override { return !request.forward.save_outputs.empty(); }

  Status run(const Context& context) override {
    if (request.runs_forward) restart_with_runtime(context.arguments);
    request.forward.first_answer = true;  // Timing the first answer forks, which only the command's own process may do.
    return SummaryCommand::run(context);
  }

 private:
  void print() const override { print_benchmark(request.report, markdown); }

  Status status() const override {
    return is_too_slow() || (request.report.forward && !request.report.forward->failures.empty()) ? Status::no
                                                                                                  : Status::done;
  }

  bool is_too_slow() const {
    const auto& gate = request.report.gate;
    return gate &&
           gate->verdict >= (request.fail_inconclusive ? pt2kit::Verdict::inconclusive : pt2kit::Verdict::regression);
  }
};

}  // namespace

template <>
std::unique_ptr<Command> make_command<pt2kit::BenchmarkRequest>() {
  return std::make_unique<Benchmark>();
}

}  // namespace pt2
