#pragma once

#include "lib/forward/forward_inputs.h"
#include "lib/forward/plugin_loader.h"
#include "lib/resident/resident_state.h"
#include "pt2kit/benchmark.h"

namespace pt2kit {

struct SessionSetup {
  LoadOptions load;
  ForwardOptions forward;
  /// Whether floating inputs are cast to the model's dtypes, instead of being refused.
  bool casts_inputs = false;
  /// The inputs of another model, to use instead of this model's own.
  const ForwardInputs* inputs = nullptr;
};

inline SessionSetup setup_of(const BenchmarkOptions& options) {
  return {options.load, options.forward.value_or(ForwardOptions())};
}

/// A model that is loaded and ready to answer: resident weights, and the plug-in's program or package over them.
class ForwardSession {
 public:
  ForwardSession(const Path& path, const SessionSetup& setup, const Execution& execution);

  /// Runs once under a lease, and returns the seconds that took, any wait for a commit included. Threads may call it
  /// at once. `outputs` is filled after the clock stops.
  double run(std::vector<HostTensor>* outputs = nullptr);
  /// Applies the deltas while others run, and returns the pause that they see.
  double swap_weights(const DeltaPaths& deltas, const DeltaOptions& options);
  void profile(const std::function<void(const char* target, const char* module, double seconds)>& observe);

  // Runs this model and another side by side, and returns this model's outputs. No other thread may use the sessions
  // during this method or the next.
  std::vector<HostTensor> compare(ForwardSession& reference, double tolerance,
                                  const std::function<void(const ForwardComparison&)>& observe);
  void trace(const std::function<void(const ForwardFault&)>& observe);

  bool is_compiled() const { return compiled_; }
  /// The inputs as they were given, before any cast.
  const ForwardInputs& inputs() const { return inputs_; }
  /// The warnings from the load and the deltas.
  const std::vector<std::string>& warnings() const { return warnings_; }
  const std::string& input_shapes() const { return input_shapes_; }

 private:
  const LiveWeights& live() const { return resident_->weights; }
  std::vector<ForwardTensor> weights() const;
  void open_program(const Model& model, const Container& container);
  void open_package(const Path& path, const Model& model, const CompiledCode& code, unsigned runners);
  void set_inputs(std::vector<HostTensor>& inputs, const std::vector<Shape>& strides);
  void check(bool succeeded) const;

  const ForwardApi& api_;
  std::unique_ptr<ResidentState> resident_;
  std::unique_ptr<ForwardModel, void (*)(ForwardModel*)> model_;
  bool compiled_ = false;
  ForwardInputs inputs_;
  std::vector<std::string> warnings_;
  int32_t package_gpu_ = -1;
  std::vector<int32_t> input_gpus_;
  std::string input_shapes_;
  TurnGate package_gate_;  // A package runs on copies, so only its swap stops readers.
};

}  // namespace pt2kit
