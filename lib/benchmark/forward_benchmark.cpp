#include "lib/benchmark/forward_benchmark.h"

#include <thread>

#include "formats/packed/chunk_codec.h"
#include "formats/support/text.h"
#include "lib/benchmark/recorder.h"
#include "lib/benchmark/samples.h"
#include "lib/forward/forward_outputs.h"
#include "lib/forward/forward_session.h"

namespace pt2kit {
namespace {

// Each caller keeps going until it has reached both of these minimums.
constexpr double kLeastSeconds = 0.1;
constexpr size_t kLeastRuns = 3;

/// The latencies of all callers, and the runs that they finish together in a second.
std::pair<std::vector<double>, double> run_callers(ForwardSession& session, unsigned callers,
                                                   const Execution& execution) {
  const Job job({callers, {}, execution.cancel});
  std::vector<double> all;
  std::mutex mutex;
  const Stopwatch watch;
  job.for_each(callers, [&](size_t /*caller*/) {
    std::vector<double> latencies;
    while (latencies.size() < kLeastRuns || watch.seconds() < kLeastSeconds) latencies.push_back(session.run());
    const std::lock_guard lock(mutex);
    all.insert(all.end(), latencies.begin(), latencies.end());
  });
  const double rate = static_cast<double>(all.size()) / watch.seconds();
  return {std::move(all), rate};
}

void time_forward(ForwardSession& session, unsigned repetitions, unsigned callers, const Execution& execution,
                  std::vector<Phase>& phases, ForwardReport& report) {
  run_callers(session, callers, execution);
  std::vector<double> all;
  std::vector<double> rates;
  for (unsigned i = 0; i < repetitions; ++i) {
    reset_peak_memory();
    const auto [latencies, rate] = run_callers(session, callers, execution);
    for (const auto& [name, seconds] :
         {std::pair("forward", quantile(latencies, 0.5)), std::pair("forward/p90", quantile(latencies, 0.9)),
          std::pair("forward/p99", quantile(latencies, 0.99)), std::pair("forward/interval", 1 / rate)}) {
      phase_named(phases, name).seconds.push_back(seconds);
    }
    phase_named(phases, "forward").peak_memory_bytes = peak_memory_bytes();
    all.insert(all.end(), latencies.begin(), latencies.end());
    rates.push_back(rate);
  }
  report.runs = all.size();
  report.p50_seconds = quantile(all, 0.5);
  report.p90_seconds = quantile(all, 0.9);
  report.p99_seconds = quantile(all, 0.99);
  report.runs_per_second = quantile(rates, 0.5);
}

void profile_nodes(ForwardSession& session, ForwardReport& report) {
  constexpr unsigned kRuns = 5;
  std::map<std::string, ProfileRow> operators;
  std::map<std::string, ProfileRow> modules;
  for (unsigned run = 0; run < kRuns; ++run) {
    session.profile([&](const char* target, const char* module, double seconds) {
      for (ProfileRow* row : {&operators[target], &modules[*module == '\0' ? "(top)" : module]}) {
        row->calls += run == 0 ? 1 : 0;
        row->seconds += seconds / kRuns;
      }
    });
  }
  for (const auto& [totals, rows] :
       {std::pair(&operators, &report.by_operator), std::pair(&modules, &report.by_module)}) {
    for (const auto& [name, row] : *totals) rows->push_back({name, row.calls, row.seconds});
    std::ranges::stable_sort(*rows, std::greater<>(), &ProfileRow::seconds);
  }
}

struct Answer {
  double seconds;
  uint64_t hash;
};

Answer answer_of(ForwardSession& session) {
  std::vector<HostTensor> outputs;
  Answer answer{session.run(&outputs), 0};
  for (const HostTensor& output : outputs) answer.hash = answer.hash * 31 + hash_of(as_bytes(output.data));
  return answer;
}

/// Swaps the weights once while callers keep asking. Returns their answers before, during and after it.
std::array<std::vector<Answer>, 3> swap_under_load(ForwardSession& session, const BenchmarkOptions& options,
                                                   unsigned callers, const Job& job, double& pause) {
  enum Stage : size_t { before, during, after, over };
  std::atomic<size_t> stage = before;
  std::array<std::vector<Answer>, 3> answers;
  std::mutex mutex;
  std::exception_ptr failure;
  const auto call = [&] {
    try {
      for (size_t began = stage; began != over; began = stage) {
        const Answer answer = answer_of(session);
        const std::lock_guard lock(mutex);
        answers[began == before && stage != before ? during : began].push_back(answer);
      }
    } catch (const std::exception&) {
      const std::lock_guard lock(mutex);
      failure = std::current_exception();
    }
  };
  const auto let_run = [&](Stage now) {
    for (const Stopwatch watch;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
      job.check_cancelled();
      const std::lock_guard lock(mutex);
      if (failure) std::rethrow_exception(failure);
      if (answers[now].size() >= kLeastRuns * callers && watch.seconds() >= kLeastSeconds / 2) return;
    }
  };
  std::vector<std::jthread> threads;
  try {
    while (threads.size() < callers) threads.emplace_back(call);
    let_run(before);
    stage = during;
    pause = session.swap_weights(options.deltas, options.delta);
    stage = after;
    let_run(after);
  } catch (const std::exception&) {
    stage = over;
    throw;
  }
  stage = over;
  threads.clear();
  return answers;
}

void time_swaps(const Path& archive, const BenchmarkOptions& options, unsigned callers, const Execution& execution,
                BenchmarkReport& report, ForwardReport& forward) {
  uint64_t mixed = 0;
  bool is_repeatable = true;
  for (unsigned i = 0; i < options.repetitions; ++i) {
    // A delta can be applied only once, so each repetition starts from the archive.
    ForwardSession session(archive, setup_of(options), execution);
    double pause = 0;
    const auto answers = swap_under_load(session, options, callers, Job(execution), pause);
    const auto& [before, during, after] = answers;
    phase_named(report.phases, "swap/pause").seconds.push_back(pause);
    for (const auto& [name, group] :
         {std::pair("swap/before", &before), std::pair("swap/during", during.empty() ? &after : &during),
          std::pair("swap/after", &after)}) {
      std::vector<double> latencies;
      for (const Answer& answer : *group) latencies.push_back(answer.seconds);
      phase_named(report.phases, name).seconds.push_back(quantile(latencies, 0.5));
    }
    const auto count = [](const std::vector<Answer>& group, const Answer& like) {
      return static_cast<uint64_t>(std::ranges::count(group, like.hash, &Answer::hash));
    };
    is_repeatable &= count(before, before[0]) == before.size() && count(after, after[0]) == after.size();
    const uint64_t still_old = count(during, before[0]);
    const uint64_t already_new = before[0].hash == after[0].hash ? 0 : count(during, after[0]);
    forward.old_answers += before.size() + still_old;
    forward.new_answers += after.size() + already_new;
    mixed += during.size() - still_old - already_new;
  }
  if (!is_repeatable) {
    forward.old_answers = forward.new_answers = 0;
    report.warnings.emplace_back(
        "the model gives different answers from the same weights, so those around the swap were not checked");
  } else if (mixed > 0) {
    forward.failures.push_back(
        fmt::format("{} during the swap came from neither the old weights nor the new", counted(mixed, "answer")));
  }
}

}  // namespace

void check_forward_options(const BenchmarkOptions& options) {
  const ForwardOptions chosen = options.forward.value_or(ForwardOptions());
  if (options.load.shard.count != 0) fail_usage("--forward needs whole tables, so it cannot be combined with --shard");
  if (chosen.concurrency == 0) fail_usage("the concurrency must be at least 1");
}

std::vector<HostTensor> benchmark_forward(const Path& archive, const BenchmarkOptions& options,
                                          const Execution& execution, BenchmarkReport& report) {
  const ForwardOptions chosen = options.forward.value_or(ForwardOptions());
  ForwardReport& forward = report.forward.emplace();
  std::vector<HostTensor> outputs;
  {
    ForwardSession session(archive, setup_of(options), execution);
    if (session.inputs().are_stand_ins) {
      if (!chosen.expect_outputs.empty())
        refuse(
            "--expect-outputs needs real inputs, and these are stand-in zeros, which can hide broken weights; give "
            "--inputs FILE");
      report.warnings.emplace_back(
          "the inputs are stand-in zeros, which may run at another speed than real ones; give --inputs FILE");
    }
    report.workload +=
        fmt::format(", forward on {} from {}", session.input_shapes(), counted(chosen.concurrency, "caller"));
    if (!options.deltas.empty()) session.swap_weights(options.deltas, options.delta);
    // The outputs are those of the very first run, since a model may change its own buffers.
    session.run(&outputs);
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (const uint64_t nan = outputs[i].non_finite().nan; nan > 0)
        forward.failures.push_back(fmt::format("output {} holds {}", i, counted(nan, "NaN")));
    }
    compare_with_expected(outputs, chosen, forward.failures);
    time_forward(session, options.repetitions, chosen.concurrency, execution, report.phases, forward);
    if (chosen.profile && session.is_compiled())
      report.warnings.emplace_back("--profile has nothing to list for a compiled package, whose operators are fused");
    if (chosen.profile && !session.is_compiled()) profile_nodes(session, forward);
  }
  if (!options.deltas.empty()) time_swaps(archive, options, chosen.concurrency, execution, report, forward);
  return outputs;
}

}  // namespace pt2kit
