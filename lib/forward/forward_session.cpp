#include "lib/forward/forward_session.h"

#include "formats/io/json.h"
#include "formats/support/limits.h"
#include "formats/support/stopwatch.h"
#include "lib/open/location.h"
#include "lib/open/open_target.h"
#include "lib/plan/placement.h"

namespace pt2kit {
namespace {

int32_t gpu_of(const Device& device) { return device.is_cpu() ? -1 : device.ordinal(); }

void keep_output(void* outputs, const ForwardTensor* output) {
  HostTensor tensor{
      dtype_from_schema(output->dtype).value_or(DType::uint8), Shape(output->shape, output->shape + output->rank), {}};
  const uint64_t size = bytes_of(element_count(tensor.shape), tensor.dtype);
  if (size > 0) tensor.data.assign(static_cast<const char*>(output->data), size);
  static_cast<std::vector<HostTensor>*>(outputs)->push_back(std::move(tensor));
}

}  // namespace

ForwardSession::ForwardSession(const Path& path, const BenchmarkOptions& options, const Execution& execution)
    : api_(forward_api()), options_(options), model_(nullptr, api_.close) {
  Operation operation(execution, on_damage_for(options.load));
  const OpenTarget target = open_archive_target(operation, path, {});
  if (target.archive().select_models(options.load.model).size() != 1)
    fail_usage("{} holds several models; choose one to run with --model", target.archive().name);
  resident_ =
      std::make_unique<ResidentState>(load_weights(operation, target.archive(), options.load), execution.threads);
  const ForwardOptions forward = options.forward.value_or(ForwardOptions());
  check(api_.set_threads(static_cast<int32_t>(operation.job().threads())));
  for (const Path& library : forward.libraries) check(api_.load_library(std::filesystem::absolute(library).c_str()));
  const Model& model = live().target.models[live().models[0]];
  ForwardInputs inputs = read_forward_inputs(target.archive(), model, options.load.inputs, forward.batch_size);
  stand_ins_ = inputs.are_stand_ins;
  if (model.compiled) {
    if (locate(operation, path).tree)
      fail_usage("PyTorch loads compiled code only from a local file; fetch {} first", target.archive().name);
    open_package(path, model, *model.compiled);
  } else {
    open_program(model, target.archive().container);
  }
  set_inputs(inputs.tensors);
}

void ForwardSession::check(bool succeeded) const {
  if (!succeeded) refuse("cannot run {}: {}", live().target.name, api_.last_error());
}

std::vector<ForwardTensor> ForwardSession::weights() const {
  std::vector<ForwardTensor> list;
  for (size_t i = 0; i < live().tensors.size(); ++i) {
    const ResidentTensor& tensor = live().tensors[i];
    const Weight& weight = live().target.at(live().ids[i]);
    list.push_back({weight.name.c_str(), tensor.data.get(), info(weight.meta.dtype).schema_code,
                    gpu_of(weight.meta.device), tensor.shape.size(), tensor.shape.data(), tensor.strides.data()});
  }
  return list;
}

void ForwardSession::open_program(const Model& model, const Container& container) {
  Faults crossings;  // The plug-in moves tensors wherever the graph has no transfer of its own.
  const GraphRewrite graph = place_graph(model, Placement(model, live().options), crossings);
  for (const size_t port : values_in(model.program->user_inputs)) input_gpus_.push_back(gpu_of(graph.device_of(port)));
  std::vector<ForwardTensor> list = weights();
  std::deque<std::pair<std::string, int64_t>> objects;
  for (const Weight& weight : model.weights) {
    if (weight.is_tensor() || !weight.path_name.starts_with("custom_obj_")) continue;
    auto& [pickle, size] = objects.emplace_back(
        container.require(std::string(kConstantsFolder) + weight.path_name).read(limits::kJsonBytes), 0);
    size = std::ssize(pickle);
    list.push_back({.name = weight.name.c_str(),
                    .data = pickle.data(),
                    .dtype = 0,
                    .gpu = -1,
                    .rank = 1,
                    .shape = &size,
                    .strides = &size});
  }
  const std::string text = dump_json(read_json(*graph.apply(container.require(model.graph_entry).bytes)), true);
  model_.reset(api_.open_program(text.data(), text.size(), {list.data(), list.size()}));
  check(model_ != nullptr);
}

void ForwardSession::open_package(const Path& path, const Model& model, const CompiledCode& code) {
  compiled_ = true;
  const Device device = Placement(model, live().options).of_saved({code.device});
  if (device.type != code.device)
    refuse("{}: its code was compiled for {}, and cannot be moved to {}", path.string(), code.device, device.text());
  package_gpu_ = gpu_of(device);
  model_.reset(api_.open_package(path.c_str(), model.name.c_str(), package_gpu_,
                                 static_cast<int32_t>(options_.forward.value_or(ForwardOptions()).concurrency)));
  check(model_ != nullptr);
  if ((code.loads_own_weights() && options_.load.weights.empty()) || live().tensors.empty()) return;
  const std::vector<ForwardTensor> list = weights();
  check(api_.stage_constants(model_.get(), {list.data(), list.size()}) && api_.swap_constants(model_.get()));
}

void ForwardSession::set_inputs(std::vector<HostTensor>& inputs) {
  std::deque<Shape> strides;
  std::vector<ForwardTensor> list;
  for (HostTensor& input : inputs) {
    const int32_t gpu = compiled_ ? package_gpu_ : input_gpus_[list.size()];
    list.push_back({"", input.data.data(), info(input.dtype).schema_code, gpu, input.shape.size(), input.shape.data(),
                    strides.emplace_back(Layout::row_major(input.shape).strides).data()});
    input_shapes_ += shape_text(input.shape);
  }
  check(api_.set_inputs(model_.get(), {list.data(), list.size()}));
}

double ForwardSession::run(std::vector<HostTensor>* outputs) {
  const Stopwatch watch;
  const TurnGate::Reader lease(compiled_ ? package_gate_ : resident_->gate);
  resident_->check_usable();
  const std::unique_ptr<ForwardResult, void (*)(ForwardResult*)> result(api_.run(model_.get()), api_.release);
  const double seconds = watch.seconds();
  check(result != nullptr);
  // Still under the lease, because an output may be a view of a weight.
  if (outputs != nullptr) check(api_.visit(result.get(), keep_output, outputs));
  return seconds;
}

double ForwardSession::swap_weights() {
  const std::unique_ptr<StagedDelta> staged = resident_->prepare(options_.deltas, options_.delta);
  const Stopwatch commit;
  resident_->commit(*staged);
  if (!compiled_) return commit.seconds();
  const std::vector<ForwardTensor> list = weights();
  check(api_.stage_constants(model_.get(), {list.data(), list.size()}));
  const Stopwatch swap;
  const std::lock_guard exclusive(package_gate_);
  check(api_.swap_constants(model_.get()));
  return swap.seconds();
}

void ForwardSession::profile(const std::function<void(const char*, const char*, double)>& observe) {
  using Observer = std::function<void(const char*, const char*, double)>;
  Observer observer = observe;
  const auto relay = [](void* context, const char* target, const char* module, double seconds) {
    (*static_cast<Observer*>(context))(target, module, seconds);
  };
  check(api_.profile(model_.get(), relay, &observer));
}

}  // namespace pt2kit
