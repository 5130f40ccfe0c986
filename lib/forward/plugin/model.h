#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "forward_api.h"

namespace pt2kit::plugin {

using Values = std::vector<c10::IValue>;
using NamedValues = std::unordered_map<std::string, c10::IValue>;
using NodeObserver = std::function<void(const std::string& target, const std::string& module, double seconds)>;

class Program;

c10::ScalarType scalar_type_of(int64_t schema_code);
int32_t schema_code_of(c10::ScalarType type);
/// The outputs that are reported and saved, with numbers as tensors.
std::vector<at::Tensor> tensors_among(const Values& outputs);
/// Waits for the calling thread's stream on each GPU.
void synchronize(const std::vector<c10::Device>& gpus);

}  // namespace pt2kit::plugin

struct ForwardModel {
  ForwardModel() = default;
  ForwardModel(const ForwardModel&) = delete;
  ForwardModel& operator=(const ForwardModel&) = delete;
  virtual ~ForwardModel() = default;

  virtual pt2kit::plugin::Values run(const pt2kit::plugin::NodeObserver* observer) = 0;
  /// How the model's outputs are nested, as JSON.
  virtual std::string output_spec() = 0;
  /// Returns null for a package, which cannot be run node by node.
  virtual pt2kit::plugin::Program* as_program() { return nullptr; }
  virtual void stage_constants(const pt2kit::plugin::NamedValues& weights);
  virtual void swap_constants();

  std::vector<at::Tensor> inputs;
  std::vector<c10::Device> gpus;
};

namespace pt2kit::plugin {

std::unique_ptr<ForwardModel> open_package(const std::string& path, const std::string& name, int32_t gpu,
                                           int32_t runners);

Values compare_models(ForwardModel& model, ForwardModel& reference, double tolerance,
                      const std::function<void(const ForwardComparison&)>& report);
void trace_faults(Program& program, const std::function<void(const ForwardFault&)>& report);

}  // namespace pt2kit::plugin
