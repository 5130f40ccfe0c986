#pragma once

#include "lib/forward/forward_inputs.h"
#include "lib/forward/plugin_loader.h"
#include "lib/resident/resident_state.h"
#include "pt2kit/benchmark.h"

namespace pt2kit {

/// A model that is loaded and ready to answer: resident weights, and the plug-in's program or package over them.
class ForwardSession {
 public:
  ForwardSession(const Path& path, const BenchmarkOptions& options, const Execution& execution);

  /// Runs once under a lease, and returns the seconds that took, any wait for a commit included. Threads may call it
  /// at once. `outputs` is filled after the clock stops.
  double run(std::vector<HostTensor>* outputs = nullptr);
  /// Applies the deltas while others run, and returns the pause that they see.
  double swap_weights();
  void profile(const std::function<void(const char* target, const char* module, double seconds)>& observe);

  bool is_compiled() const { return compiled_; }
  bool has_stand_in_inputs() const { return stand_ins_; }
  const std::string& input_shapes() const { return input_shapes_; }

 private:
  const LiveWeights& live() const { return resident_->weights; }
  std::vector<ForwardTensor> weights() const;
  void open_program(const Model& model, const Container& container);
  void open_package(const Path& path, const Model& model, const CompiledCode& code);
  void set_inputs(std::vector<HostTensor>& inputs);
  void check(bool succeeded) const;

  const ForwardApi& api_;
  const BenchmarkOptions& options_;
  std::unique_ptr<ResidentState> resident_;
  std::unique_ptr<ForwardModel, void (*)(ForwardModel*)> model_;
  bool compiled_ = false;
  bool stand_ins_ = false;
  int32_t package_gpu_ = -1;
  std::vector<int32_t> input_gpus_;
  std::string input_shapes_;
  TurnGate package_gate_;  // A package runs on copies, so only its swap stops readers.
};

}  // namespace pt2kit
