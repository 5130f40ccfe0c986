#include "lib/benchmark/weight_benchmark.h"

#include <utility>
#include "formats/packed/chunk_codec.h"
#include "formats/support/text.h"
#include "lib/benchmark/ceilings.h"
#include "lib/benchmark/page_cache.h"
#include "lib/benchmark/recorder.h"
#include "lib/open/open_target.h"
#include "lib/resident/check_resident.h"
#include "lib/resident/resident_state.h"

namespace pt2kit {
namespace {

class WeightBenchmark {
 public:
  WeightBenchmark(const Path& path, const InputSet& inputs, const BenchmarkOptions& options, const Execution& execution)
      : path_(path),
        options_(options),
        quiet_{execution.threads, {}, execution.cancel},
        job_(execution),
        inputs_(inputs) {}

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
  /// A space keeps its streams and staging from one repetition to the next, as a server's would.
  std::shared_ptr<MemorySpace> space_for(const Device& device, unsigned threads) {
    std::shared_ptr<MemorySpace>& space = spaces_[device.text()];
    if (!space) space = open_space(device, threads);
    return space;
  }

  void chill(const std::vector<Path>& files) const {
    if (options_.cold) drop_from_cache(files);
  }

  void repeat(BenchmarkReport& report, bool is_first) {
    chill(inputs_.model);
    time_phase(report.phases, "open", [&] {
      Operation operation(quiet_, OnDamage::ignore);
      open_target(operation, locate(operation, path_), {}, options_.load.names.key);
    });
    chill(inputs_.model);
    std::unique_ptr<ResidentState> model;
    time_phase(report.phases, "materialize", [&] {
      model = std::make_unique<ResidentState>(
          path_, options_.load, quiet_,
          [this](const Device& device, unsigned threads) { return space_for(device, threads); });
    });
    if (is_first) describe(model->weights, report);
    uint64_t delta_bytes = 0;
    if (!options_.deltas.empty()) {
      chill(inputs_.deltas);
      std::unique_ptr<StagedDelta> staged;
      Phase& prepare =
          time_phase(report.phases, "delta/prepare", [&] { staged = model->prepare(options_.deltas, options_.delta); });
      prepare.bytes = 0;
      for (const Path& file : inputs_.deltas) prepare.bytes += open_bytes(file)->size();
      delta_bytes = time_phase(report.phases, "delta/commit", [&] { model->commit(*staged); }).bytes =
          staged->report.bytes_written;
      if (is_first) describe_delta(staged->report, report);
    }
    time_phase(report.phases, "statistics", [&] { model->stats(); }).bytes = weight_bytes_;
    if (is_first) check_resident(model->weights, path_, options_.deltas, options_.delta, quiet_);
    model.reset();
    time_ceilings(delta_bytes, report);
  }

  void time_ceilings(uint64_t delta_bytes, BenchmarkReport& report) {
    const bool is_host = main_device_ == "cpu";
    MemorySpace& space = *space_for(parse_target_device(main_device_), job_.threads());
    // A load from a store or a channel is no plain read of a file.
    std::string load =
        inputs_.model.empty() ? "" : time_read(inputs_.model, weight_bytes_, options_.cold, job_, report.ceilings);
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

  void describe(const LiveWeights& model, BenchmarkReport& report) {
    uint64_t most = 0;
    for (const auto& [device, bytes] : model.bytes_by_device) {
      weight_bytes_ += bytes;
      if (device != "cpu") report.machine.gpus.push_back(model.spaces.at(device)->description());
      if (bytes > std::exchange(most, std::max(most, bytes))) main_device_ = device;
    }
    Machine& machine = report.machine;
    machine = {.cpu = cpu_model(),
               .cores = Job().threads(),
               .megahertz = cpu_megahertz(),
               .memory_bytes = total_memory_bytes(),
               .gpus = machine.gpus};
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
    // A delta counts by its order of magnitude, since no two training steps change exactly as many values.
    report.workload += fmt::format(", a delta of under 1e{} values ({})", std::to_string(elements).size(),
                                   join({forms.begin(), forms.end()}, ", "));
    report.warnings.insert(report.warnings.end(), delta.warnings.begin(), delta.warnings.end());
  }

  const Path& path_;
  const BenchmarkOptions& options_;
  Execution quiet_;
  Job job_;
  const InputSet& inputs_;
  Spaces spaces_;
  uint64_t weight_bytes_ = 0;
  std::string main_device_ = "cpu";
};

}  // namespace

BenchmarkReport benchmark_weights(const Path& archive, const InputSet& inputs, const BenchmarkOptions& options,
                                  const Execution& execution) {
  return WeightBenchmark(archive, inputs, options, execution).run();
}

}  // namespace pt2kit
