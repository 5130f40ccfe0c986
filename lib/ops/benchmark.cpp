#include "pt2kit/benchmark.h"

#include "lib/benchmark/first_answer.h"
#include "lib/benchmark/forward_benchmark.h"
#include "lib/benchmark/gate.h"
#include "lib/benchmark/weight_benchmark.h"
#include "lib/forward/forward_outputs.h"
#include "lib/forward/plugin_loader.h"

namespace pt2kit {

BenchmarkReport benchmark(const Path& archive, const BenchmarkOptions& options, const Execution& execution) {
  const Execution quiet{execution.threads, {}, execution.cancel};
  return operate(quiet, OnDamage::ignore, [&](Operation& operation) {
    if (options.repetitions == 0) fail_usage("a benchmark needs at least one repetition");
    if (options.forward) check_forward_options(options);
    const ForwardOptions forward = options.forward.value_or(ForwardOptions());
    const Baseline baseline = options.gate ? read_baseline(options.gate->baseline) : Baseline();
    const InputSet inputs = open_inputs(operation, archive, options);
    const OutputFile* saved = forward.save_outputs.empty() ? nullptr : &operation.create(forward.save_outputs);
    // The first answers are timed before all else, since libtorch and a GPU start only once in a process.
    std::optional<Phase> first_answers;
    if (forward.first_answer)
      first_answers = time_first_answers(archive, options, options.cold ? inputs.model : std::vector<Path>(), quiet);
    if (options.forward) forward_api();  // This fails now if there is no plug-in.

    BenchmarkReport report = benchmark_weights(archive, inputs, options, execution);
    if (options.forward) {
      const std::vector<HostTensor> outputs = benchmark_forward(archive, options, quiet, report);
      if (saved != nullptr) save_outputs(outputs, *saved, operation.job());
    }
    if (first_answers) report.phases.push_back(*first_answers);
    if (options.gate) report.gate = compare_runs(baseline, report, *options.gate, report.warnings);
    operation.finish(report.warnings);
    return report;
  });
}

}  // namespace pt2kit
