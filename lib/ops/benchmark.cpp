#include "pt2kit/benchmark.h"

#include <utility>

#include "formats/packed/chunk_codec.h"
#include "formats/support/text.h"
#include "lib/benchmark/ceilings.h"
#include "lib/benchmark/first_answer.h"
#include "lib/benchmark/forward_benchmark.h"
#include "lib/benchmark/gate.h"
#include "lib/benchmark/page_cache.h"
#include "lib/benchmark/recorder.h"
#include "lib/forward/forward_outputs.h"
#include "lib/forward/plugin_loader.h"
#include "lib/open/archive_access.h"
#include "lib/resident/check_resident.h"

namespace pt2kit {
namespace {

std::vector<Path> model_files(const Path& archive, const BenchmarkOptions& options) {
  std::vector<Path> sources = options.load.weights;
  sources.push_back(archive);
  return files_below(sources);
}

class WeightBenchmark {
 public:
  WeightBenchmark(const Path& path, const BenchmarkOptions& options, const Execution& execution)
      : path_(path),
        options_(options),
        quiet_{execution.threads, {}, execution.cancel},
        job_(execution),
        delta_files_(files_below(options.deltas)),
        model_files_(model_files(path, options)) {}

  BenchmarkReport run() {
    // The first round warms caches and devices, and is not counted.
    BenchmarkReport warm_up;
    repeat(warm_up, true);
    BenchmarkReport report = warm_up;
    report.phases.clear();
    report.ceilings.clear();
    job_.expect(options_.repetitions * weight_bytes_);
    for (unsigned i = 0; i < options_.repetitions; ++i) {
      repeat(report, false);
      job_.advance(weight_bytes_);
    }
    return report;
  }

 private:
  /// A space keeps its lanes and staging from one repetition to the next, as a server's would.
  std::shared_ptr<MemorySpace> space_for(const Device& device, unsigned threads) {
    std::shared_ptr<MemorySpace>& space = spaces_[device.text()];
    if (!space) space = open_space(device, threads);
    return space;
  }

  void chill(const std::vector<Path>& files) const {
    if (options_.cold) drop_from_cache(files);
  }

  void repeat(BenchmarkReport& report, bool is_first) {
    chill(model_files_);
    time_phase(report.phases, "open", [&] { read_archive(open_to_read(path_, nullptr, job_)); });
    chill(model_files_);
    std::unique_ptr<ResidentState> model;
    time_phase(report.phases, "materialize", [&] {
      model = std::make_unique<ResidentState>(
          path_, options_.load, quiet_,
          [this](const Device& device, unsigned threads) { return space_for(device, threads); });
    });
    if (is_first) describe(*model, report);
    uint64_t delta_bytes = 0;
    if (!options_.deltas.empty()) {
      chill(delta_files_);
      std::unique_ptr<StagedDelta> staged;
      Phase& prepare =
          time_phase(report.phases, "delta/prepare", [&] { staged = model->prepare(options_.deltas, options_.delta); });
      prepare.bytes = 0;
      for (const Path& file : delta_files_) prepare.bytes += open_bytes(file)->size();
      delta_bytes = time_phase(report.phases, "delta/commit", [&] { model->commit(*staged); }).bytes =
          staged->report.bytes_written;
      if (is_first) describe_delta(staged->report, report);
    }
    time_phase(report.phases, "statistics", [&] { model->stats(); }).bytes = weight_bytes_;
    if (is_first) check_resident(*model, path_, options_.load, options_.deltas, options_.delta, job_);
    model.reset();
    time_ceilings(delta_bytes, report);
  }

  void time_ceilings(uint64_t delta_bytes, BenchmarkReport& report) {
    const bool is_host = main_device_ == "cpu";
    MemorySpace& space = *space_for(parse_target_device(main_device_), job_.threads());
    std::string load = time_read(model_files_, weight_bytes_, options_.cold, job_, report.ceilings);
    if (!is_host) {
      const std::string upload = time_upload(space, weight_bytes_, job_, report.ceilings);
      if (!options_.cold) load = upload;
    }
    const std::string copy = time_copy(space, is_host, std::max(weight_bytes_, delta_bytes), job_, report.ceilings);
    for (Phase& phase : report.phases) {
      if (phase.name == "materialize") phase.bytes = weight_bytes_;
      if (phase.name != "open")
        phase.ceiling = phase.name == "materialize" || phase.name == "delta/prepare" ? load : copy;
    }
  }

  void describe(const ResidentState& model, BenchmarkReport& report) {
    uint64_t most = 0;
    for (const auto& [device, bytes] : model.bytes_by_device) {
      weight_bytes_ += bytes;
      if (device != "cpu") report.machine.gpus.push_back(model.spaces.at(device)->description());
      if (bytes > std::exchange(most, std::max(most, bytes))) main_device_ = device;
    }
    Machine& machine = report.machine;
    machine = {cpu_model(), Job().threads(), cpu_megahertz(), total_memory_bytes(), machine.gpus};
    report.hardware = fmt::format("{}, {}{}{}", machine.cpu, counted(machine.cores, "core"),
                                  machine.gpus.empty() ? "" : ", ", join(machine.gpus, ", "));
    // Values are left out, so that a retrained model is the same workload.
    std::string structure;
    for (const ResidentTensor& tensor : model.tensors)
      structure += tensor.name + tensor.dtype + shape_text(tensor.shape) + tensor.device;
    report.workload = fmt::format("{} of {} bytes ({:08x}), {}, {}", counted(model.tensors.size(), "tensor"),
                                  weight_bytes_, static_cast<uint32_t>(hash_of(as_bytes(structure))),
                                  counted(job_.threads(), "thread"), options_.cold ? "cold" : "warm");
    report.warnings = model.report.warnings;
  }

  static void describe_delta(const ChangeReport& delta, BenchmarkReport& report) {
    std::set<std::string> forms;
    uint64_t elements = 0;
    for (const TensorChange& change : delta.changes) {
      forms.insert(change.form + " " + change.from);
      elements += change.elements;
    }
    // By its order of magnitude, since no two steps of training change quite as many values.
    report.workload += fmt::format(", a delta of under 1e{} values ({})", std::to_string(elements).size(),
                                   join({forms.begin(), forms.end()}, ", "));
    report.warnings.insert(report.warnings.end(), delta.warnings.begin(), delta.warnings.end());
  }

  const Path& path_;
  const BenchmarkOptions& options_;
  Execution quiet_;
  Job job_;
  std::vector<Path> delta_files_;
  std::vector<Path> model_files_;
  std::map<std::string, std::shared_ptr<MemorySpace>> spaces_;
  uint64_t weight_bytes_ = 0;
  std::string main_device_ = "cpu";
};

}  // namespace

BenchmarkReport benchmark(const Path& archive, const BenchmarkOptions& options, const Execution& execution) {
  if (options.repetitions == 0) fail_usage("a benchmark needs at least one repetition");
  if (options.forward) check_forward_options(archive, options);
  const Baseline baseline = options.gate ? read_baseline(options.gate->baseline) : Baseline();
  const Execution quiet{execution.threads, {}, execution.cancel};
  // Before all else, since libtorch and a GPU start only once in a process.
  std::optional<Phase> first_answers;
  if (options.forward && options.forward->first_answer)
    first_answers =
        time_first_answers(archive, options, options.cold ? model_files(archive, options) : std::vector<Path>(), quiet);
  if (options.forward) forward_api();  // To fail now if there is no plug-in.
  BenchmarkReport report = WeightBenchmark(archive, options, execution).run();
  const std::vector<HostTensor> outputs =
      options.forward ? benchmark_forward(archive, options, quiet, report) : std::vector<HostTensor>();
  if (first_answers) report.phases.push_back(*first_answers);
  if (options.gate) report.gate = compare_runs(baseline, report, *options.gate, report.warnings);
  if (Job job(quiet); options.forward && !options.forward->save_outputs.empty())
    save_outputs(outputs, options.forward->save_outputs, job);
  return report;
}

}  // namespace pt2kit
