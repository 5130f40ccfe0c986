#pragma once

#include "pt2kit/benchmark.h"

namespace pt2kit {

struct RunOptions {
  LoadOptions load;
  DeltaPaths deltas;
  DeltaOptions delta;
  /// `forward.rtol` also bounds each module's error. The options for timing do not apply.
  ForwardOptions forward;
  /// An archive to compare with, module by module.
  std::filesystem::path against;
  /// Where to write a page of the result.
  std::filesystem::path html;
  /// Lets an output hold infinities that the graph writes on purpose.
  bool allow_masks = false;
};

struct RunOutput {
  std::string dtype;
  std::vector<int64_t> shape;
  uint64_t nan = 0;
  uint64_t infinite = 0;
};

/// Where an output's NaN or infinity began. The module "" is the model itself.
struct FirstFault {
  std::string node;
  std::string operator_name;
  std::string module;
  std::string source;  // The input or the weight that held the value already, if any did.
};

struct ModuleError {
  std::string name;
  /// The norm of an output's difference, divided by the norm of the other model's output. This is the largest such
  /// error among the module's outputs and calls.
  double relative_error = 0;
  uint64_t calls = 0;
};

struct RunReport {
  std::vector<RunOutput> outputs;
  double seconds = 0;  // The time of the forward pass, or of both passes and their comparison.
  std::optional<FirstFault> first_fault;
  /// The modules in the order that they first return, so the model itself is last.
  std::vector<ModuleError> modules;
  std::optional<std::string> first_divergence;
  std::vector<std::string> failures;
  std::vector<std::string> warnings;

  bool passed() const { return failures.empty(); }
};

/// Runs a model once through the libtorch plug-in, and judges its outputs. For a compiled package that runs the
/// package's code.
PT2KIT_API RunReport run(const std::filesystem::path& archive, const RunOptions& options = {},
                         const Execution& execution = {});

}  // namespace pt2kit
