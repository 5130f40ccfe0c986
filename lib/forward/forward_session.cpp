#include "lib/forward/forward_session.h"

#include "formats/io/json.h"
#include "formats/support/limits.h"
#include "formats/support/stopwatch.h"
#include "lib/describe/host.h"
#include "lib/fill/placement.h"
#include "lib/open/location.h"
#include "lib/open/open_target.h"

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

/// Calls the function that `context` points to.
template <typename Record>
void relay_record(void* context, const Record* record) {
  (*static_cast<std::function<void(const Record&)>*>(context))(*record);
}

/// Code that the machine cannot run would end the process.
void refuse_foreign_code(const Archive& archive, const Model& model, const CompiledCode& code,
                         const LoadOptions& options) {
  VerifyReport report;
  check_host(archive, model, this_host({}, Placement(model, options).of_saved({code.device})), report);
  Faults faults;
  for (const Finding& finding : report.findings) {
    if (finding.is_fault) faults.add("{}; {}", finding.problem, finding.remedy);
  }
  faults.refuse_if_any(fmt::format("this machine cannot run {}", archive.name));
}

std::vector<Shape> strides_to_give(const ForwardInputs& inputs) {
  std::vector<GivenInput> given;
  for (const HostTensor& tensor : inputs.tensors) given.push_back({tensor.dtype, tensor.shape});
  return fit_inputs(inputs.ports, given);
}

}  // namespace

ForwardSession::ForwardSession(const Path& path, const SessionSetup& setup, const Execution& execution)
    : api_(forward_api()), model_(nullptr, api_.close) {
  Operation operation(execution, on_damage_for(setup.load));
  operation.follow(setup.load, setup.load.names.exclude);
  const OpenTarget target = open_archive_target(operation, locate(operation, path), {});
  const Archive& archive = target.archive();
  const std::vector<size_t> chosen = archive.select_models(setup.load.model);
  if (chosen.size() != 1) fail_usage("{} holds several models; choose one to run with --model", archive.name);
  const Model& saved = archive.models[chosen[0]];
  if (saved.compiled && locate(operation, path).tree)
    fail_usage("PyTorch loads compiled code only from a local file; fetch {} first", archive.name);
  if (saved.compiled) refuse_foreign_code(archive, saved, *saved.compiled, setup.load);

  resident_ = std::make_unique<ResidentState>(load_weights(operation, archive, setup.load), execution.threads);
  warnings_ = live().report.warnings;
  const Model& model = live().target.models[live().models[0]];
  ForwardInputs inputs = inputs_ =
      setup.inputs != nullptr ? borrow_inputs(archive, model, *setup.inputs)
                              : read_forward_inputs(archive, model, setup.load.inputs, setup.forward.batch_size);
  if (setup.casts_inputs) cast_floats_to_ports(inputs);
  const std::vector<Shape> strides = in_context(archive.name, [&] { return strides_to_give(inputs); });

  check(api_.set_threads(static_cast<int32_t>(operation.job().threads())));
  for (const Path& library : setup.forward.libraries)
    check(api_.load_library(std::filesystem::absolute(library).c_str()));
  if (model.compiled) {
    open_package(path, model, *model.compiled, setup.forward.concurrency);
  } else {
    open_program(model, archive.container);
  }
  set_inputs(inputs.tensors, strides);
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

void ForwardSession::open_package(const Path& path, const Model& model, const CompiledCode& code, unsigned runners) {
  compiled_ = true;
  const Device device = Placement(model, live().options).of_saved({code.device});
  if (device.type != code.device)
    refuse("{}: its code was compiled for {}, and cannot be moved to {}", path.string(), code.device, device.text());
  package_gpu_ = gpu_of(device);
  model_.reset(api_.open_package(path.c_str(), model.name.c_str(), package_gpu_, static_cast<int32_t>(runners)));
  check(model_ != nullptr);
  if ((code.loads_own_weights() && live().options.weights.empty()) || live().tensors.empty()) return;
  const std::vector<ForwardTensor> list = weights();
  check(api_.stage_constants(model_.get(), {list.data(), list.size()}) && api_.swap_constants(model_.get()));
}

void ForwardSession::set_inputs(std::vector<HostTensor>& inputs, const std::vector<Shape>& strides) {
  std::vector<ForwardTensor> list;
  for (HostTensor& input : inputs) {
    const int32_t gpu = compiled_ ? package_gpu_ : input_gpus_[list.size()];
    list.push_back({"", input.data.data(), info(input.dtype).schema_code, gpu, input.shape.size(), input.shape.data(),
                    strides[list.size()].data()});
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
  // The outputs are copied under the lease, because an output may be a view of a weight.
  if (outputs != nullptr) check(api_.visit(result.get(), keep_output, outputs));
  return seconds;
}

double ForwardSession::swap_weights(const DeltaPaths& deltas, const DeltaOptions& options) {
  const std::unique_ptr<StagedDelta> staged = resident_->prepare(deltas, options);
  std::ranges::copy(staged->report.warnings, std::back_inserter(warnings_));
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

std::vector<HostTensor> ForwardSession::compare(ForwardSession& reference, double tolerance,
                                                const std::function<void(const ForwardComparison&)>& observe) {
  auto observer = observe;
  const std::unique_ptr<ForwardResult, void (*)(ForwardResult*)> result(
      api_.compare(model_.get(), reference.model_.get(), tolerance, relay_record<ForwardComparison>, &observer),
      api_.release);
  if (result == nullptr)
    refuse("cannot run {} against {}: {}", live().target.name, reference.live().target.name, api_.last_error());
  std::vector<HostTensor> outputs;
  check(api_.visit(result.get(), keep_output, &outputs));
  return outputs;
}

void ForwardSession::trace(const std::function<void(const ForwardFault&)>& observe) {
  auto observer = observe;
  check(api_.trace(model_.get(), relay_record<ForwardFault>, &observer));
}

}  // namespace pt2kit
