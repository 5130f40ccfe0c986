#include <ATen/Parallel.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>
#include <torch/csrc/api/include/torch/version.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <algorithm>
#include <array>

#include "program.h"

struct ForwardResult {
  pt2kit::plugin::Values outputs;
};

void ForwardModel::stage_constants(const pt2kit::plugin::NamedValues& /*weights*/) {
  throw std::logic_error("only a package has constant buffers");
}
void ForwardModel::swap_constants() { stage_constants({}); }

namespace pt2kit::plugin {
namespace {

using c10::ScalarType;

constexpr auto kSchemaTypes = std::to_array<std::pair<int32_t, ScalarType>>({{1, ScalarType::Byte},
                                                                             {2, ScalarType::Char},
                                                                             {3, ScalarType::Short},
                                                                             {4, ScalarType::Int},
                                                                             {5, ScalarType::Long},
                                                                             {6, ScalarType::Half},
                                                                             {7, ScalarType::Float},
                                                                             {8, ScalarType::Double},
                                                                             {9, ScalarType::ComplexHalf},
                                                                             {10, ScalarType::ComplexFloat},
                                                                             {11, ScalarType::ComplexDouble},
                                                                             {12, ScalarType::Bool},
                                                                             {13, ScalarType::BFloat16},
                                                                             {28, ScalarType::UInt16},
                                                                             {29, ScalarType::Float8_e4m3fn},
                                                                             {30, ScalarType::Float8_e5m2},
                                                                             {31, ScalarType::Float8_e4m3fnuz},
                                                                             {32, ScalarType::Float8_e5m2fnuz},
                                                                             {33, ScalarType::Float8_e8m0fnu},
                                                                             {34, ScalarType::UInt32},
                                                                             {35, ScalarType::UInt64}});

thread_local std::string last_error;

/// No exception may cross the C interface. Nothing here needs gradients, and inference mode dispatches faster.
template <typename Work>
auto guarded(const Work& work) noexcept -> decltype(work()) {
  try {
    const c10::InferenceMode inference;
    return work();
  } catch (const c10::Error& error) {
    last_error = error.what_without_backtrace();
  } catch (const std::exception& error) {
    last_error = error.what();
  }
  return {};
}

c10::Device device_of(int32_t gpu) {
  return gpu < 0 ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(gpu));
}

at::Tensor borrow(const ForwardTensor& tensor, c10::Device device) {
  return at::for_blob(tensor.data, {tensor.shape, tensor.rank})
      .strides(c10::IntArrayRef(tensor.strides, tensor.rank))
      .options(at::TensorOptions(scalar_type_of(tensor.dtype)).device(device))
      .target_device(device)
      .make_tensor();
}

void record_gpu(ForwardModel& model, int32_t gpu) {
  if (gpu >= 0 && std::ranges::find(model.gpus, device_of(gpu)) == model.gpus.end())
    model.gpus.push_back(device_of(gpu));
}

NamedValues borrow_all(ForwardTensors weights) {
  NamedValues values;
  for (size_t i = 0; i < weights.count; ++i) {
    const ForwardTensor& item = weights.items[i];
    values[item.name] =
        item.dtype == 0
            ? torch::jit::pickle_load_obj({static_cast<const char*>(item.data), static_cast<size_t>(item.shape[0])})
            : c10::IValue(borrow(item, device_of(item.gpu)));
  }
  return values;
}

bool load_library(const char* path) {
  return guarded([&] {
    if (dlopen(path, RTLD_NOW | RTLD_GLOBAL) == nullptr)
      throw std::runtime_error(dlerror());  // NOLINT(concurrency-mt-unsafe)
    return true;
  });
}

bool set_threads(int32_t threads) {
  return guarded([&] {
    at::set_num_threads(threads);
    return true;
  });
}

ForwardModel* open_exported(const char* json, size_t size, ForwardTensors weights) {
  return guarded([&]() -> ForwardModel* {
    auto model =
        std::make_unique<Program>(Json::parse(std::string_view(json, size)).at("graph_module"), borrow_all(weights));
    for (size_t i = 0; i < weights.count; ++i) record_gpu(*model, weights.items[i].gpu);
    return model.release();
  });
}

ForwardModel* open_compiled(const char* path, const char* name, int32_t gpu, int32_t runners) {
  return guarded([&] {
    auto model = open_package(path, name, gpu, runners);
    record_gpu(*model, gpu);
    return model.release();
  });
}

bool set_inputs(ForwardModel* model, ForwardTensors inputs) {
  return guarded([&] {
    model->inputs.clear();
    for (size_t i = 0; i < inputs.count; ++i) {
      const ForwardTensor& input = inputs.items[i];
      const at::Tensor host = at::from_blob(input.data, {input.shape, input.rank}, scalar_type_of(input.dtype));
      model->inputs.push_back(
          at::empty_strided(host.sizes(), {input.strides, input.rank}, host.options().device(device_of(input.gpu)))
              .copy_(host));
      record_gpu(*model, inputs.items[i].gpu);
    }
    return true;
  });
}

/// Returns once `work` has finished on each of the GPUs.
template <typename Work>
ForwardResult* result_of(const std::vector<c10::Device>& gpus, const Work& work) {
  return guarded([&] {
    at::internal::lazy_init_num_threads();
    auto result = std::make_unique<ForwardResult>();
    try {
      result->outputs = work();
    } catch (const std::exception&) {
      synchronize(gpus);  // The queued work still reads the weights, and the lease is about to end.
      throw;
    }
    synchronize(gpus);
    return result.release();
  });
}

/// The calling thread's own stream on a GPU. On the default stream, callers would wait for each other's kernels.
c10::Stream stream_of_thread(c10::Device gpu) {
  thread_local std::unordered_map<c10::Device, c10::Stream> streams;
  if (!streams.contains(gpu))
    streams.emplace(gpu, c10::impl::VirtualGuardImpl(gpu.type()).getStreamFromGlobalPool(gpu));
  return streams.at(gpu);
}

ForwardResult* run(ForwardModel* model) {
  return guarded([&] {
    std::vector<c10::Stream> streams;
    for (const c10::Device gpu : model->gpus) streams.push_back(stream_of_thread(gpu));
    const c10::MultiStreamGuard own(streams);
    return result_of(model->gpus, [&] { return model->run(nullptr); });
  });
}

ForwardResult* compare(ForwardModel* model, ForwardModel* reference, double tolerance,
                       void (*visitor)(void*, const ForwardComparison*), void* context) {
  std::vector<c10::Device> gpus = model->gpus;
  gpus.insert(gpus.end(), reference->gpus.begin(), reference->gpus.end());
  return result_of(gpus, [&] {
    return compare_models(*model, *reference, tolerance,
                          [&](const ForwardComparison& call) { visitor(context, &call); });
  });
}

bool trace(ForwardModel* model, void (*visitor)(void*, const ForwardFault*), void* context) {
  const std::unique_ptr<ForwardResult> result(result_of(model->gpus, [&] {
    if (Program* program = model->as_program())
      trace_faults(*program, [&](const ForwardFault& fault) { visitor(context, &fault); });
    return Values();
  }));
  return result != nullptr;
}

bool visit(ForwardResult* result, void (*visitor)(void*, const ForwardTensor*), void* context) {
  return guarded([&] {
    for (const at::Tensor& tensor : tensors_among(result->outputs)) {
      const at::Tensor host = tensor.cpu().resolve_conj().resolve_neg().contiguous();
      const ForwardTensor output{"",
                                 host.data_ptr(),
                                 schema_code_of(host.scalar_type()),
                                 -1,
                                 host.sizes().size(),
                                 host.sizes().data(),
                                 host.strides().data()};
      visitor(context, &output);
    }
    return true;
  });
}

bool profile(ForwardModel* model, void (*visitor)(void*, const char*, const char*, double), void* context) {
  return guarded([&] {
    const NodeObserver observer = [&](const std::string& target, const std::string& module, double seconds) {
      visitor(context, target.c_str(), module.c_str(), seconds);
    };
    model->run(&observer);
    return true;
  });
}

bool stage_constants(ForwardModel* model, ForwardTensors weights) {
  return guarded([&] {
    model->stage_constants(borrow_all(weights));
    synchronize(model->gpus);
    return true;
  });
}

bool swap_constants(ForwardModel* model) {
  return guarded([&] {
    model->swap_constants();
    return true;
  });
}

}  // namespace

c10::ScalarType scalar_type_of(int64_t schema_code) {
  for (const auto& [code, type] : kSchemaTypes) {
    if (code == schema_code) return type;
  }
  throw std::runtime_error("the dtype code " + std::to_string(schema_code) + " is newer than this plug-in");
}

int32_t schema_code_of(c10::ScalarType type) {
  for (const auto& [code, known] : kSchemaTypes) {
    if (known == type) return code;
  }
  throw std::runtime_error(std::string("an output has the dtype ") + c10::toString(type) + ", which cannot be saved");
}

std::vector<at::Tensor> tensors_among(const Values& outputs) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : outputs) {
    if (value.isTensor()) tensors.push_back(value.toTensor());
    if (value.isScalar())
      tensors.push_back(at::scalar_tensor(value.toScalar(), value.isBool()  ? at::kBool
                                                            : value.isInt() ? at::kLong
                                                                            : at::kDouble));
  }
  return tensors;
}

void synchronize(const std::vector<c10::Device>& gpus) {
  for (const c10::Device gpu : gpus) c10::impl::VirtualGuardImpl(gpu.type()).getStream(gpu).synchronize();
}

}  // namespace pt2kit::plugin

const ForwardApi* pt2kit_forward_api() {
  namespace plugin = pt2kit::plugin;
  static const ForwardApi api = {kForwardApiVersion,
                                 [] { return plugin::last_error.c_str(); },
                                 plugin::load_library,
                                 plugin::set_threads,
                                 plugin::open_exported,
                                 plugin::open_compiled,
                                 [](ForwardModel* model) { delete model; },
                                 plugin::set_inputs,
                                 plugin::run,
                                 plugin::visit,
                                 [](ForwardResult* result) { delete result; },
                                 plugin::profile,
                                 plugin::compare,
                                 plugin::trace,
                                 plugin::stage_constants,
                                 plugin::swap_constants,
                                 TORCH_VERSION};
  return &api;
}
