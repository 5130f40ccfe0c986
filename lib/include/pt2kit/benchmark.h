#pragma once

#include "pt2kit/resident_model.h"

namespace pt2kit {

struct ForwardOptions {
  /// Libraries that register custom operators. Loading one runs its code.
  std::vector<std::filesystem::path> libraries;
  unsigned batch_size = 0;  // A batch size of 0 keeps the inputs as they are.
  unsigned concurrency = 1;
  bool profile = false;
  std::filesystem::path save_outputs;
  std::filesystem::path expect_outputs;
  double atol = 1e-5;
  double rtol = 1e-4;
  /// Times the first answer too, in forked processes. The calling process must have one thread, and must not have used
  /// libtorch or a GPU.
  bool first_answer = false;
};

enum class Verdict : uint8_t { pass, inconclusive, regression };

struct GateOptions {
  /// The output of an earlier `pt2 benchmark --json`.
  std::filesystem::path baseline;
  double max_regression_percent = 10;
  /// The phases to compare. An empty list means every phase that both runs have.
  std::vector<std::string> phases;
  /// Compares even with a baseline from other hardware or another workload.
  bool ignore_mismatch = false;
};

struct PhaseVerdict {
  std::string name;
  double baseline_seconds = 0;  // Both times are medians.
  double seconds = 0;
  Verdict verdict = Verdict::pass;
};

struct GateReport {
  Verdict verdict = Verdict::pass;  // The worst verdict of any phase.
  std::vector<PhaseVerdict> phases;
};

struct BenchmarkOptions {
  LoadOptions load;
  DeltaPaths deltas;
  DeltaOptions delta;
  unsigned repetitions = 10;
  /// Drops the files from the page cache before each repetition.
  bool cold = false;
  /// Runs the model too, through the libtorch plug-in. For a compiled package that runs the package's code.
  std::optional<ForwardOptions> forward;
  std::optional<GateOptions> gate;
};

struct Phase {
  std::string name;
  std::vector<double> seconds;  // The time of each repetition.
  uint64_t bytes = 0;           // That one repetition moves.
  uint64_t peak_memory_bytes = 0;
  std::string ceiling = {};  // The name of the ceiling that bounds the phase, if any does.

  PT2KIT_API double median() const;
};

struct ProfileRow {
  std::string name;
  uint64_t calls = 0;
  double seconds = 0;  // The time in one run.
};

struct ForwardReport {
  uint64_t runs = 0;
  double p50_seconds = 0;
  double p90_seconds = 0;
  double p99_seconds = 0;
  double runs_per_second = 0;
  std::vector<ProfileRow> by_operator;
  std::vector<ProfileRow> by_module;
  /// Answers given around a swap that were checked, and found to come from wholly old or wholly new weights.
  uint64_t old_answers = 0;
  uint64_t new_answers = 0;
  /// The failures are NaNs, outputs that differ from the expected outputs, and answers of mixed weights.
  std::vector<std::string> failures;
};

struct Machine {
  std::string cpu;
  unsigned cores = 0;
  double megahertz = 0;
  uint64_t memory_bytes = 0;
  std::vector<std::string> gpus;  // The GPUs that were used.
};

struct BenchmarkReport {
  Machine machine;
  /// Two runs can be compared when their hardware and their workload are equal.
  std::string hardware;
  std::string workload;
  std::vector<Phase> phases;
  std::vector<Phase> ceilings;  // What the machine does without pt2kit's work, measured in the same run.
  std::optional<ForwardReport> forward;
  std::optional<GateReport> gate;
  std::vector<std::string> warnings;
};

/// Times opening, loading, deltas and statistics. The weights are checked against the files afterwards.
PT2KIT_API BenchmarkReport benchmark(const std::filesystem::path& archive, const BenchmarkOptions& options = {},
                                     const Execution& execution = {});

/// The C++ runtime that the plug-in's libtorch needs, if that is newer than the runtime in this process. The process
/// must then be started with the path in LD_PRELOAD. Otherwise the path is empty.
PT2KIT_API std::filesystem::path runtime_to_preload();

}  // namespace pt2kit
