#include "lib/forward/model_run.h"

#include <cmath>

#include "formats/support/stopwatch.h"
#include "formats/support/text.h"
#include "lib/forward/forward_outputs.h"
#include "lib/forward/forward_session.h"
#include "lib/text/figure_text.h"

namespace pt2kit {
namespace {

std::unique_ptr<ForwardSession> open_with_deltas(const Path& archive, const RunOptions& options,
                                                 const Execution& execution) {
  auto session = std::make_unique<ForwardSession>(
      archive, SessionSetup{.load = options.load, .forward = options.forward, .casts_inputs = !options.against.empty()},
      execution);
  if (!options.deltas.empty()) session->swap_weights(options.deltas, options.delta);
  return session;
}

void check_stand_ins(const RunOptions& options, RunReport& report) {
  constexpr std::string_view kProblem =
      "the sample inputs had no values, and the zeros in their place can hide broken weights";
  if (!options.against.empty() || !options.forward.expect_outputs.empty())
    refuse("a comparison needs real inputs: {}; give --inputs FILE", kProblem);
  report.warnings.push_back(fmt::format("{}; give --inputs FILE", kProblem));
}

std::vector<HostTensor> run_against(ForwardSession& session, ForwardSession& reference, const RunOptions& options,
                                    RunReport& report) {
  const double tolerance = options.forward.rtol;
  std::map<std::string, size_t> rows;
  std::string divergence;
  std::vector<HostTensor> outputs = session.compare(reference, tolerance, [&](const ForwardComparison& call) {
    const auto [row, is_new] = rows.emplace(call.module, report.modules.size());
    ModuleError& module = is_new ? report.modules.emplace_back(ModuleError{call.module}) : report.modules[row->second];
    if (std::isnan(call.error) || call.error > module.relative_error) module.relative_error = call.error;
    ++module.calls;
    if (call.culprit == nullptr) return;
    report.first_divergence = call.culprit;
    divergence =
        *report.first_divergence == call.module
            ? fmt::format("{}, with a relative error of {:.3g}", module_text(call.module), call.error)
            : fmt::format("{}, whose own operators give {} a wrong input", module_text(call.culprit), call.module);
  });
  if (report.first_divergence)
    report.failures.push_back(fmt::format("it first differs from {} by more than {} in {}",
                                          shown_location(options.against), tolerance, divergence));
  if (report.modules.size() == 1)
    report.warnings.push_back(
        fmt::format("only the outputs are compared, since {}", session.is_compiled() || reference.is_compiled()
                                                                   ? "compiled code has no modules"
                                                                   : "the two models have no module of the same name"));
  return outputs;
}

std::string fault_text(const FirstFault& fault) {
  const std::string place = fmt::format("{} ({}) in {}", fault.node, fault.operator_name, module_text(fault.module));
  if (fault.node.empty()) return "that is " + fault.source;
  return fault.source.empty() ? "that began at " + place
                              : fmt::format("that came from {}, which {} reads", fault.source, place);
}

/// For each output, a text that says where its NaNs or infinities began. A mask has no text.
std::map<size_t, std::optional<std::string>> trace_outputs(ForwardSession& session, RunReport& report) {
  std::map<size_t, std::optional<std::string>> causes;
  session.trace([&](const ForwardFault& found) {
    const FirstFault fault{
        .node = found.node, .operator_name = found.target, .module = found.module, .source = found.source};
    causes[found.output] = found.is_mask ? std::nullopt : std::optional(fault_text(fault));
    if (!found.is_mask && !report.first_fault) report.first_fault = fault;
  });
  return causes;
}

void judge_non_finite(const std::map<size_t, std::optional<std::string>>& causes, bool allows_masks,
                      RunReport& report) {
  for (size_t i = 0; i < report.outputs.size(); ++i) {
    const RunOutput& output = report.outputs[i];
    std::vector<std::string> counts;
    if (output.nan > 0) counts.push_back(counted(output.nan, "NaN"));
    if (output.infinite > 0) counts.push_back(counted(output.infinite, "infinite value"));
    const auto cause = causes.find(i);
    if (counts.empty() && cause != causes.end()) counts.emplace_back("indices chosen among values that are not finite");
    if (counts.empty() || (allows_masks && output.nan == 0 && cause != causes.end() && !cause->second)) continue;
    report.failures.push_back(fmt::format(
        "output {} holds {}{}", i, join(counts, " and "),
        cause == causes.end()
            ? ""
            : "; " + cause->second.value_or("the graph writes them on purpose, so --allow-masks lets them pass")));
  }
}

}  // namespace

std::vector<HostTensor> run_and_judge(const Path& archive, const RunOptions& options, const LoadOptions& reference_load,
                                      const Execution& execution, RunReport& report) {
  std::unique_ptr<ForwardSession> session = open_with_deltas(archive, options, execution);
  std::ranges::copy(session->warnings(), std::back_inserter(report.warnings));
  if (session->inputs().are_stand_ins) check_stand_ins(options, report);
  std::vector<HostTensor> outputs;
  if (options.against.empty()) {
    report.seconds = session->run(&outputs);
  } else {
    ForwardSession reference(options.against,
                             {.load = reference_load, .casts_inputs = true, .inputs = &session->inputs()}, execution);
    const Stopwatch watch;
    outputs = run_against(*session, reference, options, report);
    report.seconds = watch.seconds();
  }

  bool are_finite = true;
  bool has_indices = false;
  for (const HostTensor& output : outputs) {
    const NonFinite found = output.non_finite();
    report.outputs.push_back({.dtype = std::string(name_of(output.dtype)),
                              .shape = output.shape,
                              .nan = found.nan,
                              .infinite = found.infinite});
    has_indices |= output.dtype == DType::int64 || output.dtype == DType::int32;
    are_finite &= found.nan + found.infinite == 0;
  }
  const bool is_traced = (!are_finite || has_indices) && !session->is_compiled();
  if (!are_finite && !is_traced)
    report.warnings.emplace_back(
        "compiled code cannot be traced; run the exported program to find the module at fault");
  session.reset();
  // The trace uses a new load, since the run may have changed the model's buffers and inputs.
  judge_non_finite(is_traced ? trace_outputs(*open_with_deltas(archive, options, execution), report)
                             : std::map<size_t, std::optional<std::string>>(),
                   options.allow_masks, report);
  compare_with_expected(outputs, options.forward, report.failures);
  return outputs;
}

}  // namespace pt2kit
